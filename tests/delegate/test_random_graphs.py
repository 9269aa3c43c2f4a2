"""Small random graphs: whatever is fused, banded and shared among threads, the delegate equals the reference."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from litejit import ops
from litejit.delegate.cpu import bands
from tests.delegate import harness
from tests.delegate.networks import DTYPES, Network
from tests.delegate.targets import CHOSEN

ACTIVATIONS = st.sampled_from(["NONE", "RELU", "RELU6", "RELU_N1_TO_1"])
CHANNELS = st.sampled_from([1, 3, 4, 8, 15, 16, 17, 24, 33, 65])


def pairs(most):
    return st.tuples(st.integers(1, most), st.integers(1, most))


def window(draw, x, dilation=2):
    """A kernel's size, and the options with which it leaves an output."""
    kernel, stride, dilation = draw(pairs(4)), draw(pairs(2)), draw(pairs(dilation))
    fits = all((size - 1) * gap < side for size, gap, side in zip(kernel, dilation, x.shape[1:], strict=False))
    padding = draw(st.sampled_from(["SAME", "VALID"] if fits else ["SAME"]))
    return kernel, {"stride": stride, "dilation": dilation, "padding": padding, "activation": draw(ACTIVATIONS)}


def keep(net, op, *others):
    """Apply an operator whose output has its input's quantization."""
    net.x = net.builder.apply(op, net.x, *others)


# Each adds a layer after `net.x`; `made` has the tensors so far.


def pointwise(draw, net, made):
    net.conv(draw(CHANNELS), activation=draw(ACTIVATIONS))


def convolution(draw, net, made):
    kernel, options = window(draw, net.x)
    groups = draw(st.sampled_from([n for n in (1, 2, 3) if net.x.shape[3] % n == 0]))
    net.conv(groups * draw(CHANNELS), kernel, groups, **options)


def depthwise(draw, net, made):
    kernel, options = window(draw, net.x)
    net.depthwise(kernel, draw(st.sampled_from([1, 1, 2])), **options)


def pool(draw, net, made):
    kernel, options = window(draw, net.x, dilation=1)
    kind = draw(st.sampled_from([ops.MaxPool2D, ops.AveragePool2D]))
    keep(net, kind(ops.Padding[options["padding"]], *options["stride"], *kernel))


def pad(draw, net, made):
    net.pad(*(draw(st.tuples(st.integers(0, 2), st.integers(0, 2))) for _ in "hw"))


def unary(draw, net, made):
    net.apply(draw(st.sampled_from([ops.HardSwish, ops.Relu, ops.Relu6]))())


def binary(draw, net, made):
    """With an earlier tensor that broadcasts against this one, as in a residual or a squeeze-and-excite."""
    fitting = [
        t for t in made if all(1 in pair or pair[0] == pair[1] for pair in zip(t.shape, net.x.shape, strict=True))
    ]
    kind = draw(st.sampled_from([ops.Add, ops.Sub, ops.Mul]))
    net.apply(kind(fused_activation_function=ops.Activation[draw(ACTIVATIONS)]), draw(st.sampled_from(fitting)))


def mean(draw, net, made):
    net.apply(ops.Mean(keep_dims=True), np.int32([1, 2]))


def transpose(draw, net, made):
    keep(net, ops.Transpose(), np.int32([0, *draw(st.permutations([1, 2, 3]))]))


def reshape(draw, net, made):
    batch, height, width, channels = net.x.shape
    keep(
        net, ops.Reshape(), np.int32([batch, *draw(st.sampled_from([(width, height), (1, height * width)])), channels])
    )


LAYERS = [pointwise, depthwise, convolution, binary, unary, pool, pad, mean, transpose, reshape]


@st.composite
def graphs(draw, dtype):
    shape = draw(st.integers(1, 2)), *draw(pairs(14)), draw(CHANNELS)
    net = Network(shape, dtype, draw(st.integers(0, 2**32)))
    made = [net.x]
    for layer in draw(st.lists(st.sampled_from([*LAYERS[:4], *LAYERS]), min_size=2, max_size=7)):
        if draw(st.integers(0, 5)) == 5:
            net.x = draw(st.sampled_from(made))
        layer(draw, net, made)
        made.append(net.x)
    return net.builder.graph([net.x, *draw(st.lists(st.sampled_from(made[1:-1]), max_size=1))])


@pytest.mark.parametrize("dtype", DTYPES)
@settings(
    max_examples=100 if CHOSEN else 12,
    derandomize=not CHOSEN,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data(), threads=st.integers(1, 3), band_share=st.sampled_from([2**-12, 2**-8, bands.BAND_SHARE]))
def test_delegate_equals_reference(isa, dtype, data, threads, band_share):
    with mock.patch.object(bands, "BAND_SHARE", band_share):
        harness.check(data.draw(graphs(dtype)), isa, threads=threads, tolerance=1e-4)
