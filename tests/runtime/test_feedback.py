"""Caches that go from a call's outputs to the next call's inputs, through each interface."""

import copy
import pickle
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import litejit
from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Module, Quantization, Signature
from tests.runtime.graphs import weights

LARGE, SMALL = 1024, 8  # rows of a cache that is bound, and of one that is copied
WIDTH = 64
TABLE = weights(10, WIDTH)


def _writer(rows, tokens, reads_old):
    """Writes rows of a table into the cache, and sums the new cache, or its difference from the old one."""
    b = Builder()
    ids, at, old = b.input((tokens,), np.int32), b.input((2,), np.int32), b.input((rows, WIDTH))
    new = b.apply(ops.DynamicUpdateSlice(), old, b.apply(ops.Gather(), TABLE, ids), at)
    total = b.apply(ops.Sum(), b.apply(ops.Sub(), new, old) if reads_old else new, np.int32([0]))
    names = {"ids": ids.index, "at": at.index, "cache": old.index}, {"cache": new.index, "total": total.index}
    return b.graph([new, total]), names


@cache
def writer(rows=LARGE, reads_old=False):
    (one, names), (three, _) = (_writer(rows, tokens, reads_old) for tokens in (1, 3))
    return write(Module((one, three), {"one": Signature(0, *names), "three": Signature(1, *names)}))


def token(number, row):
    return {"ids": np.int32([number]), "at": np.int32([row, 0])}


def written(rows, *numbers):
    """The cache with these rows of the table at its start."""
    return np.concatenate([TABLE[list(numbers)], np.zeros((rows - len(numbers), WIDTH), np.float32)])


@pytest.mark.parametrize("rows, reads_old", [(LARGE, False), (LARGE, True), (SMALL, False)])
def test_two_signatures_continue_one_cache_as_if_it_were_passed(rows, reads_old):
    feedback, passed = litejit.Feedback(), written(rows)
    calls = [("three", {"ids": [4, 5, 6], "at": [0, 0]}), ("one", token(7, 3)), ("one", token(8, 4))]
    fed, plain = (
        {name: litejit.load(writer(rows, reads_old), signature=name, feedback=choice) for name in ("one", "three")}
        for choice in (feedback, None)
    )
    for name, inputs in calls:
        passed, total = plain[name](**inputs, cache=passed)
        assert_array_equal(fed[name](**inputs), total)
    assert_array_equal(feedback["cache"], passed)
    assert_array_equal(passed, written(rows, 4, 5, 6, 7, 8))
    assert (fed["one"].input_names, fed["one"].output_names) == (("ids", "at"), ("total",))


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_cache_stays_where_it_is_unless_its_old_value_is_read_later(reads_old):
    model = litejit.load(writer(LARGE, reads_old), feedback=(feedback := litejit.Feedback()))
    model(**token(1, 0))
    before = feedback.arrays["cache"]
    model(**token(2, 1))
    assert (feedback.arrays["cache"] is before) != reads_old


def test_arrays_that_are_read_from_or_put_into_a_feedback_never_change():
    model = litejit.load(writer(), feedback=(feedback := litejit.Feedback()))
    feedback["cache"] = given = written(LARGE, 3)
    model(**token(1, 1))
    saved = dict(feedback)
    model(**token(2, 2))
    assert_array_equal(given, written(LARGE, 3))
    assert_array_equal(saved["cache"], written(LARGE, 3, 1))
    feedback.update(saved)
    assert_allclose(model(**token(5, 2)), TABLE[[3, 1, 5]].sum(0), atol=1e-6)
    model.reset()
    assert_array_equal(model(**token(5, 2)), TABLE[5])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_and_a_profile_leave_its_feedback_alone(duplicate):
    model = litejit.load(writer(), feedback=litejit.Feedback())
    model(**token(1, 0))
    other = duplicate(model)
    other(**token(2, 1))
    model.profile(**token(3, 1), runs=1)
    assert_array_equal(model.feedback["cache"], written(LARGE, 1))
    assert_array_equal(other.feedback["cache"], written(LARGE, 1, 2))


def test_a_call_that_fails_before_its_update_leaves_the_cache_as_it_was():
    model = litejit.load(writer(), feedback=litejit.Feedback())
    model(**token(1, 0))
    with pytest.raises(RuntimeError, match="GATHER"):
        model(**token(10, 1))
    assert_array_equal(model.feedback["cache"], written(LARGE, 1))


def counter(scale=0.5):
    b = Builder()
    x, state = (b.input((1, 4), np.int8, Quantization.of(0.5, -9), name) for name in ("x", "state"))
    after = b.apply(ops.Add(), x, state, quantization=Quantization.of(scale, -9), name="after")
    return write(b.graph([after, b.apply(ops.Relu(), after, quantization=after.quantization, name="y")]))


def test_a_named_pair_starts_at_a_real_zero_with_a_row_for_each_of_a_batch():
    model, x = litejit.load(counter(), feedback=litejit.Feedback({"after": "state"})), np.int8([[-8] * 4, [-6] * 4])
    assert [model(x)[:, 0].tolist() for _ in range(2)] == [[-8, -6], [-7, -3]]


@pytest.mark.parametrize(
    "scale, pairs, message",
    [
        (0.5, None, "nothing is fed back"),
        (0.5, {"later": "state"}, "names 'later' among the outputs"),
        (0.5, {"after": "memory"}, "names 'memory' among the inputs"),
        (0.5, {"after": "state", "y": "state"}, "more than once"),
        (0.25, {"after": "state"}, "cannot be fed to input"),
    ],
)
def test_pairs_that_do_not_fit_are_refused(scale, pairs, message):
    with pytest.raises(ValueError, match=message):
        litejit.load(counter(scale), feedback=litejit.Feedback(pairs))


def test_a_runner_never_changes_an_array_that_its_caller_holds():
    runner = litejit.Interpreter(model_content=writer()).get_signature_runner("one")
    last, views = written(LARGE), []
    for row in range(8):
        last = runner(**token(row, row), cache=last)["cache"]
        views += [(row, last[:8])] * (row % 3 == 0)  # the others are dropped
    for row, view in views:
        assert_array_equal(view, written(8, *range(row + 1)))
    assert_array_equal(last, written(LARGE, *range(8)))


def test_a_runner_takes_turns_with_the_memory_of_two_caches_that_are_dropped():
    runner = litejit.Interpreter(model_content=writer()).get_signature_runner("one")
    last, places, ballast = written(LARGE), set(), []
    for row in range(8):
        last = runner(**token(row, row), cache=last)["cache"]
        places.add(last.ctypes.data)
        ballast.append(last.copy())  # which would take memory that was freed
    assert len(places) == 2


AFTER_A_CALL = {
    "set": lambda interpreter, index: interpreter.set_tensor(index, np.ones((LARGE, WIDTH), np.float32)),
    "view": lambda interpreter, index: interpreter.tensor(index)().fill(1),
    "resize": lambda interpreter, index: (
        interpreter.resize_tensor_input(0, [3]),
        interpreter.resize_tensor_input(0, [1]),
        interpreter.allocate_tensors(),
        interpreter.set_tensor(index, np.ones((LARGE, WIDTH), np.float32)),
    ),
    "invoke": lambda interpreter, index: interpreter.set_tensor(0, np.int32([9])),
}


@pytest.mark.parametrize("action", AFTER_A_CALL.values(), ids=AFTER_A_CALL)
def test_the_interpreter_writes_to_no_array_that_a_runner_took_or_gave(action):
    interpreter, given = litejit.Interpreter(model_content=writer()), written(LARGE, 3)
    result = interpreter.get_signature_runner("one")(**token(1, 1), cache=given)["cache"]
    source, target = interpreter.get_input_details()[2]["index"], interpreter.get_output_details()[0]["index"]
    assert_array_equal(interpreter.get_tensor(target), result)
    for _ in range(3):
        action(interpreter, source)
        interpreter.invoke()
    expected = interpreter.get_tensor(source)
    expected[interpreter.get_tensor(1)[0]] = TABLE[interpreter.get_tensor(0)[0]]
    assert_array_equal(interpreter.get_tensor(target), expected)
    assert_array_equal(given, written(LARGE, 3))
    assert_array_equal(result, written(LARGE, 3, 1))


@pytest.mark.parametrize("reads_old", [False, True])
def test_a_compiled_model_updates_a_buffer_that_is_both_input_and_output(reads_old):
    model = litejit.CompiledModel.from_buffer(writer(LARGE, reads_old))
    (ids, at, both), (_, total) = model.create_input_buffers(0), model.create_output_buffers(0)
    for row in range(3):
        ids.write(np.int32([row]))
        at.write(np.int32([row, 0]))
        model.run_by_index(0, [ids, at, both], [both, total])
    assert_array_equal(both.read(LARGE * WIDTH, np.float32), written(LARGE, 0, 1, 2).ravel())
    assert_allclose(total.read(WIDTH, np.float32), TABLE[2] if reads_old else TABLE[:3].sum(0), atol=1e-6)
    assert model._entries["one"]._direct != reads_old
