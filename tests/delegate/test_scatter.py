import numpy as np
import pytest

from litejit import ops
from litejit.format import Builder
from tests.delegate import harness

pytestmark = pytest.mark.two_isas


def between_copies(make, dtype):
    """The node's 8-bit tensors lie in the arena, in the signedness that the ISA prefers."""
    b = Builder()
    x, indices = b.apply(ops.ReverseV2(), b.input((4, 4), dtype), np.int32([0])), b.input((4,), "int32")
    return b.graph(b.apply(ops.ReverseV2(), make(b, x, indices), np.int32([0])))


def row(b, x, *shape):
    return b.apply(
        ops.Reshape(), b.apply(ops.Slice(), x, np.int32([0, 0]), np.int32([1, np.prod(shape)])), np.int32(shape)
    )


def scatter(b, x, indices):
    return b.apply(
        ops.ScatterNd(), b.apply(ops.Reshape(), indices, np.int32([4, 1])), x, np.int32([4, 4]), dtype=x.dtype
    )


def densify(b, x, indices):
    return b.apply(ops.SparseToDense(), indices, np.int32([4]), row(b, x, 4), x.dtype.type(-3), dtype=x.dtype)


def one_hot(b, x, indices):
    return b.apply(ops.OneHot(0), indices, np.int32(4), row(b, x, 1), x.dtype.type(-3), dtype=x.dtype)


def reverse(b, x, lengths):
    return b.apply(ops.ReverseSequence(), x, lengths)


def segments(b, x, ids):
    return b.apply(ops.UnsortedSegmentMax(), x, ids, np.int32(4))


def widen(b, x, _):
    return b.apply(ops.Bitcast(), x, dtype="int32")


def narrow(b, _, words):
    return b.apply(ops.Bitcast(), words, dtype="int8")


def shift(b, x, _):
    return b.apply(ops.RightShift(), x, np.int8([0, 1, 7, 9]))


@pytest.mark.parametrize("make", [scatter, densify, one_hot, reverse, widen, narrow, shift])
def test_bytes_in_the_arena_keep_their_values(make, isa):
    graph = between_copies(make, "int8")
    harness.check(graph, isa, [harness.random_inputs(graph)[0], np.int32([3, 0, 3, 1])], threads=1)


@pytest.mark.parametrize(
    ("make", "index"), [(scatter, -1), (scatter, 4), (densify, 2**31 - 1), (segments, 4), (reverse, 5)]
)
def test_a_bad_index_is_reported(make, index, isa):
    with pytest.raises(IndexError):
        harness.run(between_copies(make, "int32"), isa, [np.ones((4, 4), "int32"), np.int32([0, 1, index, 2])])


@pytest.mark.parametrize(("make", "index"), [(one_hot, 4), (one_hot, -1), (segments, -(2**31)), (reverse, -(2**31))])
def test_an_index_that_means_none_is_passed_over(make, index, isa):
    graph = between_copies(make, "int32")
    harness.check(graph, isa, [harness.random_inputs(graph)[0], np.int32([0, 1, index, 2])], threads=1)
