import numpy as np
import pytest

from litejit import ops
from litejit.codegen import isa as isas
from litejit.format import Builder
from litejit.graph import Module
from litejit.ops.execution import run_graph
from litejit.passes.specialize import specialize
from litejit.passes.transposes import cancel_transposes
from tests.delegate import harness

TO_NHWC, TO_NCHW = np.int32([0, 2, 3, 1]), np.int32([0, 3, 1, 2])
SLOPES = np.float32([0.1, -0.2, 0.3, 0.4]).reshape(4, 1, 1)


def conv(b, x):
    """A convolution as an NCHW export writes it."""
    weights = np.random.default_rng(0).standard_normal((4, 3, 3, x.shape[1])).astype("float32") / 4
    y = b.apply(ops.Conv2D(), b.apply(ops.Transpose(), x, TO_NHWC), weights, np.ones(4, "float32"))
    return b.apply(ops.Transpose(), y, TO_NCHW)


def residual(b, x):
    y = b.apply(ops.Relu(), conv(b, x))
    return conv(b, b.apply(ops.Add(), conv(b, y), y))


def squeeze_and_excite(b, x):
    y = conv(b, x)
    gate = b.apply(ops.Logistic(), conv(b, b.apply(ops.Mean(keep_dims=True), y, np.int32([2, -1]))))
    return conv(b, b.apply(ops.Mul(), y, gate))


def tapped(b, x):
    y = b.apply(ops.Relu(), conv(b, x))
    return [y, conv(b, y)]


def swapped_twice(b, x):
    return b.apply(ops.Transpose(), b.apply(ops.Transpose(), x, TO_NHWC), TO_NHWC)


# Each with the TRANSPOSEs that must be left.
CASES = {
    "a bare pair": (lambda b, x: conv(b, conv(b, x)), 2),
    "a constant by channel": (lambda b, x: conv(b, b.apply(ops.Prelu(), conv(b, x), SLOPES)), 2),
    "an activation at the end": (lambda b, x: b.apply(ops.Tanh(), conv(b, conv(b, x))), 2),
    "residual": (residual, 2),
    "residual from the input": (lambda b, x: conv(b, b.apply(ops.Add(), conv(b, x), x)), 2),
    "pad": (lambda b, x: conv(b, b.apply(ops.Pad(), conv(b, x), np.int32([[0, 0], [0, 1], [2, 0], [1, 3]]))), 2),
    "join": (lambda b, x: conv(b, b.apply(ops.Concatenation(axis=-3), conv(b, x), conv(b, x))), 2),
    "squeeze and excite": (squeeze_and_excite, 2),
    "an inner tensor is an output": (tapped, 3),
    "softmax depends on the order": (lambda b, x: conv(b, b.apply(ops.Softmax(1.0), conv(b, x))), 4),
    "two that do not cancel merge": (swapped_twice, 1),
    "from input to output": (lambda b, x: b.apply(ops.Transpose(), b.apply(ops.Transpose(), x, TO_NHWC), TO_NCHW), 1),
}


def _graph(recipe):
    builder = Builder()
    return builder.graph(recipe(builder, builder.input((2, 4, 5, 7))))


@pytest.mark.parametrize(("recipe", "left"), CASES.values(), ids=CASES)
def test_transposes_cancel_and_the_result_stays(recipe, left):
    graph = harness.specialize(_graph(recipe))
    rewritten, inputs = cancel_transposes(graph), harness.random_inputs(graph)
    assert sum(isinstance(node.op, ops.Transpose) for node in rewritten.nodes) == left
    indices = sorted(part.index for node in rewritten.nodes for part in (node, *node.absorbed))
    assert indices == [*range(len(graph.nodes))]
    for actual, expected in zip(run_graph(rewritten, inputs), run_graph(graph, inputs), strict=True):
        harness.assert_matches(actual, expected)


@pytest.mark.parametrize("name", ["residual", "pad", "join", "squeeze and excite"])
def test_compiled_export_equals_the_reference(name):
    harness.check(_graph(CASES[name][0]), isas.select())


def test_transposed_constants_keep_their_identity_across_resizes():
    module = Module((_graph(CASES["a constant by channel"][0]),))
    graphs = (cancel_transposes(specialize(module, 0, [(1, 4, side, side)])) for side in (4, 9))
    small, large = (node.input(1) for graph in graphs for node in graph.nodes if isinstance(node.op, ops.Prelu))
    assert small is large
