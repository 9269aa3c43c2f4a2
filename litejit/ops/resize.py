"""RESIZE_BILINEAR and RESIZE_NEAREST_NEIGHBOR, which work on stored values and never rescale."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import BAND, NUMPY_CALL, Arrays, AxisMap, operator, same_axes
from litejit.ops.checks import check_rank, integers, require
from litejit.ops.dtypes import FIXED_SIZE, FLOAT32, INT8, INT16, INT64, QUANTIZED, REALS, UINT8
from litejit.ops.fixed_point import round_away, rounding_shift
from litejit.ops.reshaping import Movement


@frozen
class Resize(Movement):
    """Takes an image and its new height and width."""

    types = REALS
    arity = (2, 2)
    parameters = (1,)
    shape_inputs = (1,)
    homogeneous = True
    align_corners: bool = False
    half_pixel_centers: bool = False

    def output_shape(self, node: Node) -> Shape:
        x, (height, width) = node.input(), integers(node.input(1), 2)
        check_rank(x, 4)
        require(min(x.shape[1:3]) > 0, f"image {x!r} has no pixels")
        require(min(height, width) > 0, f"its new size {height}x{width} must be positive")
        return x.shape[0], height, width, x.shape[3]

    def ratio(self, node: Node, axis: int) -> tuple[int, int]:
        """The input steps that match some number of output steps."""
        size, output = node.input().shape[axis], node.output.shape[axis]
        return (size - 1, output - 1) if self.align_corners and output > 1 else (size, output)

    def positions(self, node: Node, axis: int) -> np.ndarray:
        """Each output's place in the input, in float32, counted from the edge if centres are at half pixels."""
        size, output = self.ratio(node, axis)
        indices = np.arange(node.output.shape[axis], dtype=FLOAT32) + np.float32(self.half_pixel_centers / 2)
        return indices * (np.float32(size) / np.float32(output))

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0, 3])


class Blend(NamedTuple):
    """For each output index of one axis: input[lower] * (unit - weight) + input[upper] * weight."""

    lower: np.ndarray
    upper: np.ndarray
    weight: np.ndarray  # may be negative
    unit: int  # 1 with float32 weights; 1024 with the int64 weights of int8 and int16


@operator("RESIZE_BILINEAR")
class ResizeBilinear(Resize):
    versions = {INT8: 2, "half_pixel_centers": 3}
    quantizes_to = QUANTIZED
    shares_scale = True

    def blends(self, node: Node) -> tuple[Blend, Blend]:
        """For the rows and for the columns."""
        return self._blend(node, 1), self._blend(node, 2)

    def _blend(self, node: Node, axis: int) -> Blend:
        last = node.input().shape[axis] - 1
        if node.input().dtype in (INT8, INT16):
            size, output = self.ratio(node, axis)
            step = (1024 * size + output // 2) // output
            at = np.arange(node.output.shape[axis], dtype=INT64) * step + (step // 2 - 512) * self.half_pixel_centers
            lower = np.clip(at >> 10, 0, last)
            return Blend(lower, np.clip((at + 1023) >> 10, 0, last), at - 1024 * lower, 1024)
        at = self.positions(node, axis) - np.float32(self.half_pixel_centers / 2)
        lower, upper = (np.clip(edge.astype(INT64), 0, last) for edge in (np.floor(at), np.ceil(at)))
        return Blend(lower, upper, at - lower.astype(FLOAT32), 1)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, (rows, columns) = arrays[0], self.blends(node)
        y, v = np.empty(node.output.shape, x.dtype), columns.weight[:, None]
        height = max(1, BAND // y[:, 0].size)
        for band in (slice(top, top + height) for top in range(0, y.shape[1], height)):
            total, u = 0, rows.weight[band, None, None]
            # The order of this sum and of its products decides how uint8 rounds.
            for column, across in (columns.lower, columns.unit - v), (columns.upper, v):
                for row, down in (rows.lower, rows.unit - u), (rows.upper, u):
                    total = total + x[:, row[band, None], column] * down * across
            y[:, band] = total if x.dtype == FLOAT32 else total + 0.5 if x.dtype == UINT8 else rounding_shift(total, 20)
        return y

    def work(self, node: Node) -> int:
        return 32 * (super().work(node) + NUMPY_CALL)


@operator("RESIZE_NEAREST_NEIGHBOR")
class ResizeNearestNeighbor(Resize):
    types = FIXED_SIZE
    versions = {INT8: 2, INT16: 4, "half_pixel_centers": 3, "align_corners": 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    only_copies = True

    def sources(self, node: Node) -> list[np.ndarray]:
        """For the rows and for the columns, the input index of each output index."""
        nearest = round_away if self.align_corners else np.floor
        shape = node.input().shape
        return [np.minimum(nearest(self.positions(node, axis)).astype(INT64), shape[axis] - 1) for axis in (1, 2)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        rows, columns = self.sources(node)
        return arrays[0][:, rows[:, None], columns]
