"""Shapes, folding, variables, control flow and custom operators."""

from dataclasses import replace

import numpy as np
import pytest

from litejit import format, ops
from litejit.graph import RESOURCE, Module, Tensor
from litejit.ops import control
from litejit.passes.specialize import specialize
from tests import oracle
from tests.cases.case import assert_matches
from tests.reference import Reference

HANDLE = Tensor("", RESOURCE, ())


def graph_of(body, *inputs):
    """A graph from a function of a builder and of input tensors like the given arrays."""
    builder = format.Builder()
    return builder.graph(body(builder, *(builder.input(x.shape, x.dtype) for x in inputs)))


def assert_matches_oracle(module, *calls):
    reference = Reference(module)
    for inputs, expected in zip(calls, oracle.run_calls(format.write(module), calls), strict=True):
        assert_matches(reference(*inputs), expected)


X = np.float32([[1, 2, 3], [4, 5, 6]])


def flatten(builder, x):
    sizes = builder.apply(ops.ShapeOf(), x, dtype="int32")
    batch = builder.apply(ops.StridedSlice(shrink_axis_mask=1), sizes, np.int32([0]), np.int32([1]), np.int32([1]))
    flat = builder.apply(ops.Reshape(), x, builder.apply(ops.Pack(0, 2), batch, np.int32(-1)), shape=x.shape)
    return builder.apply(ops.Mul(), flat, builder.apply(ops.Dequantize(), np.float16([2]), dtype="float32"))


def test_shape_chains_and_float16_constants_fold_at_each_shape():
    module = Module((graph_of(flatten, X),))
    first, second = (specialize(module, 0, [shape]) for shape in ((5, 2, 3), (7, 4)))
    assert [node.op.name for node in first.nodes] == ["RESHAPE", "MUL"]
    assert (first.outputs[0].shape, second.outputs[0].shape) == ((5, 6), (7, 4))
    assert first.nodes[1].input(1) is second.nodes[1].input(1)
    assert [tensor.index for tensor in first.tensors] == list(range(len(module.main.tensors)))
    assert first.tensors[first.outputs[0].index] is first.outputs[0]


def test_large_constants_are_left_to_run_time():
    def fill(builder):
        return builder.apply(ops.Fill(), np.int32([2**14, 2**14]), np.float32(1), dtype="float32")

    assert [node.op.name for node in specialize(Module((graph_of(fill),))).nodes] == ["FILL"]


def test_parameters_known_only_at_run_time():
    def row(builder, x, begin):
        return builder.apply(ops.Slice(), x, begin, np.int32([1, -1]), shape=(1, 3))

    module = Module((graph_of(row, X, np.int32([0, 0])),))
    assert_matches_oracle(module, [X, np.int32([0, 0])], [X, np.int32([1, 0])])
    with pytest.raises(ValueError, match=r"node 0 \(SLICE\): .*out of range"):
        Reference(module)(X, np.int32([2, 0]))
    assert_matches(Reference(module)(X, np.int32([0, 1])), [X[:1, 1:]])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((3,), "no graph 3"), ((0, []), "has 1 inputs"), ((0, [(2**20, 2**20)]), "limit"), ((0, [(-1, 3)]), "negative")],
)
def test_bad_request(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        specialize(Module((graph_of(flatten, X),)), *arguments)


def test_tensor_read_before_it_is_written():
    graph = graph_of(flatten, X)
    with pytest.raises(ValueError, match=r"node 5 \(MUL\): .* read before it is written"):
        specialize(Module((replace(graph, nodes=graph.nodes[::-1]),)))


def handle(builder):
    return builder.node(ops.VarHandle("", "total"), [], [HANDLE])[0]


def accumulate(builder, x):
    variable = handle(builder)
    total = builder.apply(ops.Add(), builder.node(ops.ReadVariable(), [variable], [x], infer=False)[0], x)
    builder.node(ops.AssignVariable(), [variable, total], [], infer=False)
    return total


def initialize(builder):
    builder.node(ops.AssignVariable(), [handle(builder), 100 * X], [], infer=False)
    return []


def once_then(body):
    def main(builder, *inputs):
        builder.node(ops.CallOnce(1), [], [])
        return body(builder, *inputs)

    return main


def test_variables_start_from_call_once_and_carry_over():
    module = Module((graph_of(once_then(accumulate), X), graph_of(initialize)))
    assert_matches_oracle(module, [X], [2 * X], [-X])
    first, second = specialize(module), specialize(module)
    assert [node.op.name for node in first.nodes] == ["READ_VARIABLE", "ADD", "ASSIGN_VARIABLE"]
    assert first.nodes[0].input() is second.nodes[2].input()
    with pytest.raises(ValueError, match="cannot change its shape"):
        specialize(module, 0, [(4, 2, 3)])


def branch(first, second):
    return lambda builder, condition, x: builder.node(ops.If(first, second), [condition, x], [x])


def negate(builder, x):
    return builder.apply(ops.Neg(), x)


YES, NO = np.array([True]), np.array([False])


def test_if_with_a_variable_in_one_branch():
    graphs = (
        graph_of(once_then(branch(2, 3)), YES, X),
        graph_of(initialize),
        graph_of(accumulate, X),
        graph_of(negate, X),
    )
    assert_matches_oracle(Module(graphs), [YES, X], [NO, X], [YES, X])
    assert specialize(Module(graphs)).nodes[0].inputs[-1].variable


def countdown(step):
    count = np.int32([0])

    def condition(builder, n, x):
        return builder.apply(ops.Greater(), n, count, dtype="bool")

    def body(builder, n, x):
        return [builder.apply(ops.Sub(), n, np.int32([1])), builder.apply(step, x, x)]

    def main(builder, n, x):
        return builder.node(ops.While(1, 2), [n, x], [n, x])

    return Module(tuple(graph_of(function, count, X) for function in (main, condition, body)))


def test_while_at_several_counts_and_shapes():
    assert_matches_oracle(countdown(ops.Add()), [np.int32([5]), X], [np.int32([0]), X], [np.int32([2]), X[:1]])


def test_while_whose_values_grow():
    assert_matches_oracle(countdown(ops.Concatenation()), [np.int32([3]), X], [np.int32([0]), X], [np.int32([1]), X])


def test_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(control, "MAX_ITERATIONS", 20)
    with pytest.raises(ValueError, match=r"node 0 \(WHILE\): .*limit of 20 iterations"):
        Reference(countdown(ops.Add()))(np.int32([21]), X)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Module((graph_of(branch(0, 0), YES, X),)), "calls itself"),
        (Module((graph_of(branch(1, 7), YES, X), graph_of(negate, X))), "no graph 7"),
        (Module((graph_of(branch(1, 1), X, X), graph_of(negate, X))), "single value"),
        (Module((graph_of(branch(1, 1), YES, X), graph_of(negate, np.int32(X)))), "must be float32"),
    ],
)
def test_bad_control_flow(module, cause):
    with pytest.raises(ValueError, match=rf"node 0 \((IF|WHILE)\): .*{cause}"):
        specialize(module)


def chain(*operators):
    def body(builder, x):
        for op in operators:
            x = builder.apply(op, x, shape=x.shape)
        return x

    return Module((graph_of(body, X),))


def test_unknown_operators_are_refused_together():
    with pytest.raises(ValueError, match="does not have: Mystery, Riddle"):
        specialize(chain(ops.Unknown("Riddle"), ops.Neg(), ops.Unknown("Mystery"), ops.Unknown("Riddle")))


def test_custom_operator_gets_its_options_and_sets_its_shapes():
    ops.register_operator(
        "RepeatRows",
        lambda x, options: x.repeat(options[0], 0),
        lambda shape, options: [(shape[0] * options[0], *shape[1:])],
    )
    assert_matches(Reference(chain(ops.Unknown("RepeatRows", b"\3"), ops.Neg()))(X), [-X.repeat(3, 0)])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, options: x[0], r"shape \[3\]"),
        (lambda x, options: [x, x], "gave 2 outputs"),
        (lambda x, options: x.fill(0), "read-only"),
    ],
)
def test_custom_operator_that_misbehaves(function, cause):
    ops.register_operator("Misbehaves", function)
    with pytest.raises(ValueError, match=rf"node 0 \(Misbehaves\): .*{cause}"):
        Reference(chain(ops.Unknown("Misbehaves")))(X)


def large_convolution(builder):
    image, window = (
        builder.apply(ops.Fill(), np.int32([1, side, side, 1]), np.float32(1), dtype="float32") for side in (500, 150)
    )
    return builder.apply(ops.Conv2D(), image, window)


def test_folding_is_bounded_by_its_work():
    assert [node.op.name for node in specialize(Module((graph_of(large_convolution),))).nodes] == ["CONV_2D"]


def test_call_once_is_bounded_by_its_work():
    with pytest.raises(ValueError, match=r"CALL_ONCE\): its graph takes [\d,]+ operations"):
        specialize(Module((graph_of(once_then(negate), X), graph_of(large_convolution))))


def test_nested_branches_at_ever_new_shapes_are_planned_when_they_run():
    """Each level calls the next at two shapes, which makes 2^depth of them."""

    def level(number, depth):
        def body(builder, flag, x):
            if number == depth:
                return builder.apply(ops.Sum(), x, np.int32([0]))
            padded = (builder.apply(ops.Pad(), x, np.int32([[0, more]])) for more in (0, 2**number))
            inner = ops.If(number + 1, number + 1)
            return builder.apply(
                ops.Add(), *(builder.apply(inner, flag, flag, p, dtype="float32", shape=()) for p in padded)
            )

        return graph_of(body, YES, X[0, :1])

    deep, shallow = (Module(tuple(level(number, depth) for number in range(depth + 1))) for depth in (24, 4))
    assert specialize(deep).cut
    assert not specialize(shallow).cut
    assert Reference(shallow)(YES, np.float32([3]))[0] == 3 * 2**4


def test_nesting_has_a_limit():
    graphs = [graph_of(branch(number + 1, number + 1), YES, X) for number in range(40)]
    with pytest.raises(ValueError, match="nested more than 32 deep"):
        specialize(Module((*graphs, graph_of(negate, X))))
