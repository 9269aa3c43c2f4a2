"""Shapes that depend on values cut the plan."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.format import Builder, write
from litejit.graph import RESOURCE, Module, Tensor
from tests import oracle
from tests.cases.case import assert_matches
from tests.runtime import graphs

WHERE = ops.OPERATORS["WHERE"]()


def positives(builder, x):
    """The positive values of a vector."""
    places = builder.apply(
        WHERE, builder.apply(ops.Greater(), x, np.float32(0), dtype=bool), dtype="int64", shape=(1, 1)
    )
    return builder.apply(ops.GatherNd(), x, places, shape=(1,))


def twice_filtered():
    """Compiled nodes before, between and after two cuts, and an output that the cuts pass by."""
    builder = Builder()
    x = builder.apply(ops.Add(), builder.input((6,)), np.float32(1), name="shifted")
    once = builder.apply(ops.Sub(), positives(builder, x), np.float32(2), name="once")
    return write(builder.graph([builder.apply(ops.Mul(), positives(builder, once), np.float32(3)), x]))


INPUTS = np.float32([[1, 2, 3, 4, 5, 6], [-5, 0, 7, -2, 0.5, 3], [-2] * 6, [0] * 6])


@pytest.mark.parametrize("reference", [False, True])
def test_each_call_has_its_own_shapes_empty_ones_included(reference):
    model = litejit.load(twice_filtered(), reference=reference)
    for x in INPUTS:
        shifted = x + 1
        once = shifted[shifted > 0] - 2
        assert_matches(model(x), [3 * once[once > 0], shifted])
    assert_matches(model(INPUTS[1]), oracle.run(twice_filtered(), INPUTS[1]))


def test_the_parts_are_compiled_once_for_each_shape_and_kept_on_the_disk(compiles):
    def run():
        model = litejit.load(twice_filtered())
        return [model(x) for x in [*INPUTS[:2]] * 3]

    cold = run()
    assert [[node.op.name for node in part.nodes][-1] for part in compiles] == ["WHERE", *["WHERE", "MUL"] * 2]
    compiles.clear()
    np.testing.assert_equal(run(), cold)
    assert not compiles


def test_details_and_intermediates_follow_the_last_invoke(allocated):
    interpreter = allocated(twice_filtered())
    for x, kept, found in zip(INPUTS, (6, 4, 0, 6), (5, 2, 0, 0), strict=True):
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        assert interpreter.get_output_details()[0]["shape"].tolist() == [found]
        (once,) = (entry for entry in interpreter.get_tensor_details() if entry["name"] == "once")
        assert once["shape"].tolist() == [kept]
        interpreter = copy.deepcopy(interpreter)
        assert_array_equal(interpreter.get_tensor(once["index"]), x[x > -1] - 1)
        assert len(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])) == found


def test_a_profile_has_the_steps_after_a_cut():
    steps = litejit.load(twice_filtered()).profile(INPUTS[0], runs=2).steps
    assert {index for step in steps for index in step.nodes} == set(range(9))


def test_strict_mode_and_export_name_the_node(tmp_path):
    with pytest.raises(RuntimeError, match=r"node 2 \(WHERE\): its output's shape depends on values"):
        litejit.load(twice_filtered(), strict=True)
    with pytest.raises(ValueError, match=r"node 2 \(WHERE\): its output's shape depends on values"):
        litejit.export(twice_filtered(), tmp_path / "model")


def filled():
    builder = Builder()
    y = builder.apply(ops.Fill(), builder.input((2,), np.int32), np.float32(2), dtype="float32", shape=(1, 1))
    return builder.graph(builder.apply(ops.Neg(), y))


@pytest.mark.parametrize(("shape", "cause"), [([2**20, 2**20], "the limit"), ([-1, 3], "negative size")])
def test_a_run_time_size_obeys_the_limits(shape, cause):
    model = litejit.load(filled())
    with pytest.raises(RuntimeError, match=rf"node 0 \(FILL\): .*{cause}"):
        model(np.int32(shape))
    assert_array_equal(model(np.int32([2, 3])), np.full((2, 3), -2))


def test_many_cuts_in_a_row_do_not_nest():
    builder = Builder()
    x, sizes = builder.input((4,)), builder.input((1,), np.int32)
    for _ in range(400):
        x = builder.apply(ops.Reshape(), x, sizes, shape=(4,))
    assert_array_equal(litejit.load(builder.graph(x), reference=True)(INPUTS[0, :4], [4]), INPUTS[0, :4])


def test_variables_keep_their_order_across_a_cut():
    """The total is read, updated from a part of the input, and read again."""
    builder = Builder()
    x = builder.input((6,))
    (handle,) = builder.node(ops.VarHandle(shared_name="total"), [], [Tensor("handle", RESOURCE, ())], infer=False)
    before = builder.apply(ops.ReadVariable(), handle, dtype="float32", shape=())
    total = builder.apply(ops.Add(), before, builder.apply(ops.Sum(), positives(builder, x), np.int32([0])))
    builder.node(ops.AssignVariable(), [handle, total], [], infer=False)
    model = litejit.load(builder.graph([before, builder.apply(ops.ReadVariable(), handle, dtype="float32", shape=())]))
    assert [model(x) for x in INPUTS[:2]] == [(0, 21), (21, 31.5)]


def test_the_branches_of_an_if_may_give_different_shapes():
    def branch(op, *constants):
        builder = Builder()
        return builder.graph(builder.apply(op, builder.input((6,)), *constants))

    main = Builder()
    y = main.apply(ops.If(1, 2), main.input((1,), bool), main.input((6,)), dtype="float32", shape=(1,))
    graph = main.graph(main.apply(ops.Neg(), y))
    model = litejit.load(Module((graph, branch(ops.Abs()), branch(ops.Tile(), np.int32([2])))))
    for flag in True, False, True:
        assert_array_equal(model(np.array([flag]), INPUTS[0]), -np.tile(INPUTS[0], 1 if flag else 2))


def one_row_detector(sizes):
    builder = Builder()
    flat = builder.apply(ops.Reshape(), builder.input((1, 6)), np.int32(sizes))
    return builder.graph(builder.apply(ops.Reshape(), positives(builder, flat), np.int32([1, -1])))


def test_rows_with_equal_shapes_stack_and_others_are_explained():
    model = litejit.load(one_row_detector([6]))
    assert_array_equal(model(np.float32([[1, 0, 2, 0, 0, 0], [0, 0, 0, 3, 4, 0]])), [[1, 2], [3, 4]])
    with pytest.raises(RuntimeError, match=r"shapes \[\[1, 3\], \[1, 6\]\], which do not stack"):
        model(INPUTS[:2])
    with pytest.raises(ValueError, match="a batch of 2 has no place in output 0"):
        litejit.load(one_row_detector([-1]))(INPUTS[:2])


def test_strings_go_in_as_text_or_bytes_and_come_out_as_bytes(allocated):
    builder = Builder()
    content = write(builder.graph(builder.apply(ops.Gather(), builder.input((3,), bytes), np.int32([2, 0]))))
    words = ["é", b"unused", b"zero\0"]
    interpreter = allocated(content)
    interpreter.set_tensor(0, words)
    interpreter.invoke()
    (entry,) = interpreter.get_output_details()
    assert entry["dtype"] is np.bytes_
    for found in interpreter.get_tensor(entry["index"]), litejit.load(content)(words):
        assert found.tolist() == [b"zero\0", "é".encode()]
    with pytest.raises(ValueError, match="takes bytes or str, not int"):
        litejit.load(content)(np.array([1, 2, 3], object))


def test_a_loop_whose_shapes_change_compiles_little(compiles):
    def graph_of(body):
        builder = Builder()
        return builder.graph(body(builder, builder.input((1,), np.int32), builder.input((1,))))

    def grow(builder, n, x):
        return [builder.apply(ops.Sub(), n, np.int32([1])), builder.apply(ops.Concatenation(), x, graphs.weights(1))]

    main = graph_of(lambda builder, n, x: builder.node(ops.While(1, 2), [n, x], [n, x])[1])
    condition = graph_of(lambda builder, n, x: builder.apply(ops.Greater(), n, np.int32([0]), dtype=bool))
    assert litejit.load(Module((main, condition, graph_of(grow))))([300], [1.0]).shape == (301,)
    assert len(compiles) == 2
