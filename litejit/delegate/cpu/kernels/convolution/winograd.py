"""Dense 3x3 float layers by Winograd's method, whose products are a layer of 36 groups on `Gemm`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from litejit import ops
from litejit.codegen.dsl import f32
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.convolution.staging import padded_layout
from litejit.delegate.cpu.kernels.convolution.winograd_kernels import (
    PATCH,
    PLACES,
    TAPS,
    TILE,
    Patches,
    Tiles,
    transform_weights,
)
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.packing import Packing
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows, shortest_band
from litejit.delegate.cpu.kernels.matmul.step import GemmStep
from litejit.delegate.cpu.kernels.repeat import by_image
from litejit.delegate.cpu.steps import Call, Locator, Step
from litejit.graph import Node, Tensor
from litejit.graph.sizes import ceil_div
from litejit.ops import Window
from litejit.ops.fused import Fused

# Tuned on an Ice Lake Xeon.
TRANSFORM_CYCLES = 170  # for one vector of channels of one tile, either way
CACHED_WEIGHTS = 640 * 1024  # bytes that stay in a core's cache from band to band
STREAMED_BYTE = 0.25  # cycles, for larger weights
FEW_TILES = 24  # in a band, when the weights are cached
LARGEST_WEIGHTS = 2**23  # elements, before the transform makes four times as many


def _tile_count(window: Window) -> int:
    return ceil_div(window.output, TILE)


def pays(layer: ConvLayer, isa: Isa) -> bool:
    """The batch has no part in this, so that an image gives the same result in any batch."""
    windows, pairs = (layer.vertical, layer.horizontal), layer.depth * layer.channels
    fits = all((window.kernel, window.stride, window.dilation) == (TAPS, 1, 1) for window in windows)
    if layer.is_8_bit or layer.groups > 1 or not fits:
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


def _ceiling(nodes: Sequence[Node]) -> float:
    """The least magnitude at which one of the nodes saturates."""
    bounds = [node.op.bounds(node) for node in nodes if isinstance(node.op, Fused | ops.Clamp)]
    bounds += [node.op.output_range for node in nodes if node.op.output_range]
    return min(max(-low, high) for low, high in bounds)


class _TransformStep(Step):
    """Its rows are rows of tiles."""

    def __init__(self, source: Rows, layer: ConvLayer, channels: int, isa: Isa) -> None:
        self._source, self._down = source, _tile_count(layer.vertical)
        self.nodes, self.rows = (layer.node,), layer.batch * self._down
        self.least_rows = shortest_band(self.rows, layer.batch)
        self.cycles = self.rows * _tile_count(layer.horizontal) * TRANSFORM_CYCLES * channels / isa.lanes

    def _patches(self, row: int) -> int:
        image, row = divmod(row, self._down)
        return (image * self._source.height + row * TILE) * self._source.row_size

    def needs(self, tensor: Tensor, rows: range) -> range:
        return range(self._patches(rows[0]), self._patches(rows[-1]) + PATCH * self._source.row_size)


class _PatchesStep(_TransformStep):
    banded, label = True, "Winograd, transform the input"

    def __init__(self, source: Rows, layer: ConvLayer, target: Rows, isa: Isa) -> None:
        super().__init__(source, layer, layer.depth, isa)
        assert isinstance(source.layout, Plain)
        self.inputs, self.outputs = (source.tensor,), (target.tensor,)
        self._kernel = Patches(source.layout, target.row_size)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        (source,), (target,) = self.inputs, self.outputs

        def calls(image: int, own: range) -> list[Call]:
            row = image * self._down + own.start
            places = at(target) + row * (target.nbytes // self.rows)
            return [Call(self._kernel, (at(source) + self._patches(row), places, len(own)))]

        return by_image(rows, self._down, calls)


class _TilesStep(_TransformStep):
    label = "Winograd, transform the products"

    def __init__(
        self, source: Rows, layer: ConvLayer, post_ops: Sequence[Node], products: Tensor, context: Context
    ) -> None:
        super().__init__(source, layer, layer.channels, context.isa)
        assert isinstance(source.layout, Plain)
        direct = LayerPlan(layer, post_ops, context.isa.float_dot)
        self._epilogue = epilogue = direct.epilogue(direct.result(context).layout, context)
        self._products, self._height = products, layer.height
        self.nodes, self.outputs = epilogue.nodes, (epilogue.result,)
        self.inputs, self.banded = (source.tensor, products, *epilogue.tensors), self._height % TILE == 0
        walk = ((layer.weights.columns, f32.size),)
        self._packed = epilogue.fold(Packing(direct.dot, walk, context.isa.lanes, 1, Plain(f32, layer.channels, 1)))
        self._kernel = Tiles(
            source.layout, TILE, _ceiling(epilogue.nodes), self._packed.table, epilogue.describe(self._packed)
        )

    def _first_output_row(self, row: int) -> int:
        """Where a row of tiles starts, counted through the batch."""
        image, row = divmod(row, self._down)
        return image * self._height + row * TILE

    def needs(self, tensor: Tensor, rows: range) -> range:
        if tensor is self._source.tensor:
            return super().needs(tensor, rows)
        if tensor is self._products:
            return self.part(tensor, rows)
        size = tensor.nbytes // self._first_output_row(self.rows)
        return range(self._first_output_row(rows.start) * size, self._first_output_row(rows.stop) * size)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        whole, rest = divmod(self._height, TILE)

        def calls(image: int, own: range) -> Iterator[Call]:
            for part, height in (range(own.start, min(own.stop, whole)), TILE), (range(whole, own.stop), rest):
                if part:
                    row = image * self._down + part.start
                    products = at(self._products) + row * (self._products.nbytes // self.rows)
                    inputs = products, at(self._source.tensor) + self._patches(row), self._packed.entry(0, 0, at)
                    offset = self._first_output_row(row) * self._epilogue.layout.row
                    output = self._epilogue.arguments(at(self.outputs[0]), offset, at)
                    yield Call(replace(self._kernel, height=height), (*inputs, self._packed.blocks, len(part), *output))

        return by_image(rows, self._down, calls)


def lower(layer: ConvLayer, post_ops: Sequence[Node], context: Context) -> list[Step]:
    vertical, horizontal = (
        window._replace(kernel=PATCH, stride=TILE, output=_tile_count(window)) for window in layer.windows
    )
    layout = padded_layout(horizontal, f32, layer.depth)
    padded = Rows.like(layer.input, layout, layer.batch, vertical.extent, context, vertical.before)
    gemm = _multiply(layer, vertical.output * horizontal.output, context)
    return [
        *layer.staging(padded, context),
        _PatchesStep(padded, layer, gemm.source, context.isa),
        gemm,
        _TilesStep(padded, layer, post_ops, gemm.target.tensor, context),
    ]


def _multiply(layer: ConvLayer, image_tiles: int, context: Context) -> GemmStep:
    """The products are a layer whose pixels are the tiles, and whose groups are their places."""
    tiles = layer.batch * image_tiles

    def rows(channels: int) -> Rows:
        return Rows(Tensor(layer.input.name, f32.dtype, (tiles, channels)), Plain(f32, channels, 1), tiles)

    # The spare cache line keeps neighbouring tiles out of the same sets of the cache.
    source, target = rows(PLACES * layer.depth + LINE // 4), rows(PLACES * layer.channels)
    products = Layer(
        node=layer.node,
        input=source.tensor,
        weights=transform_weights(layer.weights),
        output=target.tensor,
        height=tiles,
        depth=PLACES * layer.depth,
        channels=PLACES * layer.channels,
        groups=PLACES,
        image_rows=image_tiles,
    )
    step = GemmStep(LayerPlan(products, (), context.isa.float_dot), source, target, context)
    step.macs, step.label = layer.macs, f"Winograd, {step.label}"
    if step.weight_size <= CACHED_WEIGHTS:
        step.least_rows = FEW_TILES
    return step
