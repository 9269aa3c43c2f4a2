"""Operators that write or accumulate values in a new tensor, at places known only at run time."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_RANK
from litejit.ops.base import Arrays, AxisMap, OnePass, operator
from litejit.ops.checks import (
    check_indices,
    check_outputs,
    check_rank,
    check_same_type,
    check_scalar,
    check_shape,
    check_type,
    integers,
    require,
)
from litejit.ops.dtypes import BOOL, FLOAT32, FLOATS, INDICES, INT8, INT32, INT64, NUMBERS, UINT8
from litejit.ops.reshaping import Movement


def _limits(dtype: np.dtype) -> np.finfo | np.iinfo:
    return np.finfo(dtype) if dtype in FLOATS else np.iinfo(dtype)


def _flat_places(coordinates: np.ndarray, shape: Shape) -> np.ndarray:
    """For each row of coordinates, its place among the elements of `shape`."""
    places = np.zeros(len(coordinates), INT64)
    for indices, size in zip(coordinates.T, shape, strict=True):
        check_indices(indices, size)
        places = places * size + indices
    return places


@operator("SCATTER_ND")
class ScatterNd(Movement):
    """Takes indices as GATHER_ND's, values and the output's shape. Values that meet are added; the rest is zeros."""

    types = (*NUMBERS, BOOL)
    arity = (3, 3)
    data_input = 1
    packs = False  # a sum can leave the range of four bits
    parameters = shape_inputs = (2,)

    def output_shape(self, node: Node) -> Shape:
        indices, shape = node.input(0), tuple(integers(node.input(2)))
        check_type(indices, INDICES)
        require(indices.shape and indices.shape[-1] <= len(shape), f"indices {indices!r} do not fit {list(shape)}")
        check_shape(node.input(1), indices.shape[:-1] + shape[indices.shape[-1] :])
        return shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        (indices, values, _), shape = arrays, node.output.shape
        count, depth = math.prod(indices.shape[:-1]), indices.shape[-1]
        y = np.zeros((math.prod(shape[:depth]), *shape[depth:]), values.dtype)
        np.add.at(y, _flat_places(indices.reshape(count, depth), shape[:depth]), values.reshape(count, *shape[depth:]))
        return y.reshape(shape)


@operator("SPARSE_TO_DENSE")
class SparseToDense(Movement):
    """Takes rows of coordinates, the output's shape, a value for each row or for all, and a value for the rest."""

    types = (*NUMBERS, BOOL)
    arity = (4, 4)
    data_input = 2
    parameters = shape_inputs = (1,)
    versions = {INT64: 2, INT8: 3, UINT8: 3}
    validate_indices: bool = False  # TFLite ignores this option

    def output_shape(self, node: Node) -> Shape:
        indices, values, shape = node.input(0), node.input(2), tuple(integers(node.input(1)))
        check_type(indices, INDICES)
        check_rank(indices, 0, 2)
        count, depth = (*indices.shape, 1, 1)[:2]
        require(depth == len(shape), f"indices {indices!r} do not fit {list(shape)}")
        require(values.shape in ((), (count,)), f"{values!r} must hold one value, or {count}")
        check_same_type(values, node.input(3))
        check_scalar(node.input(3))
        return shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        indices, _, values, rest = arrays
        y = np.full(node.output.shape, rest.item(), values.dtype)
        np.put(y, _flat_places(indices if indices.ndim == 2 else indices.reshape(-1, 1), y.shape), values)
        return y


@frozen
class Segmented(Movement):
    """Takes values, and for each index of their first axes the row of the output that it joins, or -1 for none."""

    types = (*FLOATS, *INDICES)
    packs = False
    function: ClassVar[np.ufunc] = np.add

    def segments(self, node: Node) -> int:
        raise NotImplementedError

    def start(self, dtype: np.dtype) -> float | np.number:
        """What a segment without values gives."""
        return self.function.identity

    def output_shape(self, node: Node) -> Shape:
        x, ids = node.input(0), node.input(1)
        check_type(ids, INDICES)
        require(x.shape[: len(ids.shape)] == ids.shape, f"segments {ids!r} do not fit {x!r}")
        return self.segments(node), *x.shape[len(ids.shape) :]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, ids, dtype = arrays[0], arrays[1], node.output.dtype
        y = np.full(node.output.shape, self.start(dtype), x.dtype)
        used = ids >= 0
        check_indices(ids[used], len(y))
        self.function.at(y, ids[used], x[used])
        return y

    def axis_map(self, node: Node) -> AxisMap:
        first, rank = len(node.input(1).shape), len(node.input().shape)
        return {(0, axis): axis - first + 1 for axis in range(first, rank)}


@operator("SEGMENT_SUM")
class SegmentSum(Segmented):
    """The largest segment decides the output's size."""

    arity = (2, 2)
    parameters = (1,)

    def segments(self, node: Node) -> int:
        check_rank(node.input(1), 1)
        return int(node.input(1).value.max(initial=-1)) + 1


@operator("UNSORTED_SEGMENT_SUM")
class UnsortedSegmentSum(Segmented):
    """Input 2 is the number of segments."""

    arity = (3, 3)
    parameters = (2,)

    def segments(self, node: Node) -> int:
        return integers(node.input(2), 1)[0]


@operator("UNSORTED_SEGMENT_PROD")
class UnsortedSegmentProd(UnsortedSegmentSum):
    function = np.multiply


@operator("UNSORTED_SEGMENT_MAX")
class UnsortedSegmentMax(UnsortedSegmentSum):
    function = np.fmax

    def start(self, dtype: np.dtype) -> float | np.number:
        return _limits(dtype).min


@operator("UNSORTED_SEGMENT_MIN")
class UnsortedSegmentMin(UnsortedSegmentSum):
    function = np.fmin

    def start(self, dtype: np.dtype) -> float | np.number:
        return _limits(dtype).max


class Combiner(IntEnum):
    SUM = 0
    MEAN = 1  # divides by the sum of the weights
    SQRTN = 2  # divides by the root of the sum of their squares


@operator("EMBEDDING_LOOKUP_SPARSE")
class EmbeddingLookupSparse(OnePass):
    """Takes a sparse tensor of row numbers (its values, coordinates and shape), a weight for each, and a table.

    The weighted rows are combined along the sparse tensor's last axis.
    """

    types = (FLOAT32,)
    arity = (5, 5)
    data_input = 4
    parameters = (2,)
    combiner: Combiner = Combiner.SUM

    def shapes(self, node: Node) -> list[Shape]:
        ids, coordinates, shape, weights, table = map(node.input, range(5))
        for tensor, dtype in (ids, INT32), (coordinates, INT32), (weights, FLOAT32):
            check_type(tensor, [dtype])
        check_rank(ids, 1)
        check_rank(table, 2, MAX_RANK)
        check_shape(weights, ids.shape)
        check_shape(coordinates, (ids.size, max(shape.size, 1)))
        check_outputs(node, FLOAT32)
        return [(*integers(shape, coordinates.shape[1])[:-1], *table.shape[1:])]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        ids, coordinates, _, weights, table = arrays
        check_indices(ids, len(table))
        groups = node.output.shape[: coordinates.shape[1] - 1]
        places = _flat_places(coordinates[:, :-1], groups)
        y = np.zeros((math.prod(groups), *table.shape[1:]), FLOAT32)
        # In parts, as the rows that are looked up can be far larger than any tensor of the node.
        step = max(1, 2**20 // max(math.prod(table.shape[1:]), 1))
        for part in (slice(start, start + step) for start in range(0, len(ids), step)):
            np.add.at(y, places[part], (table[ids[part]].T * weights[part]).T)
        if self.combiner != Combiner.SUM:
            used, power = np.unique(places), 1 if self.combiner == Combiner.MEAN else 2
            y[used] = (y[used].T / np.bincount(places, weights**power)[used] ** (1 / power)).T
        return y.reshape(node.output.shape)

    def work(self, node: Node) -> int:
        return super().work(node) + node.input().size * math.prod(node.input(4).shape[1:])
