"""Small files that ask for much: none may make loading fail, take much memory or repeat much work."""

import cProfile
import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import litejit
from litejit import ops
from litejit.delegate.cpu import compiler
from litejit.format import Builder
from litejit.graph import STRING, Quantization, Tensor
from litejit.graph.limits import MAX_RANK
from litejit.ops import dtypes
from litejit.ops.stablehlo.windows import ReduceWindow
from tests.delegate import harness
from tests.delegate.targets import BEST

LONG = 2**24
SCALE = Quantization.of(0.1)

# An operator, the shapes of its int8 inputs, and its constants.
WIDE = {
    "bilinear": (ops.ResizeBilinear(), [(1, 2, 2, 1)], [np.int32([1, LONG])]),
    "nearest": (ops.ResizeNearestNeighbor(), [(1, 2, 2, 1)], [np.int32([LONG, 1])]),
    "pool": (ops.AveragePool2D(filter_width=3), [(1, 1, LONG, 1)], []),
    "product": (ops.BatchMatmul(), [(1, 2), (2, LONG)], []),
}


@pytest.mark.parametrize(("op", "shapes", "constants"), WIDE.values(), ids=WIDE)
def test_no_table_is_made_for_a_very_long_axis(op, shapes, constants):
    b = Builder()
    graph = b.graph(b.apply(op, *(b.input(shape, np.int8, SCALE) for shape in shapes), *constants))
    assert harness.refusals(graph)
    tracemalloc.start()
    try:
        litejit.load(graph, cache=False)
        assert tracemalloc.get_traced_memory()[1] < 4 * LONG  # its input and its output
    finally:
        tracemalloc.stop()


ONES, ALTERNATE = np.ones(MAX_RANK, np.int32), np.arange(0, MAX_RANK, 2, dtype=np.int32)
# An operator and its inputs after the first, which has the highest rank. A tuple is the shape of one of int32.
DEEP = {
    "window": (ReduceWindow(), np.int32(0), 2 * ONES, ONES, ONES),
    "transpose": (ops.Transpose(), np.arange(MAX_RANK, dtype=np.int32)[::-1]),
    "sum": (ops.Sum(), ALTERNATE),
    "broadcast": (ops.Add(), (3, 1) * (MAX_RANK // 2)),
    "gather": (ops.GatherNd(), (2, MAX_RANK)),
    "update": (ops.DynamicUpdateSlice(), (2,) * MAX_RANK, (MAX_RANK,)),
}


@pytest.mark.parametrize("case", DEEP.values(), ids=DEEP)
def test_the_highest_rank_is_planned_and_right(case):
    b, (op, *others) = Builder(), case
    inputs = [b.input(x, np.int32) if isinstance(x, tuple) else x for x in ((3,) * MAX_RANK, *others)]
    graph = b.graph(b.apply(op, *inputs))
    arrays = [x % 3 for x in harness.random_inputs(graph)]
    assert_array_equal(litejit.load(graph, cache=False)(*arrays), litejit.load(graph, reference=True)(*arrays))


@pytest.mark.parametrize("op", [ops.Sum(), ops.ReverseV2(), ops.Reshape()], ids=lambda op: op.name)
def test_a_long_list_of_axes_is_refused(op):
    b = Builder()
    with pytest.raises(ValueError, match="too long for a shape or a list of axes"):
        b.apply(op, b.input((2, 3)), np.zeros(1000, np.int32))


def test_nodes_that_read_one_constant_find_its_distinct_values_once():
    b = Builder()
    values, like = b.constant(np.arange(9) % 4), Tensor("", np.dtype(np.int32), ())
    with mock.patch.object(np, "unique", wraps=np.unique) as unique:
        shapes = {b.node(ops.Unique(), [values], [values, like])[0].shape for _ in range(5)}
    assert (shapes, unique.call_count) == ({(4,)}, 1)


def test_the_work_on_a_split_and_a_join_grows_in_step_with_their_parts():
    def python_calls(parts):
        b = Builder()
        x = b.input((4, parts, 16))
        items = b.node(ops.Unpack(num=parts, axis=1), [x], [x] * parts)
        results = (b.apply(ops.Softmax(beta=1), b.apply(ops.Tanh(), item)) for item in items)
        graph = b.graph(b.apply(ops.Pack(values_count=parts, axis=1), *(b.apply(ops.Neg(), y) for y in results)))
        (partition,) = compiler.split(harness.specialize(graph))
        with cProfile.Profile() as profile:
            compiler.plan(partition, BEST, 1, "float32")
        return sum(entry.callcount for entry in profile.getstats())

    _, first, second, third = map(python_calls, (20, 20, 40, 60))  # the first imports the kernels
    assert (third - second) - (second - first) < 20**2


def test_the_runs_of_a_window_are_found_from_its_taps_alone():
    assert ops.Window(2**40, 3, 1, 4, 4, 2**40).runs(range(2**40))[1] == (range(4, 2**40 - 4), range(3))
    for size, kernel, stride, dilation, before in itertools.product((1, 7), (1, 2, 3), (1, 3), (1, 2, 9), (0, 1, 10)):
        runs = ops.Window(size, kernel, stride, dilation, before, 20).runs(range(1, 20))
        places = ([at * stride + tap * dilation - before for tap in range(kernel)] for at in range(1, 20))
        inside = ([tap for tap, place in enumerate(own) if 0 <= place < size] for own in places)
        expected = [(len(list(run)), taps) for taps, run in itertools.groupby(inside)]
        assert [(len(outputs), list(taps)) for outputs, taps in runs] == expected


def test_the_phrases_of_a_constant_text_are_not_formed_while_loading():
    b = Builder()
    graph = b.graph(b.apply(ops.SkipGram(30, 60), np.array([b"word " * 60], STRING)))
    assert harness.specialize(graph).cut


@pytest.mark.parametrize("stride", [1, 2**62])
def test_a_slice_may_end_past_int64(stride):
    b, x = Builder(), np.arange(5, dtype=np.float32)
    graph = b.graph(b.apply(ops.StridedSlice(), b.input(x.shape), *np.uint64([[1], [2**64 - 1], [stride]])))
    assert_array_equal(litejit.load(graph, cache=False)(x), x[1::stride])


@pytest.mark.parametrize("dtype", sorted(set(dtypes.FIXED_SIZE) - set(dtypes.ANY), key=str), ids=str)
def test_a_type_that_kernels_only_move_may_lie_inside_another_tensor(dtype):
    b, x = Builder(), np.arange(8.0).astype(dtype)
    tail = b.apply(ops.Slice(), b.input(x.shape, dtype), np.int32([2]), np.int32([-1]))
    graph = b.graph(b.apply(ops.ReverseV2(), tail, np.int32([0])))
    assert litejit.load(graph, cache=False)(x).tobytes() == x[:1:-1].tobytes()


def test_sums_wrap_before_a_multiplier_that_saturates():
    b = Builder()
    x, weights = b.input((1, 1), np.int8, Quantization.of(1e30)), b.constant(np.int8([[1], [1]]), SCALE)
    graph = b.graph(b.apply(ops.FullyConnected(), x, weights, np.int32([2**31 - 1, 0]), quantization=SCALE))
    for reference in False, True:
        assert_array_equal(litejit.load(graph, reference=reference, cache=False)(np.int8([[5]])), [[-128, 127]])
