"""Dynamic-range layers round where the reference does, so their results are held to be equal to its."""

import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder
from litejit.graph import Quantization
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.layers import labels, layer_case
from tests.delegate.targets import BEST
from tests.reference import Reference

LAYERS = {
    "pointwise, on the byte dot": ("conv", Layer(kernel=(1, 1), depth=13, channels=70, batch=2)),
    "padded, with one scale": ("conv", Layer(depth=1, kernel=(10, 4), stride=(2, 2), per_channel=False)),
    "the windows miss the last row": ("conv", Layer(size=(8, 8), kernel=(1, 3), stride=(2, 2), batch=2)),
    "half vectors": ("conv", Layer(depth=16, channels=8, stride=(3, 3))),
    "groups": ("conv", Layer(groups=2, kernel=(1, 3))),
    "images in pieces": ("conv", Layer(size=(41, 45), depth=19, channels=5, kernel=(1, 3), stride=(4, 4), batch=2)),
    "rows with scales of their own": ("fully_connected", Layer(depth=71, channels=33)),
}


@pytest.mark.parametrize(("family", "layer"), LAYERS.values(), ids=LAYERS)
def test_equals_the_reference(isa, family, layer):
    case = layer_case(family, "hybrid", layer)
    harness.check(case.graph, isa, case.inputs, tolerance=0)


def test_a_depthwise_layer_is_padded_with_each_images_zero_point(isa):
    case = layer_case("depthwise", "hybrid", Layer(depth=21, channels=21, batch=2))
    harness.check(case.graph, isa, case.inputs, tolerance=1e-6)  # its reference applies the two scales in turn


def test_ties_round_away_from_zero(isa):
    builder = Builder()
    ties = np.arange(-100, 155, dtype=np.float32) + 0.5
    x = np.c_[np.full((3, 2), [-100, 155], np.float32), [np.nextafter(ties, ties * side) for side in (0, 1, 2)]]
    identity = builder.constant(np.eye(x.shape[1], dtype=np.int8), Quantization.of(1))
    graph = builder.graph(builder.apply(ops.FullyConnected(), builder.input(x.shape), identity))
    harness.check(graph, isa, [x], [np.float32(np.trunc(np.float64(x) + np.copysign(0.5, x)))], tolerance=0)


def test_odd_rows_and_fused_operators(isa):
    random, builder = np.random.default_rng(0), Builder()
    x, residual = builder.input((7, 19)), builder.input((7, 21))
    weights = builder.constant(random.integers(-127, 128, (21, 19), np.int8), Quantization.of(0.01))
    y = builder.apply(ops.FullyConnected(), x, weights)
    y = builder.apply(ops.Add(), builder.apply(ops.Mul(), y, random.random(21, np.float32)), residual)
    rows = random.standard_normal((7, 19), np.float32)
    rows[0], rows[1], rows[2], rows[3, 18], rows[4, 0] = 0, abs(rows[1]), -abs(rows[2]), np.nan, np.inf
    rows[5, 7] = -np.nan
    harness.check(builder.graph(y), isa, [rows, random.random((7, 21), np.float32)], tolerance=0)


def _weights(builder, *shape):
    return builder.constant(np.random.default_rng(shape).integers(-127, 128, shape, np.int8), Quantization.of(0.01))


@pytest.mark.parametrize("extreme", [50, -50, np.nan, -np.inf])
@pytest.mark.parametrize("place", [0, 8192, -1])
def test_an_image_has_the_range_of_all_its_pieces(extreme, place):
    builder = Builder()
    x, op = builder.input((2, 33, 50, 20)), ops.Conv2D(stride_h=8, stride_w=8, padding=ops.Padding.VALID)
    graph = builder.graph(builder.apply(op, x, _weights(builder, 3, 2, 2, 20), np.zeros(3, np.float32)))
    assert "extremes" in labels(graph, BEST)
    (images,) = harness.random_inputs(graph)
    images[1].flat[place] = extreme
    harness.check(graph, BEST, [images], tolerance=0)


@pytest.mark.parametrize(
    ("op", "weights", "shape"),
    [
        (ops.Conv2D(stride_w=2), (5, 2, 2, 3), (2, 83, 161, 3)),
        (ops.Conv2D(), (48, 3, 3, 48), (2, 27, 26, 48)),
        (ops.DepthwiseConv2D(), (1, 3, 3, 19), (2, 43, 41, 19)),
    ],
    ids=["spare lanes", "Winograd", "depthwise"],
)
@pytest.mark.two_isas
def test_a_layer_finds_the_extremes_of_its_result_for_the_next(isa, op, weights, shape):
    """The bias lies beyond every result, and is what a spare lane would hold."""
    builder, channels = Builder(), weights[3 if isinstance(op, ops.DepthwiseConv2D) else 0]
    negative = builder.constant(-np.abs(_weights(builder, *weights).value), Quantization.of(0.01))
    y = builder.apply(op, builder.input(shape), negative, np.full(channels, 99, np.float32))
    last = ops.Conv2D(stride_h=8, stride_w=8)
    graph = builder.graph(builder.apply(last, y, _weights(builder, 3, 2, 2, channels), np.zeros(3, np.float32)))
    steps = labels(graph, isa).split(" / ")
    assert steps[0] == "clear the extremes"
    assert "find the input's extremes" not in steps[2:]
    images = np.random.default_rng(0).uniform(1, 2, shape) * np.array([1, 3])[: shape[0], None, None, None]
    harness.check(graph, isa, [np.float32(images)], tolerance=0, threads=(1, 3))


def test_readers_share_a_quantized_input_only_if_their_rows_are_the_same():
    builder = Builder()
    x = builder.apply(ops.Abs(), builder.input((6, 32)))
    views = x, *(builder.apply(ops.Reshape(), x, np.int32(shape)) for shape in ([2, 3, 32], [12, 16]))
    graph = builder.graph([builder.apply(ops.FullyConnected(), v, _weights(builder, 9, v.shape[-1])) for v in views])
    assert labels(graph, BEST).count("quantize") == 2
    harness.check(graph, BEST, tolerance=0)


def test_a_fused_silu_is_within_a_ten_thousandth_of_each_value(isa):
    builder, levels = Builder(), np.arange(-127, 128, dtype=np.int8)[:, None]
    y = builder.apply(ops.FullyConnected(), builder.input((5, 1)), builder.constant(levels, Quantization.of(1)))
    graph = builder.graph(builder.apply(ops.Mul(), y, builder.apply(ops.Logistic(), y)))
    x = np.float32([[1e-3], [0.031], [0.6], [1e6], [np.nan]])
    (actual,), (expected,) = harness.run(graph, isa, [x]), Reference(harness.Module((graph,)))(x)
    np.testing.assert_allclose(actual, expected, rtol=1.1e-4, atol=1e-28)
