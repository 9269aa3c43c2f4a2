"""Transposed convolutions. The shared cases cover the usual windows."""

import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cpu.kernels.convolution import transposed
from litejit.format import Builder
from litejit.ops import Activation, Padding
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.layers import check, layer_case
from tests.delegate.targets import BEST

LAYERS = {
    "few channels share one convolution": ("uint8", Layer(channels=3, kernel=(4, 4), stride=(2, 2), batch=2)),
    "phases with unequal taps": ("int8", Layer(channels=2, kernel=(5, 3), stride=(3, 2))),
    "pixels that no tap reaches": ("int8", Layer(kernel=(1, 2), stride=(2, 3), activation=Activation.RELU)),
    "float pixels that no tap reaches": ("float32", Layer(kernel=(2, 1), stride=(3, 1), padding=Padding.VALID)),
}


@pytest.mark.parametrize(("kind", "layer"), LAYERS.values(), ids=LAYERS)
def test_phases(isa, kind, layer):
    check(layer_case("transpose_conv", kind, layer), isa)


def _weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("kernel", "padding"), [(2, Padding.SAME), (3, Padding.SAME), (3, Padding.VALID)])
def test_mediapipe_operator(isa, kernel, padding):
    builder = Builder()
    op = ops.Convolution2DTransposeBias(padding, 2, 2)
    y = builder.apply(op, builder.input((1, 6, 21, 16)), _weights(1, kernel, kernel, 16), _weights(1))
    harness.check(builder.graph(y), isa)


@pytest.mark.parametrize("size", [(3, 2), (9, 9), (13, 30)])
def test_an_output_of_any_size_and_an_infinity_that_stays_in_its_window(isa, size):
    builder = Builder()
    x = builder.input((1, 5, 5, 4))
    op = ops.TransposeConv(Padding.SAME, 2, 2)
    y = builder.apply(op, np.int32([1, *size, 2]), _weights(2, 3, 3, 4), x, dtype="float32")
    values = _weights(*x.shape)
    values[0, 1, 1, 0] = np.inf
    harness.check(builder.graph(y), isa, [values], threads=1)


@pytest.mark.parametrize("padding", Padding)
@pytest.mark.parametrize(("strides", "dilations"), [((2, 3, 1), (3, 2, 2)), ((4, 1, 2), (2, 1, 2))])
def test_volumes_with_both_strides_and_dilation(strides, dilations, padding):
    volume, weights, builder = (2, 9, 8, 7, 3), _weights(3, 4, 2, 3, 5), Builder()
    forward = Builder()
    x = builder.input(forward.apply(ops.Conv3D(padding, *strides, *dilations), forward.input(volume), weights).shape)
    op = ops.Conv3DTranspose(padding, *strides, *dilations)
    y = builder.apply(op, np.int32(volume), weights, x, _weights(3), dtype="float32")
    harness.check(builder.graph(y), BEST, threads=1)


@pytest.mark.parametrize(("stride", "channels"), [(1, 20), (2, 3), (3, 16)])
def test_what_lies_past_the_last_window_is_filled_and_not_computed(isa, stride, channels):
    builder, op = Builder(), ops.TransposeConv(Padding.VALID, stride, stride, fused_activation_function=Activation.RELU)
    x, weights = builder.input((2, 3, 4, 4)), _weights(channels, 3, 3, 4)
    graph = builder.graph(builder.apply(op, np.int32([2, 20, 31, channels]), weights, x, _weights(channels), dtype="f"))
    assert all(max(layer.output.shape[1:3]) <= 6 for layer, _ in transposed._pieces(graph.nodes[0]) if layer)
    harness.check(graph, isa)
