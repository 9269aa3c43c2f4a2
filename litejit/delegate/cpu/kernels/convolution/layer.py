"""Layers that gather each pixel's inputs from a sliding window."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Self

from litejit import ops
from litejit.codegen.isa import Dot
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.convolution.depthwise import MOST_TAPS, input_layout
from litejit.delegate.cpu.kernels.convolution.staging import PadRows, padded_layout
from litejit.delegate.cpu.kernels.matmul.layer import FEW_PIXELS, Box, Layer, Walk, operands
from litejit.delegate.cpu.kernels.matmul.layouts import RowLayout
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops import Window

_MOST_SPARED = 3  # taps along a side of a window, each set of which is a kernel
_TALLEST = 11  # or down one that overhangs much of the image
_LEAST_SPARED = 0.05  # of all the taps
_LONG_ROW = 16  # pixels, from which a small window is worth it too
_NARROWEST_BOX = 6  # pixels, which fill a tile


def single(size: int) -> Window:
    """The window that reads each position once."""
    return Window(size, 1, 1, 1, 0, size)


def _spares(window: Window, least_dilation: int) -> bool:
    outside = (window.before + window.after) / (window.stride * window.output * window.kernel)
    return window.dilation >= least_dilation and window.kernel <= _MOST_SPARED and outside >= _LEAST_SPARED


def _is_tall(window: Window, width: int) -> bool:
    """Whether a window overhangs a low image by enough to repay a kernel for each row at its edges."""
    if not (1 if width >= _LONG_ROW else _MOST_SPARED) < window.kernel <= _TALLEST or window.output > 4 * window.kernel:
        return False
    inside = sum(len(rows) * len(taps) for rows, taps in window.runs(range(window.output)))
    return inside <= (1 - 2 * _LEAST_SPARED) * window.output * window.kernel


@frozen(eq=False, kw_only=True)
class ConvLayer(Layer):
    """A row of its weights is [height, width, depth / groups]."""

    vertical: Window
    horizontal: Window

    stager = PadRows

    @classmethod
    def of(cls, node: Node[ops.Convolution]) -> ConvLayer:
        (batch, _, _, depth), channels = node.input().shape, node.op.channels(node)
        depthwise = isinstance(node.op, ops.DepthwiseConv2D)
        weights = Weights.of(node.input(1), channels, node.input(1).size // channels, transposed=depthwise)
        groups = node.op.groups(node) if isinstance(node.op, ops.Conv2D) else depth
        fields = operands(node, weights) | {"batch": batch, "depth": depth, "channels": channels, "groups": groups}
        return cls.over(*node.op.windows(node), **fields)

    @classmethod
    def over(cls, *windows: Window, **fields: Any) -> ConvLayer:
        vertical, horizontal = windows
        if vertical.size == vertical.kernel == vertical.output == 1 and not vertical.before:
            # One row is also one column. As rows, its length is an argument, and threads and bands can divide it.
            vertical, horizontal = horizontal, single(1)
        height, width = vertical.output, horizontal.output
        rows = height if width > 1 and height * width > FEW_PIXELS else None
        return cls(vertical=vertical, horizontal=horizontal, height=height, width=width, image_rows=rows, **fields)

    def with_windows(self, vertical: Window, horizontal: Window) -> Self:
        return replace(self, vertical=vertical, horizontal=horizontal, height=vertical.output, width=horizontal.output)

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.vertical, self.horizontal

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(window.kernel for window in self.windows)

    @property
    def pointwise(self) -> bool:
        return all(window == single(window.size) for window in self.windows)

    @property
    def padded(self) -> bool:
        return any(window.padded for window in self.windows)

    @property
    def staged_pixels(self) -> int:
        """At most so many, with their padding, are staged for each item of the batch."""
        *outer, last = self.windows
        return math.prod(window.extent for window in outer) * (last.extent + last.size)

    @property
    def runs_depthwise(self) -> bool:
        """Whether `Depthwise` takes it. With a wider window it is a grouped layer on `Gemm`."""
        return self.depthwise and self.horizontal.kernel <= MOST_TAPS

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.batch, self.vertical.size, self.horizontal.size

    def stacked(self) -> Self:
        if not self.pointwise:
            return self
        return replace(self.with_windows(single(self.batch * self.height), self.horizontal), batch=1)

    def by_pixels(self) -> Self:
        return replace(self.with_windows(single(self.height * self.width), single(1)), joined=self.width)

    def strides(self, source: Rows) -> tuple[int, int]:
        return self.vertical.stride * source.row_size, self.horizontal.stride * source.pixel_size

    def boxes(self, rows: range) -> list[Box] | None:
        if len(self.windows) > 2 or not (_spares(self.vertical, 2) or _is_tall(self.vertical, self.width)):
            return None
        across, columns = self.horizontal, range(self.width)
        runs = across.runs(columns) if _spares(across, _NARROWEST_BOX) else [(columns, range(across.kernel))]
        return [
            Box(ys, xs, high or range(1), wide or range(1))
            for ys, high in self.vertical.runs(rows)
            for xs, wide in runs
        ]

    def taps(self, source: Rows) -> Walk:
        return (
            (self.vertical.kernel, self.vertical.dilation * source.row_size),
            (self.horizontal.kernel, self.horizontal.dilation * source.pixel_size),
        )

    def source(self, dot: Dot, context: Context) -> Rows:
        """A staged copy has exactly the rows that the windows pass over."""
        layout: RowLayout = padded_layout(self.horizontal, dot.inputs, self.depth)
        if self.runs_depthwise:
            layout = input_layout(self.horizontal, self.depth, dot, context.isa.lanes)
        elif self.pointwise or self._reads_in_place(dot, context):
            return super().source(dot, context)
        images, padding = self.input_shape[0], self.padding(context)
        return Rows.like(self.input, layout, images, self.vertical.extent, padding, self.vertical.before)
