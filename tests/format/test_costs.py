"""A small file cannot make loading take much memory or repeat much work."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

import litejit
from litejit import ops
from litejit.format import Builder
from litejit.graph import STRING, Quantization, Tensor
from tests.delegate import harness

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


def test_the_phrases_of_a_constant_text_are_not_formed_while_loading():
    b = Builder()
    graph = b.graph(b.apply(ops.SkipGram(30, 60), np.array([b"word " * 60], STRING)))
    assert harness.specialize(graph).cut
