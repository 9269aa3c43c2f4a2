"""Each tile of each kernel, on shapes that end inside it."""

import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cuda.kernels.bottleneck import Bottleneck
from litejit.delegate.cuda.kernels.depthwise import Depthwise
from litejit.delegate.cuda.kernels.gemm import Gemm
from litejit.format import Builder
from tests.delegate.harness import random_inputs
from tests.delegate.networks import Network
from tests.gpu import harness
from tests.gpu.device import EVERYTHING

KINDS = ("int8", "uint8", "float32", "half")
TILES = ("8x32", "32x64", "64x64, 3 stages", "64x128", "128x64", "128x128")


def check(net, kind, **options):
    half = kind == "half"
    program = harness.check(
        net.graph(), precision="half" if half else "float32", tolerance=3e-3 if half else 1e-5, **options
    )
    harness.assert_no_spills(program)
    return [step.kernel for step in program.steps]


def network(shape, kind):
    return Network(shape, "float32" if kind == "half" else kind)


def some(rows, one_in):
    """Each takes ptxas a second or so."""
    return rows if EVERYTHING else rows[::one_in]


GEMMS = [(tile, kind) for tile in TILES for kind in KINDS if tile != "128x128" or kind in ("int8", "half")]


@pytest.mark.parametrize(("tile", "kind"), some(GEMMS, 5))
def test_matrix_tiles(monkeypatch, tile, kind):
    monkeypatch.setattr(
        Gemm, "tiled", lambda self, rows: next(x for x in self.tilings() if x.tile.startswith(f"tile {tile}"))
    )
    net = network((1, 9, 17, 48 if "int" in kind else 16), kind).conv(136, (3, 3), stride=(1, 2), activation="RELU6")
    assert tile in check(net, kind)[0]


@pytest.mark.parametrize(("depth", "groups"), some([(84, 1), (168, 1), (64, 2)], 2))
def test_the_ring_takes_narrow_loads_and_groups(monkeypatch, depth, groups):
    monkeypatch.setattr(Gemm, "tiled", lambda self, rows: next(x for x in self.tilings() if x.stages))
    check(network((1, 6, 7, depth), "uint8").conv(66, (3, 3), groups, dilation=(1, 2)), "uint8")


@pytest.mark.parametrize(
    ("kind", "kernel", "stride"), some([(x, y, z) for x in KINDS[:3] for y in (3, 5, 7) for z in (1, 2)], 5)
)
def test_the_tallest_depthwise_tile(monkeypatch, kind, kernel, stride):
    monkeypatch.setattr(Depthwise, "cycles", lambda self, rows: -self.taps.down)
    check(network((1, 19, 13, 12), kind).depthwise((kernel, kernel), stride=(stride, stride)), kind)


@pytest.mark.parametrize("kind", ["uint8", "float32"])
def test_depthwise_windows_too_large_to_unroll(kind):
    check(network((1, 9, 30, 4), kind).depthwise((8, 9)).depthwise((2, 27)), kind)


BLOCKS = [(kind, *window, pick) for kind in KINDS for window in ((3, 1), (3, 2), (5, 1), (5, 2)) for pick in (min, max)]


@pytest.mark.parametrize(("kind", "kernel", "stride", "pick"), some(BLOCKS, 9))
def test_expand_depthwise_and_project(monkeypatch, kind, kernel, stride, pick):
    """In the smallest tile and the largest. The wide channels end inside a chunk, and a table follows each layer."""
    monkeypatch.setattr(
        Bottleneck,
        "cycles",
        lambda self, rows: (1 if pick is min else -1) * self.height * self.width - self.middle.taps.down / 10,
    )
    net = network((1, 17, 18, 12), kind)
    source = net.x
    net.conv(40).apply(ops.HardSwish()).depthwise((kernel, kernel), stride=(stride, stride)).apply(
        ops.HardSwish()
    ).conv(12)
    net.apply(ops.Add(), source) if stride == 1 else None
    (step,) = check(net, kind)
    assert step.startswith("expand, depthwise and project")


@pytest.mark.parametrize(("side", "depth", "fused"), [(112, 16, True), (7, 64, False)])
def test_fusion_is_left_to_the_cost_model(side, depth, fused):
    graph = Network((1, side, side, depth), "int8").conv(6 * depth).depthwise(stride=(2, 2)).conv(24).graph()
    assert (len(harness.steps(graph, rows=64)) == 1) == fused


def test_a_wide_tensor_that_another_node_reads_is_not_fused_away():
    net = Network((1, 112, 112, 16), "int8")
    wide = net.conv(96).x
    net.depthwise().conv(24)
    assert len(harness.steps(net.builder.graph([net.x, wide]), rows=64)) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_batch_norm_activation_broadcast_and_residual_are_one_step(kind):
    net = network((2, 5, 6, 20), kind)
    source, gate = net.x, net.builder.input((2, 1, 1, 20), net.dtype, net.quantization())
    net.conv(20, (3, 3))
    if net.dtype.kind == "f":
        net.x = net.builder.batch_norm(net.x, *net.random.uniform(0.5, 2, (4, 20)).astype(np.float32))
    net.apply(ops.Tanh() if net.dtype.kind == "f" else ops.HardSwish()).apply(ops.Mul(), gate).apply(ops.Add(), source)
    assert len(check(net, kind)) == 1


def test_half_precision_holds_what_passes_between_layers_in_half_the_bytes():
    graph = Network((1, 8, 8, 16), "float32").conv(64, (3, 3)).conv(16, (3, 3)).graph()
    full, half = (harness.check(graph, precision=name, tolerance=3e-3).arena_size for name in ("float32", "half"))
    assert half < 0.6 * full


@pytest.mark.parametrize(
    ("kind", "adj_x", "adj_y"),
    [("int8", False, False), ("int8", True, True), ("half", False, True), ("float32", True, False)],
)
def test_products_of_two_inputs_that_broadcast(kind, adj_x, adj_y):
    net = network((2, 1, *(19, 37)[:: -1 if adj_x else 1]), kind)
    other = net.builder.input((3, *(37, 21)[:: -1 if adj_y else 1]), net.dtype, net.quantization())
    quantization = net.quantization() and type(net.quantization()).of(0.8, 3)
    net.x = net.builder.apply(ops.BatchMatmul(adj_x=adj_x, adj_y=adj_y), net.x, other, quantization=quantization)
    check(net, kind, rows=3)


def test_infinities_pass_through_the_three_products_of_float32():
    builder = Builder()
    weights = np.array([[1, 0.1], [-1.0000001, 2], [0, 3]], np.float32)
    graph = builder.graph(builder.apply(ops.FullyConnected(), builder.input((3, 2), np.float32), weights))
    harness.check(graph, [np.array([[np.inf, 1], [np.nan, 1], [1.0000001, 2]], np.float32)])


@pytest.mark.parametrize("kind", ["int8", "float32"])
@pytest.mark.parametrize(("shape", "axes"), [((1, 40, 41, 8), [1, 2]), ((3, 2052), [1]), ((5, 7, 9, 6), [0, 2, 3])])
def test_reductions_that_take_several_warps(kind, shape, axes):
    net = network(shape, kind)
    check(net.apply(ops.Mean(), np.int32(axes)), kind)


@pytest.mark.parametrize("op", [ops.ArgMax(), ops.ArgMin()], ids=repr)
def test_the_first_extreme_wins_and_a_nan_only_from_the_first_place(op):
    builder = Builder()
    graph = builder.graph(builder.apply(op, builder.input((4, 600), np.float32), np.int32(1), dtype=np.int32))
    (x,) = random_inputs(graph)
    x[0, 0], x[1, 5], x[2, [70, 500]], x[2, [80, 400]], x[3], x[3, 9] = np.nan, np.nan, 9, -9, 0.0, -0.0
    harness.check(graph, [x])


@pytest.mark.parametrize(("kind", "shape"), [("int8", (2, 40, 24)), ("int8", (1, 37, 6)), ("float32", (3, 36, 12))])
def test_transposes_in_tiles(kind, shape):
    builder = Builder()
    harness.check(builder.graph(builder.apply(ops.Transpose(), builder.input(shape, kind), np.int32([0, 2, 1]))))
