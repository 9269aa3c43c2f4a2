"""Deep float layers in slices, and weights kept as float16."""

import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.ops import Activation
from tests.cases.weighted import Layer
from tests.delegate import harness
from tests.delegate.methods.bfloat import EMULATED
from tests.delegate.methods.layers import check, labels, layer_case
from tests.delegate.networks import Network
from tests.delegate.targets import BEST

DEEP = Layer(size=(3, 3), depth=2402, channels=260, kernel=(1, 1), activation=Activation.RELU6, batch=2)


@pytest.mark.parametrize("family", ["conv", "fully_connected"])
def test_slices_add_up_before_the_activation(isa, family):
    case = layer_case(family, "float32", DEEP)
    assert labels(case.graph, isa).count("gemm") == 3
    check(case, isa)


@pytest.mark.parametrize(("target", "precision", "tolerance"), [(BEST, "float32", 1e-5), (EMULATED, "half", 1e-2)])
def test_slices_between_other_layers_with_a_fused_residual(target, precision, tolerance):
    net = Network((1, 20, 21, 4), "float32")
    residual = net.conv(256).x
    graph = net.conv(2304).conv(256).apply(ops.Add(), residual).conv(3).graph()
    harness.check(graph, target, precision=precision, tolerance=tolerance)


def _dense(weights, rows):
    return Network((rows, weights.shape[1]), "float32").apply(ops.FullyConnected(), weights).graph()


def _weight_size(graph, isa):
    (part,) = compiler.split(harness.specialize(graph))
    return compiler.compile_graph(part, isa).weights.segments[0].size


def test_float16_values_are_kept_as_float16_and_change_nothing(isa):
    exact = np.random.default_rng(0).standard_normal((128, 75)).astype(np.float16).astype(np.float32)
    exact[0, :3] = 2.0**-24, 65504, -(2.0**-15)
    inexact = exact.copy()
    inexact[-1, -1] = 1 + 2.0**-11
    assert (_weight_size(_dense(exact, 2), isa) < 0.6 * exact.nbytes) == isa.converts_halves
    assert _weight_size(_dense(inexact, 2), isa) > inexact.nbytes

    (x,) = harness.random_inputs(_dense(exact, 20))
    (few,), (many,) = (harness.run(_dense(exact, rows), isa, [x[:rows]]) for rows in (2, 20))
    np.testing.assert_array_equal(few, many[:2])
