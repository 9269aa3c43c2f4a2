"""Float depthwise layers with a large dilation, read where they lie. A padded copy would be mostly zeros."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, f32, fma
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.repeat import by_image
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, constant
from litejit.delegate.formulas import maths
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.ops.dtypes import FLOAT32

_LEAST_DILATION = 4
_MOST_TAPS = 9  # whose weights stay in registers


@frozen
class DilatedDepthwise(Kernel):
    """A box of pixels whose windows all have the same taps inside the image. Sums are in `Depthwise`'s order."""

    taps: tuple[int, int]  # down and across
    lanes: int
    bounds: tuple[float, float]

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, weights, bias, lanes = k.pointer(), k.pointer(), k.pointer(), k.pointer(), self.lanes
        height, width, channels, row_size, target_row_size, down, across, weights_row = (k.integer() for _ in range(8))
        taps, pixel_size = list(np.ndindex(self.taps)), channels * 4
        with k.loop(height) as row, tiles(k, channels, lanes) as first:
            held = [(weights + (y * weights_row + x * pixel_size + first * 4)).load(f32, lanes) for y, x in taps]
            start, results = (bias + first * 4).load(f32, lanes), target + (row * target_row_size + first * 4)
            places = [source + (row * row_size + y * down + x * across + first * 4) for y, x in taps]
            with k.loop(width * pixel_size, step=pixel_size) as offset:
                total = start
                for place, weight in zip(places, held, strict=True):
                    total = fma((place + offset).load(f32, lanes), weight, total)
                (results + offset).store(maths.clamp(total, *self.bounds))


def pays(layer: ConvLayer, context: Context) -> bool:
    node, windows = layer.node, layer.windows
    if not isinstance(node.op, ops.DepthwiseConv2D) or context.precision != "float32" or not layer.constant:
        return False
    return (
        all(x.dtype == FLOAT32 and not context.pitch(x) for x in (*filter(None, node.inputs), node.output))
        and all(w.stride == 1 and w.dilation >= _LEAST_DILATION and w.padded for w in windows)
        and (layer.depth, layer.input, layer.output) == (layer.channels, node.input(), node.output)
        and layer.channels >= context.isa.lanes // 2
        and node.input(1).size <= _MOST_TAPS * layer.channels
        and all(taps for w in windows for _, taps in w.runs(range(w.output)))
    )


class DilatedStep(NodeStep):
    banded, label = True, "dilated depthwise"

    def __init__(self, layer: ConvLayer, isa: Isa) -> None:
        super().__init__(node := layer.node)
        bias = node.op.bias(node)
        self._layer, self._lanes = layer, min(isa.lanes, power_below(layer.channels))
        self._weights = constant(node.input(1).value)
        self._bias = constant(bias.value if bias else np.zeros(layer.channels, FLOAT32))
        self.rows, self.macs = layer.batch * layer.height, layer.pixels * node.input(1).size
        self.cycles = self.macs / self._lanes

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        return by_image(rows, self._layer.height, lambda image, own: self._image(image, own, at))

    def _image(self, image: int, rows: range, at: Locator) -> Iterator[Call]:
        layer, down, across, pixel = self._layer, self._layer.vertical, self._layer.horizontal, 4 * self._layer.channels
        sizes = layer.channels, across.size * pixel, across.output * pixel
        steps = down.dilation * across.size * pixel, across.dilation * pixel, across.kernel * pixel
        for ys, high in down.runs(rows):
            for xs, wide in across.runs(range(across.output)):
                y = image * down.size + ys.start - down.before + high.start * down.dilation
                x = xs.start - across.before + wide.start * across.dilation
                places = (
                    at(layer.input) + (y * across.size + x) * pixel,
                    at(layer.output) + ((image * down.output + ys.start) * across.output + xs.start) * pixel,
                    self._weights + (high.start * across.kernel + wide.start) * pixel,
                )
                kernel = DilatedDepthwise((len(high), len(wide)), self._lanes, layer.bounds)
                yield Call(kernel, (*places, self._bias, len(ys), len(xs), *sizes, *steps))

    def needs(self, tensor: Tensor, rows: range) -> range:
        down, size = self._layer.vertical, tensor.nbytes // self._layer.batch // self._layer.vertical.size
        (first_image, first), (last_image, last) = (divmod(row, down.output) for row in (rows[0], rows[-1]))
        start, stop = first - down.before, last - down.before + (down.kernel - 1) * down.dilation + 1
        start, stop = (min(max(row, 0), down.size) for row in (start, stop))
        return range((first_image * down.size + start) * size, (last_image * down.size + stop) * size)
