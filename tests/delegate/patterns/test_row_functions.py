import numpy as np
import pytest

from litejit.graph import Quantization
from tests.cases.kernels import QuantizedNorm
from tests.delegate import harness
from tests.delegate.elementwise.chains import labels
from tests.reference import Reference

pytestmark = pytest.mark.two_isas


def check(net, outputs, isa):
    """On rows that each have a mean and a spread of their own."""
    graph = net.graph(outputs)
    x, *others = harness.random_inputs(graph)
    spread, mean = (net.random.uniform(*ends, (*x.shape[:-1], 1)) for ends in ((0.1, 0.7), (-0.3, 0.3)))
    limits = np.iinfo(x.dtype)
    middle = (limits.min + limits.max) / 2
    inputs = [((x - middle) * spread + mean * (limits.max - middle) + middle).astype(x.dtype), *others]
    expected = Reference(harness._module(graph))(*inputs)
    assert len(np.unique(expected[0])) > 30
    harness.check(graph, isa, inputs, expected, threads=2)
    return labels(graph)


@pytest.mark.parametrize(
    ("form", "dtype", "channels"),
    [
        ("pytorch", "int8", 96),
        ("pytorch", "int16", 37),
        ("keras", "int8", 333),
        ("onnx", "uint8", 17),
        ("rms", "int8", 64),
    ],
)
def test_a_quantized_norm_is_one_step_with_the_result_of_its_nodes(form, dtype, channels, isa):
    net = QuantizedNorm(dtype, (2, 19, channels))
    assert check(net, getattr(net, form)(net.x), isa) == ["row function"]


def test_a_norm_takes_in_a_gain_and_a_residual_that_are_inputs(isa):
    n = QuantizedNorm("int8", (40, 40))
    assert check(n, n.Add(n.Mul(n.rms(n.x), n.source(40)), n.source(40, 40)), isa) == ["row function"]


def test_one_norm_after_another_is_not_computed_again(isa):
    n = QuantizedNorm("int8", (5, 16))
    assert check(n, n.rms(n.pytorch(n.x, affine=False)), isa) == ["row function"] * 2


@pytest.mark.parametrize("fault", ["read elsewhere", "along columns", "of another axis"])
def test_other_statistics_stay_apart(fault, isa):
    n = QuantizedNorm("int8", (16, 16))
    axis, keep = 0 if fault == "of another axis" else 1, fault != "along columns"
    mean = n.Mean(n.x, np.int32([axis]), keep_dims=keep, scale=Quantization.of(0.01))
    outputs = [n.Sub(n.x, mean), mean][: 1 + (fault == "read elsewhere")]
    assert "row function" not in check(n, outputs, isa)
