import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import executable
from litejit.format import Builder, read, write
from litejit.graph import RESOURCE, Module, Signature, Tensor
from litejit.passes.batching import Batching, choose_batching
from tests.reference import Reference
from tests.runtime import graphs
from tests.runtime.graphs import chain, inputs_for


def reshape(*sizes):
    return ops.Reshape(), np.int32(sizes)


def centred(*last_steps):
    """x less its mean over the rows."""
    builder = Builder()
    x = builder.input((1, 4))
    y = builder.apply(ops.Sub(), x, builder.apply(ops.Mean(keep_dims=True), x, np.int32([0])))
    for op, constant in last_steps:
        y = builder.apply(op, y, constant)
    return write(builder.graph(y))


def first_row_only():
    begin, end, strides = np.int32([[0, 1], [1, 3], [1, 1]])
    return chain((1, 4), (ops.StridedSlice(), begin, end, strides))


def halves_of_a_row():
    builder = Builder()
    x = builder.apply(ops.Reshape(), builder.input((1, 64)), np.int32([2, 32]))
    halves = builder.node(ops.Split(num_splits=2), [np.int32(0), x], [x, x])
    difference = builder.apply(ops.Sub(), *halves)
    return write(builder.graph(builder.apply(ops.FullyConnected(), difference, np.eye(500, 32, dtype=np.float32))))


ROWS = {
    "a row split along the first axis": (halves_of_a_row, Batching.REPEAT),
    "activations dominate": (graphs.classifier, Batching.REPEAT),
    "weights dominate": (graphs.dense, Batching.WIDEN),
    "weights dominate, and the batch is open": (
        lambda: chain((1, 32), (ops.FullyConnected(), np.eye(500, 32, dtype=np.float32)), signature=(-1, 32)),
        Batching.AS_WRITTEN,
    ),
    "a RESHAPE that would swallow the batch": (lambda: chain((1, 4, 6), reshape(1, -1, 2)), Batching.REPEAT),
    "the batch folded away and back": (
        lambda: chain((1, 4, 6), reshape(24), (ops.Softmax(beta=1.0),), reshape(1, 24)),
        Batching.REPEAT,
    ),
    "a mean over the one row, which TFLite cannot batch": (lambda: centred(reshape(1, 4)), Batching.REPEAT),
    "a slice exported for one row": (first_row_only, Batching.REPEAT),
    "two inputs with an open batch": (graphs.calculator, Batching.REPEAT),
}


@pytest.mark.parametrize("slow", [False, True], ids=["delegate", "reference"])
@pytest.mark.parametrize(("make", "batching"), ROWS.values(), ids=ROWS)
def test_each_row_equals_its_single_run(make, batching, slow):
    model = litejit.load(make(), reference=slow)
    shapes = [x.shape for x in inputs_for(model, 3)]
    assert choose_batching(read(make()), 0, shapes, None, keep_rows=True) is batching
    for rows in 3, 0, 8:
        batch = inputs_for(model, rows)
        results = model.run(batch)
        assert [result.shape for result in results] == [(rows, *y.shape[1:]) for y in model.outputs]
        for row in range(rows):
            for result, single in zip(results, model.run([x[row : row + 1] for x in batch]), strict=True):
                assert_array_equal(result[row : row + 1], single)


AS_WRITTEN = {
    "a mean over the rows": centred,
    "the rows reversed": lambda: chain((1, 4), (ops.ReverseV2(), np.int32([0]))),
    "an open dimension that is time": lambda: chain(
        (1, 4), reshape(1, -1), (ops.Softmax(beta=1.0),), reshape(-1, 4), signature=(-1, 4)
    ),
}


@pytest.mark.parametrize("make", AS_WRITTEN.values(), ids=AS_WRITTEN)
def test_rows_that_meet_run_as_the_file_says(make):
    model = litejit.load(make())
    (x,) = inputs_for(model, 3)
    assert_allclose(model(x), Reference(read(make()))(x)[0], atol=1e-6)
    assert not np.allclose(model(x)[:1], model(x[:1]))


def test_a_batch_with_no_meaning_names_the_operator_and_shapes():
    with pytest.raises(ValueError, match=r"\(RESHAPE\).*\[3, 4\].*cannot be reshaped to \[\d, \d\]"):
        litejit.load(chain((1, 4), reshape(2, 2)))(np.zeros((3, 4)))


@pytest.mark.parametrize("slow", [False, True], ids=["delegate", "reference"])
def test_each_row_has_its_own_state(slow):
    model = litejit.load(graphs.accumulator(), reference=slow)
    streams = [litejit.load(graphs.accumulator()) for _ in range(3)]
    for seed, rows in enumerate([3, 1, 2, 3]):
        (x,) = inputs_for(model, rows, seed)
        assert_array_equal(model(x), [stream(row[None])[0] for stream, row in zip(streams, x, strict=False)])
        model = copy.deepcopy(model)
    model.reset()
    assert_array_equal(model(np.zeros((3, 4))), np.full((3, 4), 20))


def test_rows_with_state_cannot_be_exported(tmp_path):
    with pytest.raises(ValueError, match="state for one row, not 3"):
        litejit.export(graphs.accumulator(), tmp_path / "model", shapes=[(3, 4)])


def test_an_empty_batch_cannot_be_profiled():
    with pytest.raises(ValueError, match="empty batch"):
        litejit.load(graphs.classifier()).profile(np.zeros((0, 8, 8, 3), np.int8))


def test_a_branch_runs_as_the_file_says():
    main, branch = Builder(), read(first_row_only()).main
    flag, x = main.input((1,), bool), main.input((1, 4))
    y = main.apply(ops.If(then_subgraph_index=1, else_subgraph_index=1), flag, x, dtype=np.float32, shape=(1, 2))
    rows = graphs.weights(3, 4)
    assert_array_equal(litejit.load(Module((main.graph(y), branch)))(np.array([True]), rows), rows[:1, 1:3])


def test_repeating_compiles_nothing(compiles):
    model = litejit.load(graphs.classifier())
    for rows in range(1, 40, 3):
        model(*inputs_for(model, rows))
    assert len(compiles) == 1


def test_a_long_batch_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(executable, "_WORK_PER_CALL", 300_000)
    model = litejit.load(graphs.classifier_module())
    (x,) = inputs_for(model, 50)
    assert 1 < model.plan_for([x.shape])[0].partitions[0].executable.max_rows < 50
    assert_array_equal(model(x), np.concatenate([model(row[None]) for row in x]))


def test_a_batch_past_the_memory_limit_is_refused():
    x = np.broadcast_to(np.int8(0), (2**25, 8, 8, 3))
    with pytest.raises(ValueError, match="the limit is 4,294,967,296"):
        litejit.load(graphs.classifier())(x)


def with_restore(updates):
    """`infer` adds a variable to its input, and with `updates` stores the sum. `restore` sets the variable."""

    def handle(builder):
        return builder.node(ops.VarHandle(shared_name="w"), [], [Tensor("handle", RESOURCE, ())], infer=False)[0]

    infer, restore = Builder(), Builder()
    x, variable = infer.apply(ops.Reshape(), infer.input((1, 2, 2)), np.int32([1, 4])), handle(infer)
    y = infer.apply(ops.Add(), x, infer.apply(ops.ReadVariable(), variable, dtype="float32", shape=(1, 4)))
    if updates:
        infer.node(ops.AssignVariable(), [variable, y], [], infer=False)
    value = restore.input((1, 4))
    restore.node(ops.AssignVariable(), [handle(restore), value], [], infer=False)
    signatures = {"infer": Signature(0, {"x": 0}, {"y": y.index}), "restore": Signature(1, {"x": 0}, {"y": 0})}
    interpreter = litejit.Interpreter(model_content=write(Module((infer.graph(y), restore.graph(value)), signatures)))
    return map(interpreter.get_signature_runner, signatures)


def test_every_row_sees_a_variable_that_another_signature_set():
    infer, restore = with_restore(updates=False)
    for value in 5, 7:
        restore(x=np.full((1, 4), value, np.float32))
        assert_array_equal(infer(x=np.ones((3, 2, 2), np.float32))["y"], np.full((3, 4), value + 1))


def test_rows_cannot_have_their_own_copies_of_what_another_signature_sets():
    infer, restore = with_restore(updates=True)
    x = np.ones((3, 2, 2), np.float32)
    assert_array_equal(infer(x=x)["y"], np.ones((3, 4)))
    restore(x=np.full((1, 4), 5, np.float32))
    with pytest.raises(RuntimeError, match="their own variable 'w', which another signature writes to"):
        infer(x=x)
    assert_array_equal(infer(x=x[:1])["y"], np.full((1, 4), 6))


@pytest.mark.parametrize("slow", [False, True], ids=["delegate", "reference"])
def test_each_row_has_its_own_state_inside_a_branch(slow):
    inner, start = read(graphs.accumulator()).graphs
    main = Builder()
    flag = main.apply(ops.Reshape(), main.input((1, 1), bool), np.int32([1]))
    y = main.apply(ops.If(2, 2), flag, main.input((1, 4)), dtype="float32", shape=(1, 4))
    model = litejit.load(Module((main.graph(y), start, inner)), reference=slow)
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for turn in 1, 2:
        assert_array_equal(model(np.ones((3, 1), bool), x), 2 * (10 + turn * x))


def test_a_first_dimension_that_is_time_is_not_cut_into_rows_for_being_too_long():
    content = chain(
        (1, 4), reshape(1, -1), (ops.Softmax(beta=1.0),), (ops.Tile(), np.int32([1, 2**16])), reshape(1, -1)
    )
    with pytest.raises(ValueError, match="the limit for a tensor"):
        litejit.load(content, reference=True)(np.zeros((4000, 4), np.float32))
