"""Kernels with symbolic sizes, which only programs of many kernels get unless a test says otherwise."""

import pytest

from litejit import ops
from litejit.codegen.dsl import Sizes
from litejit.delegate.cpu import compiler
from tests.delegate import harness
from tests.delegate.networks import DTYPES, Network


@pytest.fixture(autouse=True)
def always():
    with harness.general_kernels():
        yield


def by_channel(net):
    values = net.random.uniform(0, 100, net.x.shape[3]).astype(net.dtype)
    return net.apply(ops.Mul(), net.builder.constant(values, net.quantization()))


def residual(net, channels):
    x = net.conv(channels, stride=(1, 2)).x
    return net.depthwise().conv(channels).apply(ops.Add(), x)


NETWORKS = {
    "a residual block": ((1, 5, 14, 23), lambda net: residual(net, 37)),
    "padded windows": ((1, 6, 7, 19), lambda net: net.conv(70, (2, 3)).depthwise((5, 5))),
    "runs whose last steps are joined": ((1, 8, 9, 3), lambda net: net.conv(32, (5, 7))),
    "Winograd's method": ((1, 12, 11, 40), lambda net: net.conv(50, (3, 3))),
    "a row shorter than a vector": ((1, 9, 9, 5), by_channel),
    "a row longer than a vector": ((1, 3, 5, 67), by_channel),
}


def kernels(net, isa):
    (part,) = compiler.split(harness.specialize(net.graph()))
    return set(compiler.plan(part, isa, 1, "float32")[1].kernels)


@pytest.mark.two_isas
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "layers"), NETWORKS.values(), ids=NETWORKS)
def test_general_kernels_equal_the_reference(shape, layers, dtype, isa):
    harness.check(layers(Network(shape, dtype)).graph(), isa, threads=1, tolerance=1e-4)


@pytest.mark.two_isas
def test_layers_of_other_sizes_need_no_more_kernels(isa):
    first, second = (residual(Network((1, 8, 16, channels - 1), "float32"), channels) for channels in (192, 384))
    assert kernels(first, isa) == kernels(second, isa)


def test_a_symbolic_size_answers_only_what_holds_for_all_its_values():
    size = Sizes()
    channels = size(70, least=16, step=4)
    assert (size.arguments, size(15, least=16)) == ([13], 15)
    assert (min(channels, 16), channels % 4, channels > 17, 3 * channels - channels * 3) == (16, 2, True, 0)
    for undecided in (lambda: channels < 64, lambda: channels % 8, lambda: range(channels), lambda: channels + size(1)):
        with pytest.raises(TypeError):
            undecided()
