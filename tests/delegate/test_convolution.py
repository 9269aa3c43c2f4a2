"""Convolutions in company: fusion, bands and threads, each against the unfused reference."""

import numpy as np
import pytest

from litejit import ops
from litejit.codegen import isa as isas
from litejit.delegate.cpu import bands, chains, compiler, prefetch
from tests.delegate import harness
from tests.delegate.networks import DTYPES, Network


def bottleneck(net, channels=48, kernel=(3, 3), stride=(1, 1)):
    x = net.x
    net.conv(channels, activation="RELU6").depthwise(kernel, stride=stride, activation="RELU6").conv(x.shape[3])
    return net.apply(ops.Add(), x) if stride == (1, 1) else net


def excited(net):
    x = net.depthwise((5, 5)).apply(ops.HardSwish()).x
    net.x = net.builder.apply(ops.Mean(keep_dims=True), x, net.builder.constant([1, 2]))
    return net.conv(8, activation="RELU").conv(x.shape[3]).apply(ops.Mul(), x).conv(24)


# The input's shape, the layers, and the operators of each step that is not a mere copy.
CONV, DEPTHWISE = "CONV_2D", "DEPTHWISE_CONV_2D"
NETWORKS = {
    "residual bottleneck": ((1, 13, 14, 24), bottleneck, [[CONV], [DEPTHWISE], [CONV, "ADD"]]),
    "stride 2, 5x5, channels end inside a vector": (
        (2, 11, 19, 8),
        lambda net: bottleneck(net, 72, (5, 5), (2, 2)),
        [[CONV], [DEPTHWISE], [CONV]],
    ),
    "first layer feeds a depthwise one": (
        (1, 21, 37, 3),
        lambda net: net.conv(16, (3, 3), stride=(2, 2)).apply(ops.HardSwish()).depthwise().conv(40),
        [[CONV, "HARD_SWISH"], [DEPTHWISE], [CONV]],
    ),
    "channels end in half a vector": (
        (1, 5, 14, 96),
        lambda net: net.conv(24).conv(8, (3, 3)).conv(16, (3, 3)).conv(40, (3, 3)).depthwise().conv(20, (2, 2)),
        [[CONV], [CONV], [CONV], [CONV], [DEPTHWISE], [CONV]],
    ),
    "fewer channels than lanes": ((1, 9, 6, 3), lambda net: bottleneck(net, 3), [[CONV], [DEPTHWISE], [CONV, "ADD"]]),
    "explicit padding wider than the window": (
        (2, 7, 9, 5),
        lambda net: net.pad((0, 4), (5, 1)).conv(20, (2, 3), padding="VALID").pad((1, 1), (0, 1)).depthwise(),
        [["PAD", CONV], ["PAD", DEPTHWISE]],
    ),
    "stride skips rows and columns": (
        (1, 20, 17, 12),
        lambda net: net.conv(17).depthwise((2, 1), stride=(3, 3), padding="VALID").conv(9, stride=(2, 2)),
        [[CONV], [DEPTHWISE], [CONV]],
    ),
    "one dimension, dilated": (
        (1, 1, 131, 6),
        lambda net: net.conv(24, (1, 3), dilation=(1, 4)).depthwise((1, 7)).conv(10, (1, 2), stride=(1, 2)),
        [[CONV], [DEPTHWISE], [CONV]],
    ),
    "windows taller than the image": (
        (2, 1, 3, 8),
        lambda net: net.conv(12, (3, 9)).pad((0, 1), (0, 0)).depthwise((7, 3), dilation=(1, 4)).conv(5, (4, 4)),
        [[CONV], ["PAD", DEPTHWISE], [CONV]],
    ),
    "squeeze and excite": (
        (1, 7, 7, 40),
        excited,
        [[DEPTHWISE, "HARD_SWISH"], ["MEAN"], [CONV], [CONV], ["MUL"], [CONV]],
    ),
}


@pytest.fixture
def eager(monkeypatch):
    """Have even these small networks use bands, threads and prefetching."""
    monkeypatch.setattr(bands, "BAND_SHARE", 1 / 512)
    monkeypatch.setattr(chains, "BARRIER", 0)
    monkeypatch.setattr(chains, "WAKING", -np.inf)
    monkeypatch.setattr(prefetch, "WINDOW_SHARE", 1 / 1024)


def program(graph, threads=1):
    (part,) = compiler.split(harness.specialize(graph))
    return compiler.compile_graph(part, isas.select(), threads)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "layers", "_"), NETWORKS.values(), ids=NETWORKS)
def test_fused_network_equals_the_reference(shape, layers, _, dtype, isa):
    harness.check(layers(Network(shape, dtype)).graph(), isa, threads=(1, 3))


@pytest.mark.parametrize(("shape", "layers", "expected"), NETWORKS.values(), ids=NETWORKS)
def test_neighbours_share_a_step(shape, layers, expected):
    steps = program(layers(Network(shape, "int8")).graph()).steps
    last_steps = {step.nodes[0]: step for step in steps if step.kernel != "stage the input"}  # Winograd's takes three
    assert [list(step.operators) for step in last_steps.values()] == expected


def test_weights_that_need_two_extra_steps(isa):
    net = Network((1, 6, 6, 16), "uint8").conv(20).depthwise()
    for node in net.graph().nodes:
        weights = node.input(1)
        object.__setattr__(weights.quant, "zero_points", np.zeros(1, np.int64))  # 255 is 127 + 127 + 1
        object.__setattr__(weights, "data", np.where(weights.value > 200, 255, weights.value // 16).astype(np.uint8))
    harness.check(net.graph(), isa)


def test_a_wide_tensor_is_never_whole():
    net = bottleneck(Network((1, 256, 128, 16), "uint8"), 96)
    assert program(net.graph()).arena_size < 256 * 128 * 96 / 4


def test_small_work_wakes_no_thread():
    assert program(bottleneck(Network((1, 7, 7, 8), "int8")).graph(), threads=4).threads == 1
    assert program(bottleneck(Network((1, 112, 112, 16), "int8")).graph(), threads=4).threads == 4


def test_equal_layers_and_new_lengths_share_kernels():
    def symbols(length):
        net = Network((1, 1, length, 16), "float32").conv(16, (1, 3)).conv(16, (1, 3)).depthwise((1, 5))
        return [step.symbols for step in program(net.graph()).steps if step.macs]

    first, second, _ = symbols(500)
    assert first == second
    assert symbols(500) == symbols(1237)


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        (lambda net: net.conv(4, (3, 3), dilation=(5000, 5000)), "mostly in the padding"),
        (lambda net: net.depthwise((3, 3), dilation=(1, 100_000)), "mostly in the padding"),
    ],
)
def test_absurd_windows_are_left_to_the_reference(layers, reason):
    (found,) = harness.refusals(layers(Network((1, 4, 4, 4), "int8")).graph())
    assert reason in found


def test_channels_with_and_without_fmas_share_a_tile(isa):
    net = Network((1, 8, 8, 32), "int8").conv(96).depthwise()
    for node in net.graph().nodes:
        node.input(1).quant.scales[[5, 70]] *= 3000  # their results pass 16 bits
    harness.check(net.graph(), isa)


@pytest.mark.two_isas
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(("depth", "window"), [(3, (3, 3)), (2, (3, 5)), (1, (7, 5))])
def test_the_last_steps_of_short_runs_are_joined(isa, dtype, depth, window):
    graph = Network((1, 8, 9, depth), dtype).conv(32, window).graph()
    (part,) = compiler.split(harness.specialize(graph))
    kernels = compiler.plan(part, isas.named("avx512-vnni"), 1, "float32")[1].kernels
    assert max(getattr(kernel, "tail", 0) for kernel in kernels) == depth * window[1] % 4
    harness.check(graph, isa, threads=1)


@pytest.mark.two_isas
@pytest.mark.parametrize(
    ("width", "kernel", "stride"), [(37, 3, 1), (75, 3, 2), (7, 3, 1), (21, 5, 1), (9, 5, 2), (21, 6, 1)]
)
def test_depthwise_tiles_of_wide_and_narrow_images(isa, width, kernel, stride):
    net = Network((1, 6, width, 64), "uint8").depthwise((kernel, kernel), stride=(stride, stride))
    harness.check(net.graph(), isa, threads=(1, 3))
