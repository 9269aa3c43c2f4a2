"""Dense 3x3 float layers by Winograd's method, whose products are a layer of 36 groups on `Gemm`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.codegen.dsl import f32
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution.blocks import Packed, pack
from litejit.delegate.cpu.kernels.convolution.layer import Layer, by_image, single
from litejit.delegate.cpu.kernels.convolution.layouts import Plain
from litejit.delegate.cpu.kernels.convolution.methods.winograd_kernels import (
    PATCH,
    PLACES,
    TAPS,
    TILE,
    Patches,
    Tiles,
    transform_weights,
)
from litejit.delegate.cpu.kernels.convolution.output import Output
from litejit.delegate.cpu.kernels.convolution.rows import Rows, StageStep
from litejit.delegate.cpu.kernels.convolution.steps import GemmStep
from litejit.delegate.cpu.steps import Call, Locator, Step
from litejit.graph import Node, Tensor
from litejit.graph.sizes import ceil_div
from litejit.ops import Window

# Tuned on an Ice Lake Xeon.
TRANSFORM_CYCLES = 170  # for one vector of channels of one tile, either way
CACHED_WEIGHTS = 640 * 1024  # bytes that stay in a core's cache from band to band
STREAMED_BYTE = 0.25  # cycles, for larger weights
FEW_TILES = 24  # in a band, when the weights are cached
LARGEST_WEIGHTS = 2**23  # elements, before the transform makes four times as many


def _tile_count(window: Window) -> int:
    return ceil_div(window.output, TILE)


def pays(layer: Layer, isa: Isa) -> bool:
    """The batch has no part in this, so that an image gives the same result in any batch."""
    windows, pairs = (layer.vertical, layer.horizontal), layer.depth * layer.channels
    fits = all((window.kernel, window.stride, window.dilation) == (TAPS, 1, 1) for window in windows)
    if layer.quantized or layer.groups > 1 or not fits:
        return False
    if min(layer.depth, layer.channels) < isa.lanes or TAPS * TAPS * pairs > LARGEST_WEIGHTS:
        return False

    def products(count: int, pixels: int) -> float:
        size = 4 * count * pairs
        cycles = pixels * count * layer.depth * ceil_div(layer.channels, isa.lanes) * isa.float_dot.cycles
        return max(cycles, STREAMED_BYTE * size * (size > CACHED_WEIGHTS))

    tiles = _tile_count(layer.vertical) * _tile_count(layer.horizontal)
    transforms = tiles * TRANSFORM_CYCLES * (layer.depth + layer.channels) / isa.lanes
    return 1.2 * products(PLACES, tiles) + transforms < products(TAPS * TAPS, layer.pixels // layer.batch)


class _Products(Layer):
    """Its pixels are tiles, and its groups are their places."""

    def weights(self) -> np.ndarray:
        weights = self.node.input(1).value.astype(np.float32, copy=False)
        return transform_weights(weights).reshape(self.channels, 1, 1, -1)


class _TransformStep(Step):
    """Its rows are rows of tiles."""

    def __init__(self, source: Rows, layer: Layer, channels: int, isa: Isa) -> None:
        self._source, self._down = source, _tile_count(layer.vertical)
        self.nodes, self.rows = (layer.node,), layer.batch * self._down
        self.cycles = self.rows * _tile_count(layer.horizontal) * TRANSFORM_CYCLES * channels / isa.lanes

    def _patches(self, row: int) -> int:
        image, row = divmod(row, self._down)
        return (image * self._source.height + row * TILE) * self._source.row_size

    def needs(self, tensor: Tensor, rows: range) -> range:
        return range(self._patches(rows[0]), self._patches(rows[-1]) + PATCH * self._source.row_size)


class _PatchesStep(_TransformStep):
    banded, label = True, "Winograd, transform the input"

    def __init__(self, source: Rows, layer: Layer, target: Rows, isa: Isa) -> None:
        super().__init__(source, layer, layer.depth, isa)
        assert isinstance(source.layout, Plain)
        self.inputs, self.outputs = (source.tensor,), (target.tensor,)
        self._kernel = Patches(source.layout, target.row_size)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        (source,), (target,) = self.inputs, self.outputs
        for image, own in by_image(rows, self._down):
            row = image * self._down + own.start
            places = at(target) + row * (target.nbytes // self.rows)
            yield Call(self._kernel, (at(source) + self._patches(row), places, len(own)))


class _TilesStep(_TransformStep):
    label = "Winograd, transform the products"

    def __init__(self, source: Rows, products: Tensor, output: Output, isa: Isa) -> None:
        layer = output.layer
        super().__init__(source, layer, layer.channels, isa)
        assert isinstance(source.layout, Plain)
        self._output, self._products, self._height = output, products, layer.vertical.output
        self.nodes, self.outputs = output.nodes, (output.nodes[-1].output,)
        self.inputs, self.banded = (source.tensor, products, *output.tensors), self._height % TILE == 0
        self._packed = output.remembered("Winograd", lambda: self._pack(isa))
        self._kernel = Tiles(source.layout, TILE, output.finish(self._packed))

    def _pack(self, isa: Isa) -> Packed:
        weights = self._output.layer.weights()
        channels, starts = self._output.layout.blocks(1, 1, isa.lanes)
        steps = weights.reshape(len(weights), -1)[channels].swapaxes(1, 2)
        return pack(steps, isa.float_dot, np.zeros(0), self._output.parameters(weights, channels), 4 * starts, starts)

    def _first_line(self, row: int) -> int:
        """The row of the output, counted through the batch, at which a row of tiles starts."""
        image, row = divmod(row, self._down)
        return image * self._height + row * TILE

    def needs(self, tensor: Tensor, rows: range) -> range:
        if tensor is self._source.tensor:
            return super().needs(tensor, rows)
        if tensor is self._products:
            return self.part(tensor, rows)
        size = tensor.nbytes // self._first_line(self.rows)
        return range(self._first_line(rows.start) * size, self._first_line(rows.stop) * size)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        whole, rest = divmod(self._height, TILE)
        for image, own in by_image(rows, self._down):
            for part, height in (range(own.start, min(own.stop, whole)), TILE), (range(whole, own.stop), rest):
                if part:
                    row = image * self._down + part.start
                    products = at(self._products) + row * (self._products.nbytes // self.rows)
                    inputs = products, at(self._source.tensor) + self._patches(row), self._packed.entry(0)
                    offset = self._first_line(row) * self._output.layout.row
                    output = self._output.arguments(at(self.outputs[0]), offset, at)
                    yield Call(replace(self._kernel, height=height), (*inputs, self._packed.count, len(part), *output))


def lower(layer: Layer, tail: Sequence[Node], context: Context) -> list[Step]:
    vertical, horizontal = (
        window._replace(kernel=PATCH, stride=TILE, output=_tile_count(window))
        for window in (layer.vertical, layer.horizontal)
    )
    patches = replace(layer, vertical=vertical, horizontal=horizontal)
    padded = Rows.staged(patches, Plain.under(horizontal, f32, layer.depth), context)
    gemm = _multiply(layer, patches.pixels, context)
    output = Output(layer, tail, Rows.of_result(layer, tail, context).layout, context)
    return [
        StageStep(patches, padded, context),
        _PatchesStep(padded, layer, gemm.source, context.isa),
        gemm,
        _TilesStep(padded, gemm.target.tensor, output, context.isa),
    ]


def _multiply(layer: Layer, tiles: int, context: Context) -> GemmStep:
    def rows(channels: int) -> Rows:
        return Rows(Tensor(layer.input.name, f32.dtype, (tiles, channels)), Plain(f32, channels, 1), tiles)

    # The spare line keeps neighbouring tiles out of the same sets of the cache.
    source, target = rows(PLACES * layer.depth + LINE // 4), rows(PLACES * layer.channels)
    node = Node(ops.FullyConnected(), (source.tensor, layer.node.input(1)), (target.tensor,))
    products = _Products(node, 1, single(tiles), single(1), PLACES * layer.depth, PLACES * layer.channels, PLACES)
    step = GemmStep(source, Output(products, (), target.layout, context), target, context.isa.float_dot, context.isa)
    step.nodes, step.macs, step.label = (layer.node,), layer.macs, f"Winograd, {step.label}"
    if step.weight_size <= CACHED_WEIGHTS:
        step.least_rows = FEW_TILES
    return step
