"""Handles that are passed to subgraphs, and variables that change their shape."""

from dataclasses import replace

import numpy as np
import pytest

import litejit
from litejit import format, ops
from litejit.graph import RESOURCE, Module, Tensor
from tests import oracle
from tests.cases.case import assert_matches

HANDLE, COUNT, X = Tensor("", RESOURCE, ()), np.int32([0]), np.float32([1, 2, 3])


def graph_of(body, *inputs):
    builder = format.Builder()
    return builder.graph(body(builder, *(builder.input(x.shape, x.dtype) for x in inputs)))


def handle(builder, name):
    return builder.node(ops.VarHandle("", name), [], [HANDLE])[0]


def read(builder, variable, like):
    return builder.node(ops.ReadVariable(), [variable], [like], infer=False)[0]


def assign(builder, variable, value):
    builder.node(ops.AssignVariable(), [variable, value], [], infer=False)


def starting(**values):
    return graph_of(lambda builder: [assign(builder, handle(builder, name), x) for name, x in values.items()] and [])


def assert_matches_oracle(module, *calls):
    content = format.write(module)
    for reference in False, True:
        model = litejit.load(content, reference=reference)
        for inputs, expected in zip(calls, oracle.run_calls(content, calls), strict=True):
            assert_matches(model.run(inputs), expected)


def looping(gives_back=True):
    """One loop, run on each of two variables, whose body hands its variable on to a branch."""

    def main(builder, n, x):
        builder.node(ops.CallOnce(1), [], [])
        loops = (
            builder.node(ops.While(2, 3), [n, handle(builder, name), x], [n, HANDLE, x], infer=False) for name in "ab"
        )
        return [read(builder, variable, x) for _, variable, _ in loops]

    def condition(builder, n, variable, x):
        return builder.apply(ops.Greater(), n, COUNT, dtype=bool)

    def body(builder, n, variable, x):
        (y,) = builder.node(ops.If(4, 4), [condition(builder, n, variable, x), variable, x], [x], infer=False)
        return [builder.apply(ops.Sub(), n, np.int32([1])), variable if gives_back else handle(builder, "a"), y]

    def branch(builder, variable, x):
        assign(builder, variable, builder.apply(ops.Add(), read(builder, variable, x), x))
        return builder.apply(ops.Add(), x, x)

    inner = (graph_of(function, COUNT, HANDLE, X) for function in (condition, body))
    return Module((graph_of(main, COUNT, X), starting(a=X, b=100 * X), *inner, graph_of(branch, HANDLE, X)))


def test_handles_reach_loops_and_branches():
    assert_matches_oracle(looping(), [np.int32([3]), X], [np.int32([0]), X], [np.int32([1]), -X])


def test_a_loop_cannot_swap_its_handle():
    with pytest.raises(ValueError, match=r"\(WHILE\): its body must give back the handles"):
        litejit.load(looping(gives_back=False))


def test_a_variable_that_grows():
    def main(builder, x):
        builder.node(ops.CallOnce(1), [], [])
        variable = handle(builder, "history")
        longer = builder.apply(ops.Concatenation(), read(builder, variable, replace(x, signature=(-1,))), x)
        assign(builder, variable, longer)
        return builder.apply(ops.Neg(), longer)

    # TFLite is no guide here: it reads such a variable into an array of the file's shape.
    model, history = litejit.load(Module((graph_of(main, X), starting(history=X[:1])))), X[:1]
    for x in X, 2 * X[:2], 3 * X:
        history = np.concatenate([history, x])
        assert_matches([model(x)], [-history])
