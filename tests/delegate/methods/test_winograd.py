"""Winograd's method in floats."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from litejit import ops
from tests.cases.case import assert_matches
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.layers import check, labels, layer_case
from tests.delegate.networks import Network
from tests.delegate.targets import BEST
from tests.reference import Reference

LAYERS = {
    "whole tiles": Layer(size=(8, 12), depth=48, channels=64, activation=ops.Activation.RELU6),
    "partial tiles and vectors": Layer(size=(15, 11), depth=67, channels=70, batch=2),
    "valid": Layer(size=(10, 17), depth=64, channels=48, padding=ops.Padding.VALID),
    "stride 2": Layer(size=(46, 39), depth=96, channels=96, stride=(2, 2)),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_matches_the_oracle(isa, layer):
    case = layer_case("conv", "float32", layer)
    assert "Winograd" in labels(case.graph, isa)
    check(case, isa)


def test_in_bands_between_other_layers_with_a_fused_residual(isa):
    net = Network((3, 23, 28, 8), "float32")
    residual = net.conv(64).x
    graph = net.conv(64, (3, 3)).apply(ops.Add(), residual).apply(ops.HardSwish()).conv(4).graph()
    assert labels(graph, isa).count("Winograd") == 3
    harness.check(graph, isa, tolerance=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_wild_input_reaches_only_its_own_windows(value, stride):
    graph = Network((1, 24 * stride, 24 * stride - 1, 96), "float32").conv(96, (3, 3), stride=(stride, stride)).graph()
    assert "Winograd" in labels(graph, BEST)
    (x,) = harness.random_inputs(graph)
    x[0, 5, 13, 7] = value
    (actual,), (expected,) = harness.run(graph, BEST, [x]), Reference(harness.Module((graph,)))(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-3)


def _one_pixel(x, weights):
    x[0, 5, 6] = 65535
    x[0, 12, 0] = -3e4


def _all_sums_negative(x, weights):
    """RELU leaves nothing large by which the error could be measured."""
    weights[..., 0], x[0, 6, 5, 0] = -abs(weights[..., 0]), 1e6


def _no_tap_takes_it(x, weights):
    """It lies on the edge of four patches, and only the centre of a window has a weight for its channel."""
    weights[:, [0, 2], :, 0] = weights[:, :, [0, 2], 0] = 0
    weights[:, 1, 1, 0], x[0, 3, 4, 0] = -1, 1e6


def _many(x, weights):
    x[0, 3::4, 3::4] = 1e6


def _tiny(x, weights):
    _all_sums_negative(x, weights)
    x *= 1e-28


@pytest.mark.parametrize(
    ("spoil", "activation"),
    [
        (_one_pixel, "RELU6"),
        (_all_sums_negative, "RELU"),
        (_no_tap_takes_it, "RELU"),
        (_many, "RELU6"),
        (_tiny, "RELU"),
    ],
)
def test_a_large_input_leaves_the_other_windows_accurate(isa, spoil, activation):
    random = np.random.default_rng(0)
    x, weights = random.standard_normal((1, 13, 14, 64), np.float32), np.float32(random.normal(0, 0.04, (64, 3, 3, 64)))
    spoil(x, weights)
    op = ops.Conv2D(fused_activation_function=ops.Activation[activation])
    graph = Network(x.shape, "float32").apply(op, weights).graph()
    assert "Winograd" in labels(graph, isa)
    (actual,), (expected,) = harness.run(graph, isa, [x]), Reference(harness.Module((graph,)))(x)
    # Where large terms cancel in a window, no order of summing is accurate.
    large = sliding_window_view(np.pad((abs(x[0]) > 1e3).any(2), 1), (3, 3)).any((2, 3))
    assert_matches([actual[0][~large]], [expected[0][~large]], 1e-4)


def test_large_sums_that_a_fused_function_bounds_are_accurate():
    graph = Network((1, 12, 12, 64), "float32").conv(64, (3, 3)).apply(ops.Tanh()).graph()
    assert "Winograd" in labels(graph, BEST)
    harness.check(graph, BEST, [harness.random_inputs(graph)[0] * 150], threads=1, tolerance=1e-3)


def test_an_image_gives_the_same_bits_in_any_batch():
    single, batched = (Network((batch, 12, 12, 64), "float32").conv(64, (3, 3)).graph() for batch in (1, 5))
    (x,) = harness.random_inputs(batched)
    np.testing.assert_array_equal(harness.run(batched, BEST, [x])[0][3:4], harness.run(single, BEST, [x[3:4]])[0])


@pytest.mark.parametrize(("shape", "channels"), [((1, 32, 32, 3), 64), ((1, 2, 2, 64), 64), ((8, 7, 7, 512), 512)])
def test_it_is_not_used_where_it_loses(shape, channels):
    assert "Winograd" not in labels(Network(shape, "float32").conv(channels, (3, 3)).graph(), BEST)
