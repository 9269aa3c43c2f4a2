"""The steps of a layer: staging, the input's transform, the products and the output's transform."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from litejit.codegen.dsl import Type
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.convolution.staging import padded_layout
from litejit.delegate.cpu.kernels.convolution.winograd.choice import (
    CACHED_WEIGHTS,
    Method,
    tile_count,
    transform_cycles,
)
from litejit.delegate.cpu.kernels.convolution.winograd.floats import FloatOutputs, saturation
from litejit.delegate.cpu.kernels.convolution.winograd.integers import IntegerOutputs
from litejit.delegate.cpu.kernels.convolution.winograd.kernels import Outputs, Patches
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TILE, Transform
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.packing import Packing
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows, shortest_band
from litejit.delegate.cpu.kernels.matmul.step import GemmStep
from litejit.delegate.cpu.kernels.repeat import by_image
from litejit.delegate.cpu.steps import Address, Call, Locator, Step
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div

FEW_TILES = 24  # in a band, when the weights are cached


class _ProductsStep(GemmStep):
    """A layer whose pixels are the tiles, and whose groups are the parts of the depth at each place."""

    def __init__(self, layer: ConvLayer, method: Method, context: Context) -> None:
        transform, dot, parts = method
        image_tiles = tile_count(layer.vertical) * tile_count(layer.horizontal)
        tiles, groups = layer.batch * image_tiles, transform.places * parts

        def rows(type: Type, channels: int) -> Rows:
            return Rows(Tensor(layer.input.name, type.dtype, (tiles, channels)), Plain(type, channels, 1), tiles)

        # The spare cache line keeps neighbouring tiles out of the same sets of the cache.
        source = rows(dot.inputs, transform.places * layer.depth + LINE // dot.inputs.size)
        target = rows(dot.accumulator, groups * layer.channels)
        products = Layer(
            node=layer.node,
            input=source.tensor,
            weights=transform.weights(layer.weights, parts),
            output=target.tensor,
            height=tiles,
            depth=transform.places * layer.depth,
            channels=groups * layer.channels,
            groups=groups,
            image_rows=image_tiles,
        )
        super().__init__(LayerPlan(products, (), dot), source, target, context)
        self.macs, self.label, self.strip = layer.macs, f"Winograd, {self.label}", self._kernel.pixels
        if self.weight_size <= CACHED_WEIGHTS:
            self.least_rows = FEW_TILES


class _TransformStep(Step):
    """Each of its rows is a strip of tiles, which are counted row by row through the batch."""

    def __init__(self, layer: ConvLayer, transform: Transform, source: Rows, places: Rows, strip: int) -> None:
        self._transform, self._source, self._places, self._strip = transform, source, places, strip
        self._down, self._across = map(tile_count, layer.windows)
        self.nodes, self.rows = (layer.node,), ceil_div(places.height, strip)
        self.least_rows = shortest_band(self.rows, layer.batch)
        assert isinstance(source.layout, Plain)
        self._geometry = transform, source.layout, self._across, places.row_size

    def _cycles(self, isa: Isa) -> float:
        size = self._places.row_size // self._transform.places
        return self._places.height * transform_cycles(self._transform, size, isa)

    def _tiles(self, rows: range) -> range:
        return range(self._places.height)[rows.start * self._strip : rows.stop * self._strip]

    def _first_row(self, tile: int, height: int, stride: int = 1) -> int:
        """Of a tile, counted through a batch of images of this height."""
        image, row = divmod(tile // self._across, self._down)
        return image * height + row * TILE * stride

    def _patch_row(self, tile: int) -> int:
        return self._first_row(tile, self._source.height, self._transform.stride)

    def _arguments(self, tiles: range, at: Locator) -> tuple[Address, Address, int, int]:
        """The first ones of both kernels, for tiles of one image."""
        source = at(self._source.tensor) + self._patch_row(tiles.start) * self._source.row_size
        places = at(self._places.tensor) + tiles.start * self._places.row_size
        return source, places, tiles.start % self._across, len(tiles)

    def needs(self, tensor: Tensor, rows: range) -> range:
        first, last, size = self._tiles(rows)[0], self._tiles(rows)[-1], self._source.row_size
        return range(self._patch_row(first) * size, (self._patch_row(last) + self._transform.patch) * size)


class _PatchesStep(_TransformStep):
    banded, label = True, "Winograd, transform the input"

    def __init__(self, layer: ConvLayer, transform: Transform, source: Rows, target: Rows, isa: Isa) -> None:
        super().__init__(layer, transform, source, target, 1)
        self.inputs, self.outputs, self.cycles = (source.tensor,), (target.tensor,), self._cycles(isa)
        self._kernel = Patches(*self._geometry)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        count = self._down * self._across

        def calls(image: int, own: range) -> list[Call]:
            return [Call(self._kernel, self._arguments(range(image * count, self.rows)[own.start : own.stop], at))]

        return by_image(rows, count, calls)


class _OutputsStep(_TransformStep):
    """Its strips are as long as the products' tile, so that a band wastes none of those."""

    label = "Winograd, transform the products"

    def __init__(
        self, plan: LayerPlan, method: Method, source: Rows, products: _ProductsStep, context: Context
    ) -> None:
        layer, dot = plan.layer, method.dot
        assert isinstance(layer, ConvLayer)
        super().__init__(layer, method.transform, source, products.target, products.strip)
        self._epilogue = epilogue = plan.epilogue(plan.result(context).layout, context)
        self._height, self.cycles = layer.height, self._cycles(context.isa)
        self.nodes, self.outputs = epilogue.nodes, (epilogue.result,)
        self.inputs = (products.target.tensor, *epilogue.tensors)
        # Only floats are ever summed directly. For integers a block is its parameters, with the fewest weights.
        weights = layer.weights.sliced(range(dot.depth)) if method.transform.integer else layer.weights
        walk = ((weights.columns // dot.depth, dot.group_size),)
        order = Plain(dot.accumulator, layer.channels, 1)
        self._packed = epilogue.fold(Packing(dot, walk, context.isa.lanes, 1, order), weights)
        fields = *self._geometry, TILE, self._packed.table, epilogue.describe(self._packed)
        self._kernel: Outputs
        if method.transform.integer:
            self._kernel = IntegerOutputs(*fields, method.parts)
        else:
            self._kernel = FloatOutputs(*fields, saturation(epilogue.nodes))
        self.inputs += (source.tensor,)

    def needs(self, tensor: Tensor, rows: range) -> range:
        tiles = self._tiles(rows)
        if tensor is self._source.tensor:
            return super().needs(tensor, rows)
        if tensor is self._places.tensor:
            return range(tiles.start * self._places.row_size, tiles.stop * self._places.row_size)
        height = self._first_row(self._places.height, self._height)
        first, last = (self._first_row(tile, self._height) for tile in (tiles[0], tiles[-1]))
        if tensor.size < self.outputs[0].size:  # the scale of each image
            return range(tensor.nbytes)
        return range(first * tensor.nbytes // height, min(last + TILE, height) * tensor.nbytes // height)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        count, whole, rest = self._down * self._across, self._height // TILE * self._across, self._height % TILE

        def calls(image: int, own: range) -> Iterator[Call]:
            tiles = range(image * count, (image + 1) * count)
            for part, height in (
                (tiles[own.start : min(own.stop, whole)], TILE),
                (tiles[max(own.start, whole) : own.stop], rest),
            ):
                if part:
                    offset = self._first_row(part.start, self._height) * self._epilogue.layout.row
                    output = self._epilogue.arguments(at(self.outputs[0]), offset, at)
                    blocks = self._packed.entry(0, 0, at), self._packed.blocks
                    yield Call(replace(self._kernel, height=height), (*self._arguments(part, at), *blocks, *output))

        return by_image(self._tiles(rows), count, calls)


def lower(plan: LayerPlan, method: Method, context: Context) -> list[Step]:
    """`plan` is that of the direct method, whose input and epilogue this one shares."""
    layer, transform = plan.layer, method.transform
    assert isinstance(layer, ConvLayer)
    vertical, horizontal = (
        window._replace(kernel=transform.patch, stride=TILE * transform.stride, output=tile_count(window))
        for window in layer.windows
    )
    type = context.isa.byte if layer.input.dtype.itemsize == 1 else method.dot.inputs
    layout = padded_layout(horizontal, type, layer.depth)
    padded = Rows.like(layer.input, layout, layer.batch, vertical.extent, context, vertical.before)
    products = _ProductsStep(layer, method, context)
    return [
        *layer.staging(padded, context),
        _PatchesStep(layer, transform, padded, products.source, context.isa),
        products,
        _OutputsStep(plan, method, padded, products, context),
    ]
