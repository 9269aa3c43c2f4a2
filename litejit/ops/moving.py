"""Slices whose place is known only at run time, but whose shape is not. Passes make them; no file names them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.sizes import with_size
from litejit.ops.base import Arrays
from litejit.ops.checks import check_same_type, check_shape, check_type, require
from litejit.ops.dtypes import INDICES, INT64, VALUES
from litejit.ops.reshaping import Movement
from litejit.ops.slicing import Slice, Slicing, StridedSlice


@frozen
class Moving(Movement):
    """One of the file's slices, with the same inputs. Only the last of them is still a parameter."""

    types = VALUES
    plain: Slicing  # the file's operator

    def at_zero(self, node: Node) -> Sequence[ArrayLike]:
        """The inputs from the starts up to the last parameter, as they are when the slice has not moved."""
        raise NotImplementedError

    def moving_axes(self, node: Node) -> dict[int, int]:
        """The axis that each entry of the starts, which are input 1, moves the slice along."""
        raise NotImplementedError

    def ranges(self, node: Node) -> list[range]:
        """The indices taken when it has not moved."""
        return self.plain.ranges(_with_indices(node, self.at_zero(node)))

    def output_shape(self, node: Node) -> Shape:
        return self.plain.output_shape(_with_indices(node, self.at_zero(node)))

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return self.plain.compute(_with_indices(node, arrays[1:-1]), arrays)


def _with_indices(node: Node, values: Sequence[ArrayLike]) -> Node:
    indices = (replace(node.input(at), data=np.asarray(x, INT64), variable=False) for at, x in enumerate(values, 1))
    return replace(node, inputs=(node.input(), *indices, node.inputs[-1]))


class MovingSlice(Moving):
    """A SLICE with constant sizes, none of which is -1."""

    name, arity, parameters = Slice.name, Slice.arity, (2,)

    def at_zero(self, node: Node) -> Sequence[ArrayLike]:
        return [[0] * len(node.input().shape)]

    def moving_axes(self, node: Node) -> dict[int, int]:
        return {axis: axis for axis in range(len(node.input().shape))}


@frozen
class MovingStridedSlice(Moving):
    """A STRIDED_SLICE whose entries are each a constant, one index, or a window of a fixed length."""

    name, arity, parameters = StridedSlice.name, StridedSlice.arity, (3,)
    entries: tuple[tuple[int, int], ...]  # the begin and the end of each, when it has not moved
    moves: tuple[tuple[int, int], ...]  # the entries that move, each with its axis

    def at_zero(self, node: Node) -> Sequence[ArrayLike]:
        return [[entry[side] for entry in self.entries] for side in range(2)]

    def moving_axes(self, node: Node) -> dict[int, int]:
        return dict(self.moves)


@frozen
class Splice(Movement):
    """concatenate(x[:i], item, x[i + removed:]) along an axis. Takes x, the item, and a vector with i at `axis`."""

    name: ClassVar[str] = "SPLICE"
    types = VALUES
    arity = (3, 3)
    axis: int = 0
    removed: int = 1

    def output_shape(self, node: Node) -> Shape:
        x, item, starts = map(node.input, range(3))
        check_same_type(x, item)
        check_type(starts, INDICES)
        check_shape(starts, (len(x.shape),))
        require(self.axis < len(x.shape) == len(item.shape), f"inputs {x!r} and {item!r} differ in rank")
        check_shape(item, with_size(x.shape, self.axis, item.shape[self.axis]))
        return with_size(x.shape, self.axis, max(x.shape[self.axis] - self.removed, 0) + item.shape[self.axis])

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, item, starts = arrays
        start, size = int(starts[self.axis]), x.shape[self.axis]
        require(0 <= start <= size - self.removed, f"index {start} is out of range for an axis of size {size}")
        before, _, after = np.split(x, [start, start + self.removed], self.axis)
        return np.concatenate([before, item, after], self.axis)
