"""Operators that give the same values another shape or order."""

from __future__ import annotations

import math

import numpy as np

from litejit.graph import STRING, Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_RANK
from litejit.ops.base import (
    ABOVE_RANK_4,
    Arrays,
    AxisMap,
    OnePass,
    Prepared,
    axes_besides,
    broadcast_axes,
    operator,
    same_axes,
)
from litejit.ops.checks import axis_of, broadcast, check_rank, check_same_type, integers, positive_axis, require
from litejit.ops.dtypes import BOOL, BYTES, INT8, INT16, QUANTIZED, VALUES
from litejit.ops.fitting import Fit, Masking, open_axes

_MOST_PLACES = 2**22


@frozen
class Movement(OnePass):
    """Copies stored values from place to place, and never rescales."""

    packs = True

    def output_shape(self, node: Node) -> Shape:
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        check_same_type(node.input(self.data_input), node.output)
        return [self.output_shape(node)]

    def prepare(self, node: Node) -> Prepared | None:
        return picking(node) if self.only_copies else None


def picking(node: Node[Movement]) -> Prepared | None:
    """For a node that only picks among strings, by constants: one `take`, of the places that its reference picks."""
    x, y, position = node.input(node.op.data_input), node.output, node.op.data_input
    strings = [tensor for tensor in (*node.inputs, *node.outputs) if tensor and tensor.dtype == STRING]
    if strings != [x, y] or node.operands != [x] or not y.shape or not (0 < x.size + y.size <= _MOST_PLACES and y.size):
        return None
    if isinstance(node.op, Reshaping):
        return lambda arrays: [arrays[position].reshape(y.shape).copy()]
    numbers = np.arange(x.size).reshape(x.shape)
    try:
        places = np.array(node.op.run(node, [numbers if t is x else t and t.value for t in node.inputs], None)[0])
    except ValueError:  # which is for a call to report
        return None
    return lambda arrays: [arrays[position].take(places)]


@frozen
class Reshaping(Movement):
    """The output has the same bytes as input 0."""

    types = VALUES
    only_copies = True
    homogeneous = True

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return arrays[0].reshape(node.output.shape)

    def axis_map(self, node: Node) -> AxisMap:
        """Two axes are cut alike if the same number of elements spans the axes before each."""
        before, after = (
            {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size > 1}
            for shape in (node.input().shape, node.output.shape)
        )
        return {(0, axis): after[outer] for outer, axis in before.items() if outer in after}

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        shape = self.output_shape(node)
        alike = _runs(node.input().shape, bucket.input().shape) == _runs(shape, bucket.output.shape)
        return Fit(shape) if alike else None


def _runs(corner: Shape, whole: Shape) -> list[tuple[int, int]]:
    """Where the corner of a tensor lies: the counts and strides of the fewest loops over it, innermost first."""
    runs, stride = [(1, 1)], 1
    for count, size in zip(reversed(corner), reversed(whole), strict=True):
        if math.prod(runs[-1]) == stride:
            runs[-1] = runs[-1][0] * count, runs[-1][1]
        elif count > 1:
            runs.append((count, stride))
        stride *= size
    return runs


@operator("RESHAPE")
class Reshape(Reshaping):
    """The shape is input 1 if that is a vector, and otherwise the option. One size may be -1."""

    arity = (1, 2)
    parameters = (1,)
    quantizes_to = QUANTIZED
    shares_scale = True
    shape_inputs = (1,)
    new_shape: tuple[int, ...] = ()

    def output_shape(self, node: Node) -> Shape:
        x, given = node.input(), node.optional(1)
        if given is not None and len(given.shape) == 1:
            asked = integers(given)
        else:
            asked = [] if tuple(self.new_shape) == (0,) else list(self.new_shape)  # how old files spell a scalar
        require(len(asked) <= MAX_RANK, f"its new shape has rank {len(asked)}; the limit is {MAX_RANK}")
        # Where both shapes have a size of 0, the other sizes decide.
        total = math.prod(filter(None, x.shape)) if 0 in asked else x.size
        known = math.prod(size for size in asked if size not in (0, -1))
        shape = tuple(total // known if size == -1 else size for size in asked)
        require(asked.count(-1) <= 1 and math.prod(shape) == x.size, f"{x!r} cannot be reshaped to {asked}")
        return shape


@operator("SQUEEZE")
class Squeeze(Reshaping):
    quantizes_to = QUANTIZED
    shares_scale = True
    squeeze_dims: tuple[int, ...] = ()

    def output_shape(self, node: Node) -> Shape:
        shape = node.input().shape
        ones = {axis for axis, size in enumerate(shape) if size == 1}
        dropped = {positive_axis(axis, len(shape)) for axis in self.squeeze_dims} or ones
        require(dropped <= ones, f"axes {sorted(dropped - ones)} of {node.input()!r} do not have size 1")
        return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


@operator("EXPAND_DIMS")
class ExpandDims(Reshaping):
    arity = (2, 2)
    parameters = (1,)
    quantizes_to = QUANTIZED
    shares_scale = True

    def output_shape(self, node: Node) -> Shape:
        shape = node.input().shape
        axis = axis_of(node.input(1), len(shape) + 1)
        return (*shape[:axis], 1, *shape[axis:])


@operator("DENSIFY")
class Densify(Reshaping):
    """Sparse constants are made dense as they are read, which leaves nothing to do here."""

    def output_shape(self, node: Node) -> Shape:
        return node.input().shape


@frozen
class Permuting(Movement):
    """The output is the input viewed in some shape, with the axes of that view reordered."""

    types = VALUES
    only_copies = True

    def view(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        """The shape in which to view the input, and the order of those axes in the output."""
        raise NotImplementedError

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        shape, order = self.view(node)
        return arrays[0].reshape(shape).transpose(order).reshape(node.output.shape)


@operator("TRANSPOSE")
class Transpose(Permuting):
    arity = (2, 2)
    parameters = (1,)
    versions = {INT8: 2, BOOL: 3, INT16: 5, ABOVE_RANK_4: 4}
    quantizes_to = QUANTIZED
    shares_scale = True

    def permutation(self, node: Node) -> tuple[int, ...]:
        """Axis i of the output is axis permutation[i] of the input."""
        rank = len(node.input().shape)
        order = tuple(positive_axis(axis, rank) for axis in integers(node.input(1), rank))
        require(len(set(order)) == rank, f"{list(order)} is not a permutation")
        return order

    def view(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        return node.input().shape, self.permutation(node)

    def output_shape(self, node: Node) -> Shape:
        return tuple(node.input().shape[axis] for axis in self.permutation(node))

    def axis_map(self, node: Node) -> AxisMap:
        return {(0, source): axis for axis, source in enumerate(self.permutation(node))}


@frozen
class BlockPermuting(Permuting):
    """Moves each square block of an image's pixels into one pixel's channels, or back."""

    versions = {INT8: 2}
    quantizes_to = BYTES
    shares_scale = True
    block_size: int = 1

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0])


@operator("SPACE_TO_DEPTH")
class SpaceToDepth(BlockPermuting):
    def view(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        (batch, height, width, channels), block = node.input().shape, self.block_size
        return (batch, height // block, block, width // block, block, channels), (0, 1, 3, 2, 4, 5)

    def output_shape(self, node: Node) -> Shape:
        check_rank(node.input(), 4)
        (batch, height, width, channels), block = node.input().shape, self.block_size
        require(block > 0 and height % block == width % block == 0, f"blocks of {block} do not tile {node.input()!r}")
        return batch, height // block, width // block, channels * block**2


@operator("DEPTH_TO_SPACE")
class DepthToSpace(BlockPermuting):
    def view(self, node: Node) -> tuple[Shape, tuple[int, ...]]:
        (batch, height, width, channels), block = node.input().shape, self.block_size
        return (batch, height, width, block, block, channels // block**2), (0, 1, 3, 2, 4, 5)

    def output_shape(self, node: Node) -> Shape:
        check_rank(node.input(), 4)
        (batch, height, width, channels), block = node.input().shape, self.block_size
        require(block > 0 and channels % block**2 == 0, f"{channels} channels do not fill blocks of {block}")
        return batch, height * block, width * block, channels // block**2


@operator("REVERSE_V2")
class ReverseV2(Movement):
    types = VALUES
    arity = (2, 2)
    parameters = (1,)
    only_copies = True

    def axes(self, node: Node) -> tuple[int, ...]:
        return tuple({positive_axis(axis, len(node.input().shape)) for axis in integers(node.input(1))})

    def output_shape(self, node: Node) -> Shape:
        self.axes(node)
        return node.input().shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.flip(arrays[0], self.axes(node))

    def axis_map(self, node: Node) -> AxisMap:
        return axes_besides(node, self.axes(node))

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        x, sizes, axes = node.input(), bucket.input().shape, self.axes(node)
        masks = {(0, at): Masking(reach=sizes[at], shift=sizes[at] - x.shape[at]) for at in open_axes(x) if at in axes}
        return Fit(x.shape, masks) if axes == self.axes(bucket) else None


@operator("TILE")
class Tile(Movement):
    types = VALUES
    arity = (2, 2)
    parameters = (1,)
    versions = {STRING: 2, INT8: 3}
    quantizes_to = BYTES
    shares_scale = True
    only_copies = True

    def output_shape(self, node: Node) -> Shape:
        shape = node.input().shape
        return tuple(size * count for size, count in zip(shape, integers(node.input(1), len(shape)), strict=True))

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.tile(arrays[0], integers(node.input(1)))

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(axis for axis, count in enumerate(integers(node.input(1))) if count == 1)

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        counts = integers(node.input(1))
        return Fit(self.output_shape(node)) if all(counts[axis] == 1 for axis in open_axes(node.input())) else None


@operator("BROADCAST_TO")
class BroadcastTo(Movement):
    types = VALUES
    arity = (2, 2)
    parameters = (1,)
    versions = {INT8: 3, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    shape_inputs = (1,)
    only_copies = True

    def output_shape(self, node: Node) -> Shape:
        shape = tuple(integers(node.input(1)))
        require(broadcast([node.input().shape, shape]) == shape, f"{node.input()!r} is larger than {list(shape)}")
        return shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.broadcast_to(arrays[0], node.output.shape)

    def axis_map(self, node: Node) -> AxisMap:
        return broadcast_axes({0: node.input().shape}, node.output.shape)

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        return Fit(self.output_shape(node))

    def version(self, node: Node) -> int:
        return max(super().version(node), 2)  # version 1 was withdrawn
