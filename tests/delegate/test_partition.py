import numpy as np

from litejit import ops
from litejit.delegate.cpu import compiler, lowering
from litejit.format import Builder
from tests.delegate import harness


def unclaimed(builder, x):
    return builder.apply(ops.AddN(), *[x] * 7)


def names(parts):
    return [[node.index for node in part.nodes] for part in parts]


def test_independent_branches_merge_around_unclaimed_nodes():
    builder = Builder()
    x = builder.input((8,))
    branches = [builder.apply(ops.Relu(), unclaimed(builder, builder.apply(ops.Abs(), x))) for _ in range(2)]
    parts = compiler.split(harness.specialize(builder.graph(builder.apply(ops.Add(), *branches))))
    assert names(parts) == [[0, 3], [1, 4], [2, 5, 6]]
    assert lowering.refusal(parts[1].nodes[0]) == "it has more than 6 inputs"
    assert [(len(part.inputs), len(part.outputs)) for part in (parts[0], parts[2])] == [(1, 2), (2, 1)]


def test_a_tensor_read_inside_and_outside_is_an_output():
    builder = Builder()
    inner = builder.apply(ops.Abs(), builder.input((8,)))
    graph = builder.graph([builder.apply(ops.Neg(), inner), unclaimed(builder, inner)])
    first, _ = compiler.split(harness.specialize(graph))
    assert [tensor.index for tensor in first.outputs] == [inner.index, graph.outputs[0].index]


def test_an_empty_tensor_beside_others_is_left_with_a_reason():
    builder = Builder()
    graph = builder.graph(
        builder.apply(
            ops.ScatterNd(), builder.input((2, 0), np.int32), builder.input((2, 3)), np.int32([3]), dtype=np.float32
        )
    )
    assert harness.refusals(graph) == ["it has an empty tensor"]
