"""What the cases of the searching, scattering and text operators leave out: changing shapes, bad values and limits."""

import numpy as np
import pytest

import litejit
from litejit import format, ops
from litejit.graph import STRING, Tensor
from tests import oracle
from tests.cases import CASES
from tests.cases.case import assert_matches
from tests.reference import Reference

# A case, the position of one of its model's inputs, a value to fill that with, and the cause of the refusal.
BAD_VALUES = [
    ("scatter_nd/float32/elements", 0, 3, "index 3 is out of range for an axis of size 3"),
    ("scatter_nd/float32/elements", 0, -1, "index -1 is out of range"),
    ("sparse_to_dense/float32/one value", 0, 2**40, "is out of range for an axis of size 9"),
    ("unsorted_segment_sum/int32/rows", 1, 5, "index 5 is out of range"),
    ("segment_sum/float32/rows", 1, 2**31 - 1, "the limit for a tensor"),
    ("embedding_lookup_sparse/float32/MEAN", 0, 8, "index 8 is out of range"),
    ("reverse_sequence/float32/batch first", 1, 5, "a length is out of range for 4 steps"),
]


@pytest.mark.parametrize(("name", "position", "value", "cause"), BAD_VALUES)
def test_bad_values_are_refused(name, position, value, cause):
    inputs = list(CASES[name].inputs)
    inputs[position] = np.full_like(inputs[position], value)
    with pytest.raises(ValueError, match=f"node 0 .*{cause}"):
        Reference(CASES[name].module)(*inputs)


# A case, and the last input of each of several calls.
CHANGING = {
    "where/bool/vector": [np.arange(19) < count for count in (3, 0, 19, 3)],
    "unique/int32/int32 places": [np.arange(40, dtype="int32") % count for count in (7, 1, 40)],
    "segment_sum/float32/rows": [np.arange(7, dtype="int32") // count for count in (2, 7, 1)],
    "skip_gram/string/skips": [np.array([text], STRING) for text in (b"a b c d e", b"a b c", b"a b c d")],
}


@pytest.mark.parametrize(("name", "lasts"), CHANGING.items(), ids=CHANGING)
def test_the_shapes_follow_the_values_from_call_to_call(name, lasts):
    case = CASES[name]
    calls, model = [[*case.inputs[:-1], last] for last in lasts], litejit.load(case.model, cache=False)
    for inputs, expected in zip(calls, oracle.run_calls(case.model, calls), strict=True):
        assert_matches(model.run(inputs), expected)


def evaluate(op, inputs, *dtypes):
    builder = format.Builder()
    outputs = builder.node(op, inputs, [Tensor("", np.dtype(dtype), ()) for dtype in dtypes])
    return [y.tolist() for y in Reference(format.read(format.write(builder.graph(outputs))))()]


def test_one_index_may_be_a_scalar():
    inputs = [np.int32(2), np.int32([4]), np.float32(7), np.float32(-1)]
    assert evaluate(ops.SparseToDense(), inputs, "float32") == [[-1, -1, 7, -1]]


def test_no_nan_equals_another_but_the_zeros_do():
    values, places = evaluate(ops.Unique(), [np.float32([np.nan, 0.0, np.nan, -0.0, 1])], "float32", "int32")
    np.testing.assert_array_equal(values, [np.nan, 0, np.nan, 1])
    assert places == [0, 1, 2, 1, 3]


def test_a_leading_space_costs_no_word():
    assert evaluate(ops.SkipGram(2), [np.array([b" a b c"], STRING)], STRING) == [[b"a b", b"b c"]]


@pytest.mark.parametrize("op", [ops.SkipGram(30, 60), ops.SkipGram(60, 60, True)])
def test_an_exponential_number_of_phrases_is_refused(op):
    with pytest.raises(ValueError, match="phrases pass the limit"):
        evaluate(op, [np.array([b"word " * 60], STRING)], STRING)


def test_a_narrow_range_has_one_value_fewer():
    (y,) = evaluate(ops.FakeQuant(-1, 1, 2, narrow_range=True), [np.float32([-3, -0.6, 0.4, 0.6, 3])], "float32")
    assert y == [-1, -1, 0, 1, 1]
