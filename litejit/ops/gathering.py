"""Operators that read or write at indices known only at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from litejit.graph import STRING, Node, Shape
from litejit.graph.limits import MAX_RANK
from litejit.ops import checks
from litejit.ops.base import Arrays, AxisMap, OnePass, Prepared, Runner, evaluate, operator, same_axes
from litejit.ops.checks import check_indices, check_type, positive_axis, require
from litejit.ops.dtypes import BOOL, FIXED_SIZE, FLOATS, INDICES, INT8, INT16, QUANTIZED, VALUES
from litejit.ops.fitting import Fit
from litejit.ops.hybrid import as_read
from litejit.ops.quantization import dequantize
from litejit.ops.reshaping import Movement, picking


@operator("GATHER")
class Gather(Movement):
    """Takes a tensor and indices into one of its axes. Their first `batch_dims` axes go together."""

    types = VALUES
    arity = (2, 2)
    versions = {INT8: 2, BOOL: 3, INT16: 4, "batch_dims": 5}
    quantizes_to = QUANTIZED
    shares_scale = True
    axis: int = 0
    batch_dims: int = 0

    def axes(self, node: Node) -> tuple[int, int]:
        """The number of batch axes, and the axis that is indexed."""
        batch = self.batch_dims + (len(node.input(1).shape) if self.batch_dims < 0 else 0)
        return batch, positive_axis(self.axis, len(node.input().shape))

    def layout(self, node: Node) -> tuple[int, int, int, int]:
        """The input's shape as [batch, outer, indexed axis, inner]; the indices are then [batch, any]."""
        shape, (batch, axis) = node.input().shape, self.axes(node)
        return math.prod(shape[:batch]), math.prod(shape[batch:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def output_shape(self, node: Node) -> Shape:
        x, indices, (batch, axis) = node.input(), node.input(1), self.axes(node)
        check_type(indices, (INT16, *INDICES))
        fits = 0 <= batch <= axis and x.shape[:batch] == indices.shape[:batch]
        require(fits, f"{x!r} and indices {indices!r} do not share {self.batch_dims} batch axes before axis {axis}")
        return x.shape[:axis] + indices.shape[batch:] + x.shape[axis + 1 :]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0].reshape(self.layout(node))
        check_indices(arrays[1], x.shape[2])
        indices = arrays[1].reshape(len(x), arrays[1].size // max(len(x), 1))
        return x[np.arange(len(x))[:, None], :, indices].swapaxes(1, 2).reshape(node.output.shape)

    def prepare(self, node: Node) -> Prepared | None:
        return picking(node) or _taking(node, *self.axes(node))

    def axis_map(self, node: Node) -> AxisMap:
        (batch, axis), rank, index_rank = self.axes(node), len(node.input().shape), len(node.input(1).shape)
        indexed = {(1, at): axis + at - batch for at in range(batch, index_rank)}
        inner = {(0, at): at + index_rank - batch - 1 for at in range(axis + 1, rank)}
        return same_axes(range(axis)) | same_axes(range(batch), 1) | indexed | inner

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        """Only a constant can be checked against the true size of an open axis."""
        x, indices, (_, axis) = node.input(), node.input(1), self.axes(node)
        if not indices.constant:
            return None
        check_indices(indices.value, x.shape[axis])
        return Fit(self.output_shape(node))


def _taking(node: Node, batch: int, axis: int) -> Prepared | None:
    if node.output.dtype != STRING or batch or not (node.output.shape and node.output.size):
        return None
    sizes = node.input().shape[axis : axis + 1]

    def run(arrays: Arrays) -> Sequence[np.ndarray]:
        try:
            return [arrays[0].take(np.ravel_multi_index([arrays[1]], sizes), axis)]  # which refuses negative indices
        except ValueError:
            return evaluate(node, arrays)  # for its message

    return run


@operator("GATHER_ND")
class GatherNd(Movement):
    """The last axis of the indices runs over the first axes of the tensor."""

    types = VALUES
    arity = (2, 2)
    versions = {STRING: 2, INT16: 3}

    def output_shape(self, node: Node) -> Shape:
        x, indices = node.input(), node.input(1)
        check_type(indices, (INT16, *INDICES))
        require(indices.shape and indices.shape[-1] <= len(x.shape), f"indices {indices!r} do not fit {x!r}")
        return indices.shape[:-1] + x.shape[indices.shape[-1] :]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, coordinates = arrays[0], tuple(np.moveaxis(arrays[1], -1, 0))
        for indices, size in zip(coordinates, x.shape, strict=False):
            check_indices(np.asarray(indices), size)
        return np.broadcast_to(x[(*coordinates, ...)], node.output.shape)  # with no coordinates, all of x each time

    def prepare(self, node: Node) -> Prepared | None:
        x, indices = node.input(), node.input(1)
        if x.dtype != STRING or indices.constant or not (indices.size and node.output.size) or len(indices.shape) != 2:
            return picking(node)
        sizes, inner = x.shape[: indices.shape[1]], x.shape[indices.shape[1] :]

        def run(arrays: Arrays) -> Sequence[np.ndarray]:
            try:
                return [arrays[0].reshape(-1, *inner).take(np.ravel_multi_index(arrays[1].T, sizes), 0)]
            except ValueError:
                return evaluate(node, arrays)  # for its message

        return run

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.input(1).shape) - 1), 1)


@operator("EMBEDDING_LOOKUP")
class EmbeddingLookup(OnePass):
    """Takes indices and a table. A quantized table may give float rows."""

    types = FIXED_SIZE
    arity = (2, 2)
    data_input = 1
    packs = True

    def shapes(self, node: Node) -> list[Shape]:
        indices, table = node.input(0), node.input(1)
        check_type(indices, INDICES)
        checks.check_rank(indices, 1)
        checks.check_rank(table, 2, MAX_RANK)
        if node.output.dtype not in FLOATS:
            checks.check_same_type(table, node.output)
        elif table.dtype not in FLOATS:
            checks.check_dequantizable(table)
        return [indices.shape + table.shape[1:]]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        return [self.compute(node, arrays)]  # without widening the whole of a float16 table first

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        indices, table = arrays
        check_indices(indices, len(table))
        if table.dtype in FLOATS or node.output.dtype not in FLOATS:
            return table[indices]
        tensor = as_read(node.input(1))
        return dequantize(table[indices].view(tensor.dtype), tensor, indices)

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0])


@operator("DYNAMIC_UPDATE_SLICE")
class DynamicUpdateSlice(Movement):
    """Takes a tensor, a block to write over it, and the block's first indices, which are clamped so that it fits."""

    types = FIXED_SIZE
    arity = (3, 3)

    def output_shape(self, node: Node) -> Shape:
        x, block, starts = map(node.input, range(3))
        checks.check_same_type(x, block)
        check_type(starts, INDICES)
        checks.check_shape(starts, (len(x.shape),))
        checks.check_rank(block, len(x.shape))
        require(np.less_equal(block.shape, x.shape).all(), f"{block!r} does not fit in {x!r}")
        return x.shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        y, block = arrays[0].copy(), arrays[1]
        starts = np.clip(arrays[2], 0, np.subtract(y.shape, block.shape))
        y[tuple(map(slice, starts, starts + block.shape))] = block
        return y
