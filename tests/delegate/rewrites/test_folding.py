import numpy as np
import pytest

from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.format import Builder
from litejit.graph import Module
from litejit.ops.execution import run_graph
from litejit.passes.rewrite import rewrite
from litejit.passes.specialize import specialize
from tests.delegate import harness

CHANNELS = 6
RELU = {"fused_activation_function": ops.Activation.RELU}


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype("float32")


C = _normal(CHANNELS)
PRODUCERS = {
    "convolution": lambda b, x: b.apply(ops.Conv2D(), x, _normal(CHANNELS, 3, 3, 3), C + 1),
    "depthwise": lambda b, x: b.apply(ops.DepthwiseConv2D(depth_multiplier=2), x, _normal(1, 3, 3, CHANNELS), C - 1),
    "dense with no bias": lambda b, x: b.apply(ops.FullyConnected(), x, _normal(CHANNELS, 3)),
}
# What follows the producer, and how many of its nodes must be left.
TAILS = {
    "batch norm": (lambda b, y: b.batch_norm(y, C, C * C, C + 2, -C, activation=ops.Activation.RELU6), 0),
    "bias and relu": (lambda b, y: b.apply(ops.Relu(), b.apply(ops.Add(), C, y)), 0),
    "subtracted and divided": (lambda b, y: b.apply(ops.Div(), b.apply(ops.Sub(), y, C), np.float32(3)), 0),
    "subtracted from": (lambda b, y: b.apply(ops.Sub(), C[None], y), 0),
    "a divisor": (lambda b, y: b.apply(ops.Div(), C, b.apply(ops.Add(), y, C + 50)), 1),
    "after an activation": (lambda b, y: b.apply(ops.Mul(), b.apply(ops.Add(**RELU), y, C), C), 1),
    "not by channel": (lambda b, y: b.apply(ops.Mul(), y, _normal(y.shape[-2], 1)), 1),
    "an infinite factor": (lambda b, y: b.apply(ops.Mul(), y, np.float32(np.inf)), 1),
    "a higher rank": (lambda b, y: b.apply(ops.Add(), y, C.reshape(1, 1, 1, 1, -1)), 1),
    "a second reader": (lambda b, y: b.apply(ops.Add(), b.apply(ops.Mul(), y, C), y), 2),
    "also an output": (lambda b, y: [y, b.apply(ops.Relu6(), y)], 1),
}


def _graph(producer, tail):
    builder = Builder()
    return builder.graph(tail(builder, producer(builder, builder.input((1, 5, CHANNELS, 3)))))


@pytest.mark.parametrize("producer", PRODUCERS.values(), ids=PRODUCERS)
@pytest.mark.parametrize(("tail", "left"), TAILS.values(), ids=TAILS)
def test_folded_graph_equals_the_unfused_reference(producer, tail, left):
    graph = harness.specialize(_graph(producer, tail))
    folded, inputs = rewrite(graph), harness.random_inputs(graph)
    assert len(folded.nodes) == 1 + left
    assert sorted(part.index for node in folded.nodes for part in (node, *node.absorbed)) == [*range(len(graph.nodes))]
    for actual, expected in zip(run_graph(folded, inputs), run_graph(graph, inputs), strict=True):
        harness.assert_matches(actual, expected)


@pytest.mark.parametrize("activation", [ops.Relu(), ops.Relu6(), ops.HardSwish()], ids=repr)
def test_convolution_batch_norm_and_activation_are_one_step(activation, isa):
    graph = _graph(PRODUCERS["convolution"], lambda b, y: b.apply(activation, b.batch_norm(y, C, C * C + 1)))
    harness.check(graph, isa, threads=1)
    assert compiler.compile_graph(harness.specialize(graph), isa).steps[-1].nodes == (0, 1, 2, 3)


def test_folded_weights_keep_their_identity_across_resizes():
    module = Module((_graph(PRODUCERS["convolution"], TAILS["batch norm"][0]),))
    small, large = (rewrite(specialize(module, 0, [(1, side, side, 3)])).nodes[0] for side in (4, 9))
    assert small.inputs[1:] == large.inputs[1:]
