import numpy as np
import pytest

from litejit import ops
from litejit.format import read
from tests.cases.kernels import channels, joined, split_stage
from tests.delegate import harness
from tests.delegate.elementwise.chains import labels
from tools.harness.layers import RELU, Layers

pytestmark = pytest.mark.two_isas

TOLERANCES = {"fp32": 1e-4, "qs8": 0, "16x8": 0, "dynamic8": 0.05}


def copies(model, isa):
    return [label for label in labels(model, isa) if label.startswith("copy")]


@pytest.mark.parametrize(("kind", "width"), [("qs8", 40), ("fp32", 5)])
def test_a_stage_of_yolo_copies_nothing(kind, width, isa):
    model = read(split_stage(kind, width))
    harness.check(model, isa, threads=3, tolerance=TOLERANCES[kind])
    assert not copies(model, isa)


@pytest.mark.parametrize("kind", ["dynamic8", "16x8"])
def test_other_layers_write_their_channels_of_the_output(kind, isa):
    net = Layers()
    x = net.input((2, 5, 7, 12))
    model = read(net.file(joined(net, net.conv(x, 9), net.depthwise(x)), kind))
    harness.check(model, isa, threads=2, tolerance=TOLERANCES[kind])
    assert not copies(model, isa)


def test_elementwise_steps_read_and_write_some_channels(isa):
    net = Layers()
    x = net.conv(net.input((1, 9, 7, 3)), 48)
    part = channels(net, x, 8, 40)
    scaled = net.apply(ops.Mul(), part, net.noise(32))
    model = read(net.file([net.conv(y, 4) for y in (joined(net, scaled, net.conv(scaled, 8)), part)]))
    harness.check(model, isa, threads=2)
    assert not copies(model, isa)


def test_a_part_that_some_reader_needs_whole_is_copied(isa):
    net = Layers()
    x = net.conv(net.input((1, 6, 5, 3)), 16)
    model = read(net.file(net.conv(joined(net, net.pool(x, 3, 1), net.conv(x, 24), x), 4)))
    harness.check(model, isa, threads=2)
    assert len(copies(model, isa)) == 1


def random_model(seed):
    net = Layers(seed)
    random, kind = net.rng, ("qs8", "fp32")[seed % 2]

    def count():
        return int(random.choice([16, 17, 24, 32, 40, 64]) // (1 if kind == "qs8" else 2))

    def pick():
        return made[-1 if random.random() < 0.5 else random.integers(len(made))]

    made = [net.input((*map(int, random.integers([1, 3, 3], [3, 12, 12])), count()))]
    for _ in range(9):
        x = pick()
        match random.integers(10):
            case 0 | 1:
                x = net.conv(x, count(), int(random.choice([1, 3])), activation=RELU)
            case 2:
                x = net.depthwise(net.conv(x, count()) if random.random() < 0.5 else x)
            case 3:
                x = net.apply(ops.Add(), x, net.conv(pick(), x.shape[3]))
            case 4:
                x = net.apply(ops.Add(), x, net.noise(x.shape[3]))
            case 5 | 6:
                start = int(random.integers(max(x.shape[3] - count(), 1)))
                x = channels(net, x, start, min(start + count(), x.shape[3]))
            case 7:
                x = net.apply(ops.ReverseV2(), x, np.int32([random.integers(4)]))
            case _:
                x = joined(net, x, pick(), net.conv(pick(), count()))
        made.append(x)
    return read(net.file([net.conv(made[-1], 5, stride=2), made[random.integers(1, 10)]], kind))


@pytest.mark.parametrize("seed", range(2))
def test_random_slices_and_joins_among_layers(seed, isa):
    harness.check(random_model(seed), isa, threads=2, tolerance=1e-4)
