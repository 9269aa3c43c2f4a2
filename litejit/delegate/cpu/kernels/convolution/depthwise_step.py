"""The step that runs `Depthwise`: its tile, its packed weights and its calls."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.convolution.depthwise import Depthwise, Pattern
from litejit.delegate.cpu.kernels.convolution.depthwise_tiling import depthwise_tile
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.matmul.layer_step import LayerStep
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved, Plain
from litejit.delegate.cpu.kernels.matmul.packing import Packing
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.steps import Call, Locator
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up

# A block of channels takes a pixel in a row for so many bytes of the first-level cache. Its weights and rows of inputs
# then stay there, and so do the lines of output that the next blocks complete. Tuned on a Zen 5.
SWEPT_PIXEL_SIZE = 245
SETS_SIZE = 4096  # bytes after which addresses meet the same set of that cache
WAYS = 8  # of a set


def _swept_pixels(stride: int, l1: int) -> int:
    return min(l1 // SWEPT_PIXEL_SIZE, WAYS * SETS_SIZE // math.gcd(stride, SETS_SIZE))


@frozen
class _PlanePacking(Packing):
    """Each block reads planes of its own, and a step is a whole row of the window."""

    def blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        channels, _, outputs = super().blocks()
        return channels, -(-channels[:, 0] // self.lanes) * self.input_stride, outputs


def _in_patterns(weights: Weights, width: int, known: list[Pattern]) -> Weights:
    """With the `width` taps of each row of the window rearranged into the patterns."""
    taps = np.ravel(known)

    def read(rows: np.ndarray, span: slice) -> np.ndarray:
        window_rows, places = np.divmod(np.arange(span.start, span.stop), len(taps))
        values = weights.read(rows, slice(window_rows[0] * width, (window_rows[-1] + 1) * width))
        return np.where(taps[places] < 0, 0, values[:, (window_rows - window_rows[0]) * width + taps[places]])

    return weights.derived(tuple(known), read, columns=weights.columns // width * len(taps))


class DepthwiseStep(LayerStep):
    _kernel: Depthwise

    def __init__(self, plan: LayerPlan, source: Rows, target: Rows, context: Context) -> None:
        super().__init__(plan, source, target, context)
        layer, dot, layout = plan.layer, plan.dot, source.layout
        assert isinstance(layer, ConvLayer)
        assert isinstance(layout, Interleaved)
        vertical, horizontal = layer.vertical, layer.horizontal
        tile, cover = depthwise_tile(context.isa, dot, vertical, horizontal, layer.channels)
        known = cover.patterns
        packing = _PlanePacking(
            dot=dot,
            walk=(layer.taps(source)[0], (1, 0)),
            lanes=layout.lanes,
            vectors=tile.vectors,
            target=Plain(target.layout.type, layer.channels, 1),
            input_stride=layout.plane * layout.type.size,
            dots=len(known),
        )
        self.packed = self.epilogue.fold(packing, _in_patterns(layer.weights, horizontal.kernel, known))
        swept = _swept_pixels(target.pixel_size, context.isa.caches.l1)
        self._kernel = Depthwise(
            dot=dot,
            tile=tile,
            source=layout,
            cover=cover,
            taps=vertical.kernel,
            stride=vertical.stride,
            dilation=vertical.dilation,
            table=self.packed.table,
            epilogue=self.epilogue.describe(self.packed),
            sweep=max(1, swept // (tile.height * vertical.stride * layer.width)),
        )
        self.columns, self.weight_size = self.packed.blocks, self.packed.size
        self.least_rows = max(tile.height, self.least_rows)
        dots = vertical.kernel * (len(cover.dots(0)) + 0.4 * horizontal.stride)
        self.cycles = layer.pixels * layout.vectors * (dots * dot.cycles + self.epilogue.cost * 0.6)
        shape = f"{tile.height}x{tile.width}x{packing.width}"
        self.label = f"{vertical.kernel}x{horizontal.kernel} depthwise, tile {shape}"

    def channels_read(self, columns: range) -> range:
        """The last block overlaps the one before it, unless it is one plane."""
        width, channels = self._kernel.tile.vectors * self._kernel.source.lanes, self.layer.channels
        last = max(0, round_up(channels, self._kernel.source.lanes) - width)
        return range(min(columns.start * width, last), min(columns.stop * width, channels))

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        kernel = self._kernel
        if len(rows) < kernel.tile.height:
            kernel = replace(kernel, tile=kernel.tile._replace(height=1))
        operands = self._operands(image, rows.start, columns, at)
        output = self.epilogue.arguments(at(self.target.tensor), offset, at)
        clip = self._clip(image, rows, self.layer.width, kernel.tile.height, len(output), at)
        yield Call(kernel, (*operands, len(rows), *output), self.packed.stream(0, columns), clip)
