"""Slices whose place is known only at run time, but whose shape is not. Passes make them; no file names them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.sizes import with_size
from litejit.ops.base import Arrays
from litejit.ops.checks import check_same_type, check_shape, check_type, require
from litejit.ops.dtypes import INDICES, VALUES
from litejit.ops.reshaping import Movement
from litejit.ops.slicing import Slice, Slicing, StridedSlice


@dataclass(frozen=True)
class Moving(Movement):
    """One of the file's slices, with the same inputs. Only the last of them is still a parameter."""

    types = VALUES
    plain: Slicing  # the file's operator

    def ranges(self, node: Node) -> list[range]:
        """The indices taken for starts of 0."""
        return self.plain.ranges(self._at(node))

    def moving_axes(self, node: Node) -> dict[int, int]:
        """The axis that each entry of the starts, which are input 1, moves the slice along."""
        raise NotImplementedError

    def output_shape(self, node: Node) -> Shape:
        return self.plain.output_shape(self._at(node))

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return self.plain.compute(self._at(node, arrays), arrays)

    def _at(self, node: Node, arrays: Arrays = ()) -> Node:
        """The node with its run-time indices as constants: those among the arrays, or else zeros."""
        inputs = list(node.inputs)
        for at in range(1, len(inputs) - 1):
            index = node.input(at)
            data = arrays[at] if arrays else np.broadcast_to(np.zeros((), index.dtype), index.shape)
            inputs[at] = replace(index, data=data, variable=False)
        return replace(node, inputs=tuple(inputs))


class MovingSlice(Moving):
    """A SLICE with constant sizes, none of which is -1."""

    name, arity, parameters = Slice.name, Slice.arity, (2,)

    def moving_axes(self, node: Node) -> dict[int, int]:
        return {axis: axis for axis in range(len(node.input().shape))}


@dataclass(frozen=True)
class MovingIndex(Moving):
    """A STRIDED_SLICE that takes one index or all of them from each axis, as x[:, i] does."""

    name, arity, parameters = StridedSlice.name, StridedSlice.arity, (3,)
    plain: StridedSlice

    def moving_axes(self, node: Node) -> dict[int, int]:
        op, bits = self.plain, [1 << entry for entry in range(node.input(1).size)]
        indexing = [bit for bit in bits if not bit & (op.ellipsis_mask | op.new_axis_mask)]
        ellipsis, spare = op.ellipsis_mask & sum(bits), len(node.input().shape) - len(indexing)
        return {
            bits.index(bit): axis + spare * (0 < ellipsis < bit)
            for axis, bit in enumerate(indexing)
            if bit & op.shrink_axis_mask & ~op.begin_mask
        }


@dataclass(frozen=True)
class Splice(Movement):
    """concatenate(x[:i], block, x[i + removed:]) along an axis. Takes x, the block, and a vector with i at `axis`."""

    name: ClassVar[str] = "SPLICE"
    types = VALUES
    arity = (3, 3)
    axis: int = 0
    removed: int = 1

    def output_shape(self, node: Node) -> Shape:
        x, block, starts = map(node.input, range(3))
        check_same_type(x, block)
        check_type(starts, INDICES)
        check_shape(starts, (len(x.shape),))
        require(self.axis < len(x.shape) == len(block.shape), f"inputs {x!r} and {block!r} differ in rank")
        check_shape(block, with_size(x.shape, self.axis, block.shape[self.axis]))
        return with_size(x.shape, self.axis, max(x.shape[self.axis] - self.removed, 0) + block.shape[self.axis])

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, block, starts = arrays
        start, size = int(starts[self.axis]), x.shape[self.axis]
        require(0 <= start <= size - self.removed, f"index {start} is out of range for an axis of size {size}")
        before, _, after = np.split(x, [start, start + self.removed], self.axis)
        return np.concatenate([before, block, after], self.axis)
