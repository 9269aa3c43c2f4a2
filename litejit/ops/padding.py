"""Operators that add a border to a tensor or crop one."""

from __future__ import annotations

import math
from enum import IntEnum

import numpy as np

from litejit.graph import Node, Shape, Tensor, limits
from litejit.graph.frozen import frozen
from litejit.ops.base import ABOVE_RANK_4, NUMPY_CALL, Arrays, AxisMap, Order, Reordered, operator, same_axes
from litejit.ops.checks import check_quantized, check_rank, check_same_type, check_scalar, integers, require
from litejit.ops.dtypes import FIXED_SIZE, INT8, INT16, QUANTIZED
from litejit.ops.fitting import Fit, Gathering, Masking, open_axes
from litejit.ops.fused import is_quantized
from litejit.ops.reshaping import Movement

Borders = list[tuple[int, int]]  # before and after, for each axis


def _borders(tensor: Tensor, rank: int) -> Borders:
    amounts = integers(tensor, 2 * rank)
    require(min(amounts, default=0) >= 0, f"tensor {tensor.name!r} holds a negative amount")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def _padded_shape(shape: Shape, borders: Borders) -> Shape:
    return tuple(size + sum(border) for size, border in zip(shape, borders, strict=True))


def _inside(shape: Shape, borders: Borders) -> tuple[slice, ...]:
    return tuple(slice(before, size - after) for size, (before, after) in zip(shape, borders, strict=True))


def _pad(x: np.ndarray, borders: Borders, fill: float) -> np.ndarray:
    y = np.full(_padded_shape(x.shape, borders), fill, x.dtype)
    y[_inside(y.shape, borders)] = x
    return y


def _zero(tensor: Tensor) -> int:
    """The stored value that stands for 0."""
    if not is_quantized(tensor):
        return 0
    check_quantized(tensor)
    return tensor.quant.zero_point


@frozen
class Bordered(Movement):
    """Input 1 holds the amounts to add before and after each axis."""

    types = FIXED_SIZE
    arity = (2, 2)
    parameters = (1,)

    def paddings(self, node: Node) -> Borders:
        return _borders(node.input(1), len(node.input().shape))

    def output_shape(self, node: Node) -> Shape:
        return _padded_shape(node.input().shape, self.paddings(node))

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(axis for axis, border in enumerate(self.paddings(node)) if not any(border))

    def reordered(self, node: Node, order: Order) -> Reordered | None:
        borders = self.paddings(node)
        return self, {1: tuple(borders[axis] for axis in order)}


@operator("PAD")
class Pad(Bordered):
    """Fills the border with input 2 if there is one, and otherwise with zero."""

    arity = (2, 3)
    versions = {INT8: 2, INT16: 3, ABOVE_RANK_4: 4}
    quantizes_to = QUANTIZED
    shares_scale = True
    homogeneous = True

    def fill(self, node: Node) -> float:
        """The stored value of the border. Input 2, if there is one, must be a constant."""
        given = node.optional(2)
        return _zero(node.output) if given is None else given.value.item()

    def output_shape(self, node: Node) -> Shape:
        if (given := node.optional(2)) is None:
            self.fill(node)
        else:
            check_same_type(node.input(), given)
            check_scalar(given)
        return super().output_shape(node)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return _pad(arrays[0], self.paddings(node), self.fill(node) if arrays[2] is None else arrays[2].item())

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        ours, theirs = self.paddings(node), self.paddings(bucket)
        if node.operands != [node.input()] or any(a[0] != b[0] for a, b in zip(ours, theirs, strict=True)):
            return None
        masks = {(0, axis): Masking(self.fill(node)) for axis in open_axes(node.input())}
        return Fit(_padded_shape(node.input().shape, ours), masks)


@operator("PADV2")
class PadV2(Pad):
    homogeneous = False  # its border keeps its value


class MirrorMode(IntEnum):
    REFLECT = 0
    SYMMETRIC = 1


@operator("MIRROR_PAD")
class MirrorPad(Bordered):
    """REFLECT mirrors about the edge element; SYMMETRIC repeats it."""

    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    only_copies = True
    homogeneous = True
    without_options = {"mode": MirrorMode.SYMMETRIC}
    mode: MirrorMode = MirrorMode.REFLECT

    def sources(self, node: Node) -> list[np.ndarray]:
        """For each axis, the input index of each output index."""
        mode = "reflect" if self.mode == MirrorMode.REFLECT else "symmetric"
        pairs = zip(node.input().shape, self.paddings(node), strict=True)
        return [np.pad(np.arange(size), border, mode) for size, border in pairs]  # type: ignore[call-overload]

    def output_shape(self, node: Node) -> Shape:
        skipped = MirrorMode(self.mode) == MirrorMode.REFLECT
        for size, border in zip(node.input().shape, self.paddings(node), strict=True):
            most = max(border)
            require(most <= max(size - skipped, 0), f"an axis of size {size} cannot mirror {most} elements")
        return super().output_shape(node)

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        """The far border of one open axis is gathered from the copy of the input that the bucket's output holds."""
        shape, borders = self.output_shape(node), self.paddings(node)
        mirrored = [axis for axis in open_axes(node.input()) if borders[axis][1]]
        if borders != self.paddings(bucket) or len(mirrored) > 1:
            return None
        for axis in mirrored:
            return Fit(shape, after=Gathering(range(axis, axis + 1), borders[axis][0] + self.sources(node)[axis]))
        return Fit(shape)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        y = arrays[0]
        for axis, indices in enumerate(self.sources(node)):
            y = y.take(indices, axis)
        return y

    def work(self, node: Node) -> int:
        return len(node.output.shape) * (super().work(node) + 16 * NUMPY_CALL)


@frozen
class Blocked(Movement):
    """Takes [batch, one or two spatial axes, channels], a block size for each spatial axis, and their borders."""

    types = FIXED_SIZE
    arity = (3, 3)
    parameters = (1, 2)

    def blocks(self, node: Node) -> list[int]:
        check_rank(node.input(), 3, 4)
        blocks = integers(node.input(1), len(node.input().shape) - 2)
        require(min(blocks) > 0, f"its block sizes {blocks} must be positive")
        return blocks

    def borders(self, node: Node) -> Borders:
        return [(0, 0), *_borders(node.input(2), len(self.blocks(node))), (0, 0)]

    def masks(self, node: Node) -> dict[tuple[int, int], Masking]:
        return {}

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        starts = [[before for before, _ in self.borders(each)] for each in (node, bucket)]
        if starts[0] != starts[1] or self.blocks(node) != self.blocks(bucket) or 0 in open_axes(node.input()):
            return None
        return Fit(self.output_shape(node), self.masks(node))

    def order(self, node: Node) -> tuple[int, ...]:
        """Takes (batch, rows, block row, columns, block column, channels) to the blocks first."""
        return (2, 4, 0, 1, 3, 5) if len(self.blocks(node)) == 2 else (2, 0, 1, 3)

    def version(self, node: Node) -> int:
        return 3 if len(node.input().shape) != 4 else super().version(node)


@operator("SPACE_TO_BATCH_ND")
class SpaceToBatchNd(Blocked):
    """Pads, and makes each position in a block an image of its own."""

    versions = {INT8: 2}
    quantizes_to = QUANTIZED
    shares_scale = True

    def fill(self, node: Node) -> int:
        """The stored value of the border."""
        return _zero(node.output)

    def masks(self, node: Node) -> dict[tuple[int, int], Masking]:
        return {(0, axis): Masking(self.fill(node)) for axis in open_axes(node.input())}

    def output_shape(self, node: Node) -> Shape:
        blocks = self.blocks(node)
        batch, *sizes, channels = _padded_shape(node.input().shape, self.borders(node))
        counts, rests = zip(*map(divmod, sizes, blocks), strict=True)
        require(not any(rests), f"blocks of {blocks} do not tile a padded size of {sizes}")
        self.fill(node)
        return (batch * math.prod(blocks), *counts, channels)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, shape = _pad(arrays[0], self.borders(node), self.fill(node)), node.output.shape
        tiled = [size for pair in zip(shape[1:-1], self.blocks(node), strict=True) for size in pair]
        return x.reshape(len(x), *tiled, shape[-1]).transpose(self.order(node)).reshape(shape)


@operator("BATCH_TO_SPACE_ND")
class BatchToSpaceNd(Blocked):
    """The inverse of SPACE_TO_BATCH_ND."""

    versions = {INT8: 2}
    quantizes_to = QUANTIZED
    shares_scale = True

    def uncropped_shape(self, node: Node) -> Shape:
        blocks = self.blocks(node)
        batch, *sizes, channels = node.input().shape
        require(batch % math.prod(blocks) == 0, f"a batch of {batch} does not fill blocks of {blocks}")
        shape = (batch // math.prod(blocks), *(a * b for a, b in zip(sizes, blocks, strict=True)), channels)
        limits.check_shape(shape, node.output.dtype, f"tensor {node.output.name!r}")
        return shape

    def output_shape(self, node: Node) -> Shape:
        return _padded_shape(self.uncropped_shape(node), [(-before, -after) for before, after in self.borders(node)])

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, shape = arrays[0], self.uncropped_shape(node)
        tiled = x.reshape(*self.blocks(node), shape[0], *x.shape[1:]).transpose(np.argsort(self.order(node)))
        return tiled.reshape(shape)[_inside(shape, self.borders(node))]
