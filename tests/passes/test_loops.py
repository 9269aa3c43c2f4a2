"""Slices and updates at run-time indices, against NumPy, at every index that fits and at some that do not."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.format import write
from litejit.graph import Quantization
from tests.cases.loops import windows
from tests.delegate import harness
from tests.delegate.targets import BEST, TESTABLE
from tests.reference import Reference
from tools.harness.flows import Flow

X = np.arange(4 * 5 * 7, dtype=np.int32).reshape(4, 5, 7)
ONES, FAR = np.int32([1, 1, 1]), (-(2**31), 2**31 - 1)


def indexed(op, *starts):
    return lambda f, x, i: f.apply(
        op, x, *[f.indices(*(i if at else 0 for at in starts))] * 2, ONES[: len(starts)], shape=()
    )


def update(f, x, i):
    return f.apply(ops.DynamicUpdateSlice(), x, -X[:2, :2, :3], f.indices(1, i, i))


def updated(i):
    y, (a, b) = X.copy(), np.clip(i, 0, [3, 4])
    y[1:3, a : a + 2, b : b + 3] = -X[:2, :2, :3]
    return y


# How to build it, its result at an index, and the indices that fit.
CASES = {
    "slice": (
        lambda f, x, i: f.apply(ops.Slice(), x, f.indices(1, i, 2), np.int32([-1, 2, 3]), shape=()),
        lambda i: X[1:, i : i + 2, 2:5],
        range(4),
    ),
    "index": (indexed(ops.StridedSlice(1, 1, shrink_axis_mask=2), 0, 1), lambda i: X[:, i], range(-5, 5)),
    "two indices": (indexed(ops.StridedSlice(2, 2, shrink_axis_mask=5), 1, 0, 1), lambda i: X[i, :, i], range(-4, 4)),
    "index after a new axis and an ellipsis": (
        indexed(ops.StridedSlice(new_axis_mask=1, ellipsis_mask=2, shrink_axis_mask=4), 0, 0, 1),
        lambda i: X[None, ..., i],
        range(-7, 7),
    ),
    "an index beside a constant range": (
        lambda f, x, i: f.apply(
            ops.StridedSlice(shrink_axis_mask=1),
            x,
            f.indices(i, 4),
            f.indices(f.add(i, 1), -5),
            np.int32([1, -2]),
            shape=(),
        ),
        lambda i: X[i, 4:-5:-2],
        range(-4, 4),
    ),
    "item": (
        lambda f, x, i: f.set_item(x, i, -X[:1]),
        lambda i: np.concatenate([X[:i], -X[:1], X[i + 1 :]]),
        range(4),
    ),
    "two columns": (
        lambda f, x, i: f.set_item(x, i, -X[:, :2], axis=1, removed=2),
        lambda i: np.concatenate([X[:, :i], -X[:, :2], X[:, i + 2 :]], 1),
        range(4),
    ),
    "update, which clamps": (update, updated, [*FAR, *range(-2, 7)]),
}


def module_of(build, **quantization):
    f = Flow()
    return f.module(build(f, f.input(X.shape, X.dtype, **quantization), f.input((), np.int32)))


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(("build", "result", "fitting"), CASES.values(), ids=CASES)
def test_each_index_gives_the_result_or_an_error(build, result, fitting, reference):
    model = litejit.load(module_of(build), strict=not reference, reference=reference)
    for i in (*FAR, *range(-9, 9)):
        if i in fitting:
            assert_array_equal(model(X, np.array(i, np.int32)), result(i), strict=True)
        elif fitting[0] != FAR[0]:
            with pytest.raises(RuntimeError, match="out of range"):
                model(X, np.array(i, np.int32))


@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES.values())), ids=CASES)
def test_kernels_stay_inside_their_buffers(number, case):
    (build, result, fitting), other = case, list(TESTABLE.values())[number % len(TESTABLE)]
    module = module_of(build)
    for isa, i in product({BEST, other}, (min(fitting), max(fitting))):
        harness.check(module, isa, [X, np.array(i, np.int32)], [result(i)])
        if i not in FAR:
            with pytest.raises(IndexError):
                harness.run(module, isa, [X, np.array(i + (1 if i > 0 else -1), np.int32)])


def test_the_slices_of_a_splice_can_still_be_asked_for():
    module = module_of(CASES["item"][0])
    interpreter = litejit.Interpreter(model_content=write(module), experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    for tensor, array in zip(module.main.inputs, (X, np.array(1, np.int32)), strict=True):
        interpreter.set_tensor(tensor.index, array)
    interpreter.invoke()
    assert_array_equal(interpreter.get_tensor(module.main.nodes[-1].input(2).index), X[2:])


def test_a_splice_may_change_the_length():
    module = module_of(lambda f, x, i: f.set_item(x, i, -X[:3], removed=1))
    assert harness.refusals(module) == ["it changes the length"]
    assert_array_equal(litejit.load(module)(X, np.array(2, np.int32)), np.concatenate([X[:2], -X[:3], X[3:]]))


def joined(first, second):
    """concatenate(x[:i], x[:1], x[i + 1:]), with other indices for either slice."""

    def build(f, x, i):
        parts = [f.apply(ops.Slice(), x, *(f.indices(*at) for at in side(f, i)), shape=()) for side in (first, second)]
        return f.apply(ops.Concatenation(), parts[0], X[:1], parts[1], shape=())

    return build


BEFORE, AFTER = lambda f, i: ((0, 0, 0), (i, -1, -1)), lambda f, i: ((f.add(i, 1), 0, 0), (-1, -1, -1))
UNSTEADY = {
    "the first part starts later": (joined(lambda f, i: ((1, 0, 0), (i, -1, -1)), AFTER), [X[1:3], X[:1], X[3:]]),
    "the parts overlap": (joined(BEFORE, lambda f, i: ((f.add(i, -1), 0, 0), (-1, -1, -1))), [X[:2], X[:1], X[1:]]),
    "another index": (joined(BEFORE, lambda f, i: ((f.add(i, i), 0, 0), (-1, -1, -1))), [X[:2], X[:1]]),
    "the rest from an index": (lambda f, x, i: f.apply(ops.Slice(), x, f.indices(i, 0, 0), -ONES, shape=()), [X[2:]]),
    "a range, which the end cuts short": (
        lambda f, x, i: f.apply(ops.StridedSlice(), x, f.indices(i), f.indices(f.add(i, 3)), ONES[:1], shape=()),
        [X[2:]],
    ),
}


@pytest.mark.parametrize(("build", "parts"), UNSTEADY.values(), ids=UNSTEADY)
def test_lookalikes_keep_their_own_meaning(build, parts):
    module = module_of(build)
    assert harness.specialize(module).cut
    assert_array_equal(Reference(module)(X, np.array(2, np.int32))[0], np.concatenate(parts))


WINDOWS = {
    "up to the end": ((3, 2, 3, 0), True),
    "backwards to the start": ((3, -2, 2, 4), True),
    "past the end": ((3, 2, 4, 0), False),
    "past the start": ((3, -2, 2, 3), False),
}


@pytest.mark.parametrize(("loop", "steady"), WINDOWS.values(), ids=WINDOWS)
def test_a_window_is_steady_if_the_counter_keeps_it_inside(loop, steady):
    (turns, step, length, first), module = loop, windows(*loop)
    assert (harness.specialize(module).cut is None) == steady
    begins = range(first, first + turns * step, step)
    assert litejit.load(module, strict=steady)(X) == sum(X[:, :, at : at + length].sum() for at in begins)


def test_a_join_that_rescales_is_no_splice():
    f = Flow()
    x, item = (f.input((rows, 2), np.uint8, Quantization.of(scale)) for rows, scale in ((3, 1), (1, 2)))
    model = litejit.load(f.module(f.set_item(x, f.input((), np.int32), item)))
    y = model(np.zeros((3, 2), np.uint8), np.uint8([[1, 2]]), np.array(1, np.int32))
    assert_array_equal(y, [[0, 0], [2, 4], [0, 0]])
