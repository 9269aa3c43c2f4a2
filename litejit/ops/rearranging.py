"""Operators that move values to or along diagonals, or back to front."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.limits import MAX_RANK
from litejit.ops.base import Arrays, AxisMap, axes_besides, operator, same_axes
from litejit.ops.checks import check_rank, check_same_type, check_shape, check_type, positive_axis, require
from litejit.ops.dtypes import FIXED_SIZE, INDICES
from litejit.ops.reshaping import Movement


def _with_diagonals(matrices: np.ndarray, diagonals: np.ndarray) -> np.ndarray:
    places = np.arange(diagonals.shape[-1])
    matrices[..., places, places] = diagonals
    return matrices


@operator("MATRIX_DIAG")
class MatrixDiag(Movement):
    """Makes each vector the diagonal of a matrix. As in TFLite, the rest is stored zeros, whatever the zero point."""

    types = FIXED_SIZE

    def output_shape(self, node: Node) -> Shape:
        check_rank(node.input(), 1, MAX_RANK)
        return node.input().shape + node.input().shape[-1:]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return _with_diagonals(np.zeros(node.output.shape, arrays[0].dtype), arrays[0])

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.input().shape) - 1))


@operator("MATRIX_SET_DIAG")
class MatrixSetDiag(Movement):
    """Takes matrices and new diagonals for them."""

    types = FIXED_SIZE
    arity = (2, 2)

    def output_shape(self, node: Node) -> Shape:
        x, diagonals = node.input(0), node.input(1)
        check_rank(x, 2, MAX_RANK)
        check_same_type(x, diagonals)
        check_shape(diagonals, (*x.shape[:-2], min(x.shape[-2:])))
        return x.shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return _with_diagonals(arrays[0].copy(), arrays[1])

    def axis_map(self, node: Node) -> AxisMap:
        batch = range(len(node.input().shape) - 2)
        return same_axes(batch) | same_axes(batch, 1)


@operator("REVERSE_SEQUENCE")
class ReverseSequence(Movement):
    """Takes a batch of sequences and a length for each, and reverses that much of each one's start."""

    types = FIXED_SIZE
    arity = (2, 2)
    only_copies = True
    seq_dim: int = 1
    batch_dim: int = 0

    def axes(self, node: Node) -> tuple[int, int]:
        """Those of the batch and of time."""
        rank = len(node.input().shape)
        return positive_axis(self.batch_dim, rank), positive_axis(self.seq_dim, rank)

    def output_shape(self, node: Node) -> Shape:
        (batch, time), shape = self.axes(node), node.input().shape
        require(batch != time, f"axis {batch} cannot be both the batch and the sequence")
        check_type(node.input(1), INDICES)
        check_shape(node.input(1), (shape[batch],))
        return shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, lengths = np.moveaxis(arrays[0], self.axes(node), (0, 1)), arrays[1][:, None]
        steps = np.arange(x.shape[1])
        require((lengths <= len(steps)).all(), f"a length is out of range for {len(steps)} steps")
        y = x[np.arange(len(x))[:, None], np.where(steps < lengths, lengths - 1 - steps, steps)]
        return np.moveaxis(y, (0, 1), self.axes(node))

    def axis_map(self, node: Node) -> AxisMap:
        batch, time = self.axes(node)
        return axes_besides(node, [time]) | {(1, 0): batch}
