from dataclasses import replace

import numpy as np

import litejit
from litejit import ops
from litejit.format import write
from litejit.graph import Graph, Node, Tensor
from tests import oracle
from tests.cases import CASES
from tests.cases.case import assert_matches


def assert_calls_agree(graph, calls):
    content = write(graph)
    model = litejit.load(content)
    for inputs, expected in zip(calls, oracle.ask(oracle.PLAIN, content, calls), strict=True):
        assert_matches(model.run(inputs), expected)


def test_a_dequantized_constant_is_only_the_first_value_of_a_state():
    case = next(case for name, case in CASES.items() if name.startswith("lstm/float32/"))
    states = [tensor for tensor in case.graph.tensors if tensor.variable]
    halves = [Tensor("", np.dtype("float16"), y.shape, data=np.full(y.shape, 0.5, "float16")) for y in states]
    first = [Node(ops.Dequantize(), (half,), (y,)) for half, y in zip(halves, states, strict=True)]
    assert_calls_agree(replace(case.graph, nodes=(*first, *case.graph.nodes)), [case.inputs] * 3)


def test_a_node_may_write_a_variable_that_an_earlier_one_reads():
    x = Tensor("x", np.dtype("float32"), (3,))
    state, total = replace(x, name="state", variable=True), replace(x, name="total")
    nodes = Node(ops.Add(), (x, state), (total,)), Node(ops.Neg(), (total,), (state,))
    assert_calls_agree(Graph(nodes, (x,), (total,)), [[np.float32([1, 2, 3]) * call] for call in (1, 5, 2)])
