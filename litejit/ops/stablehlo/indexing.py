"""STABLEHLO_GATHER and STABLEHLO_SCATTER, which read and update windows that start at given indices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from litejit.graph import Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.base import Arrays, AxisMap, OnePass, operator
from litejit.ops.checks import check_same_type, check_shape, check_type, require
from litejit.ops.dtypes import FIXED_SIZE, INDICES
from litejit.ops.stablehlo.combining import Combiner
from litejit.ops.stablehlo.elementwise import ORDERED
from litejit.ops.stablehlo.padding import per_axis


def _others(axes: Sequence[int], rank: int, option: str) -> list[int]:
    """The axes that an option does not name."""
    others = [axis for axis in range(rank) if axis not in axes]
    require(len(others) + len(axes) == rank, f"its {option} must be distinct axes of a tensor of rank {rank}")
    return others


@frozen
class _Windows:
    """A batch of windows into an operand, and the tensor that holds them: a gather's result or a scatter's updates."""

    operand: Tensor
    indices: Tensor
    vector_axis: int  # of the indices, along which lie the coordinates of one start; their other axes are the batch
    indexed_axes: Sequence[int]  # of the operand, which those coordinates are for; along the rest a window starts at 0
    dropped_axes: Sequence[int]  # of the operand, along which a window has size 1 and the holder has no axis
    window_axes: Sequence[int]  # of the holder, one for each kept axis of the operand; its other axes are the batch

    def __post_init__(self) -> None:
        check_type(self.indices, INDICES)
        shape = self.indices.shape
        require(0 <= self.vector_axis <= len(shape), f"its index_vector_dim is no axis of {self.indices!r}")
        per_axis(self.indexed_axes, (*shape, 1)[self.vector_axis], "map from indices to axes")
        _others(self.indexed_axes, len(self.operand.shape), "indexed axes")
        per_axis(self.window_axes, len(self.kept_axes), "list of window axes")
        require(sorted(self.window_axes) == list(self.window_axes), "its window axes must be in order")

    @property
    def kept_axes(self) -> list[int]:
        return _others(self.dropped_axes, len(self.operand.shape), "collapsed or inserted axes")

    @property
    def batch(self) -> Shape:
        return self.indices.shape[: self.vector_axis] + self.indices.shape[self.vector_axis + 1 :]

    @property
    def batch_axes(self) -> list[int]:
        return _others(self.window_axes, len(self.batch) + len(self.window_axes), "window axes")

    def holder_shape(self, sizes: Sequence[int]) -> Shape:
        """`sizes` are a window's along the kept axes."""
        by_axis = zip((*self.batch_axes, *self.window_axes), (*self.batch, *sizes), strict=True)
        return tuple(size for _, size in sorted(by_axis))

    def starts(self, indices: np.ndarray) -> np.ndarray:
        """As [axis of the operand, *batch]."""
        if self.vector_axis == indices.ndim:
            indices = indices[..., None]
        starts = np.zeros((len(self.operand.shape), *self.batch), np.int64)
        starts[list(self.indexed_axes)] = np.moveaxis(indices, self.vector_axis, 0)
        return starts


@operator("STABLEHLO_GATHER")
class Gather(OnePass):
    """A window that would pass an end of the operand is moved back inside."""

    types = FIXED_SIZE
    arity = (2, 2)
    only_copies = True
    offset_dims: tuple[int, ...] = ()
    collapsed_slice_dims: tuple[int, ...] = ()
    start_index_map: tuple[int, ...] = ()
    index_vector_dim: int = 0
    slice_sizes: tuple[int, ...] = ()
    indices_are_sorted: bool = False

    def windows(self, node: Node) -> _Windows:
        options = self.index_vector_dim, self.start_index_map, self.collapsed_slice_dims, self.offset_dims
        return _Windows(node.input(0), node.input(1), *options)

    def shapes(self, node: Node) -> list[Shape]:
        x, windows = node.input(), self.windows(node)
        check_same_type(x, node.output)
        sizes = per_axis(self.slice_sizes, len(x.shape), "slice_sizes")
        fits = all(0 <= size <= most for size, most in zip(sizes, x.shape, strict=True))
        require(fits, f"slices of {list(sizes)} do not fit in {x!r}")
        require(all(sizes[axis] == 1 for axis in self.collapsed_slice_dims), "a collapsed axis must have size 1")
        return [windows.holder_shape([sizes[axis] for axis in windows.kept_axes])]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, windows, shape = arrays[0], self.windows(node), node.output.shape
        if not x.ndim:
            return np.resize(x, shape)
        choices = sliding_window_view(x, self.slice_sizes)
        starts = zip(windows.starts(arrays[1]), choices.shape, strict=False)
        picked = choices[tuple(np.clip(start, 0, count - 1) for start, count in starts)]
        places = [*windows.batch_axes, *self.offset_dims]
        return np.moveaxis(picked.reshape([shape[axis] for axis in places]), range(len(places)), places)

    def axis_map(self, node: Node) -> AxisMap:
        windows = self.windows(node)
        return {(1, at + (at >= self.index_vector_dim)): axis for at, axis in enumerate(windows.batch_axes)}

    def work(self, node: Node) -> int:
        return super().work(node) * (1 + len(node.input().shape))


@operator("STABLEHLO_SCATTER")
class Scatter(OnePass):
    """Takes the operand, indices and updates. A pass reads the computation's graph, and makes this a `BoundScatter`."""

    types = ORDERED
    arity = (3, 3)
    indices_are_sorted: bool = False
    update_window_dims: tuple[int, ...] = ()
    inserted_window_dims: tuple[int, ...] = ()
    scatter_dims_to_operand_dims: tuple[int, ...] = ()
    index_vector_dim: int = 0
    unique_indices: bool = False
    update_computation_subgraph_index: int = 0

    def windows(self, node: Node) -> _Windows:
        axes = self.scatter_dims_to_operand_dims, self.inserted_window_dims, self.update_window_dims
        return _Windows(node.input(0), node.input(1), self.index_vector_dim, *axes)

    def shapes(self, node: Node) -> list[Shape]:
        x, updates = node.input(0), node.input(2)
        check_same_type(x, updates, node.output)
        _others(self.update_window_dims, len(updates.shape), "update_window_dims")
        check_shape(updates, self.windows(node).holder_shape([updates.shape[at] for at in self.update_window_dims]))
        return [x.shape]

    def work(self, node: Node) -> int:
        return 16 * super().work(node) * (1 + len(node.input().shape))  # `ufunc.at` is slow


@frozen
class BoundScatter(Scatter):
    """The updates apply in their order. One that falls outside the operand is dropped."""

    computation: Combiner | None = field(kw_only=True)  # None replaces the old value

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        windows, updates, y = self.windows(node), arrays[2], arrays[0].astype(node.output.dtype, order="C")
        grid = np.indices(updates.shape, sparse=True)
        offsets = {axis: grid[at] for axis, at in zip(windows.kept_axes, self.update_window_dims, strict=True)}
        flat, inside = np.zeros(updates.shape, np.int64), np.ones(updates.shape, bool)
        for axis, (start, size) in enumerate(zip(windows.starts(arrays[1]), y.shape, strict=True)):
            position = np.expand_dims(start, self.update_window_dims) + offsets.get(axis, 0)
            inside &= (position >= 0) & (position < size)
            flat = flat * size + position
        places, values = np.asarray(flat)[inside], updates[inside].astype(y.dtype)
        if self.computation is None:
            y.put(places, values)
        else:
            self.computation.function.at(y.reshape(-1), places, values)
        return y
