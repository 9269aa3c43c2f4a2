"""The steps of a layer: the input's transform, the products and the output's transform."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from litejit.codegen.dsl import Type
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.driver import Region
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.convolution.winograd import nibbles
from litejit.delegate.cpu.kernels.convolution.winograd.choice import (
    CACHED_SHARE,
    Method,
    tile_count,
    transform_cycles,
)
from litejit.delegate.cpu.kernels.convolution.winograd.floats import FloatOutputs, saturation
from litejit.delegate.cpu.kernels.convolution.winograd.integers import IntegerOutputs
from litejit.delegate.cpu.kernels.convolution.winograd.kernels import Outputs, Patches
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TILE, Transform
from litejit.delegate.cpu.kernels.matmul.dots import has_4_bits
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpilogueStep
from litejit.delegate.cpu.kernels.matmul.half_vectors import halved
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.packing import Packing
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows, shortest_band
from litejit.delegate.cpu.kernels.matmul.step import GemmStep
from litejit.delegate.cpu.kernels.repeat import by_image
from litejit.delegate.cpu.steps import Address, Call, Locator, Step
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div, share

FEW_TILES = 24  # the fewest in a band, when the weights are cached
MANY_TILES = 48  # and when they are not
PREFETCHED = 64 * 1024  # bytes from which the products prefetch a tensor for the transforms


class _ProductsStep(GemmStep):
    """A layer whose pixels are the tiles, and whose groups are the parts of the depth at each place."""

    def __init__(self, layer: ConvLayer, method: Method, context: Context) -> None:
        transform, dot, parts = method
        image_tiles = tile_count(layer.vertical) * tile_count(layer.horizontal)
        tiles, groups = layer.batch * image_tiles, transform.places * parts

        def rows(type: Type, channels: int) -> Rows:
            return Rows(Tensor(layer.input.name, type.dtype, (tiles, channels)), Plain(type, channels, 1), tiles)

        # A header, or else a spare cache line, keeps neighbouring tiles out of the same sets of the cache.
        source = rows(dot.inputs, transform.places * layer.depth + (dot.header or LINE) // dot.inputs.size)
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
        plan = LayerPlan(products, (), halved(dot, products, context.isa.lanes))
        if has_4_bits(layer):
            plan = plan._replace(pack=partial(nibbles.pack, layer, transform))
        super().__init__(plan, source, target, context)
        if layer.depth * dot.inputs.size <= LINE <= context.isa.vector_size:
            self._kernel = replace(self._kernel, scattered=True)
        self.macs, self.label, self.strip = layer.macs, f"Winograd, {self.label}", self._kernel.pixels
        self.least_rows = FEW_TILES if self.weight_size <= CACHED_SHARE * context.isa.caches.l2 else MANY_TILES
        self.upcoming: Sequence[Tensor] = ()  # those that the transforms pass over, in step with the tiles
        self._lead = tile_count(layer.horizontal)

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        """The transforms are too short to wait for memory, so each share of the places prefetches a tensor for them.

        It keeps a row of tiles ahead, and the input, which comes last, a band more.
        """

        def in_band(tensor: Tensor) -> bool:
            return at(tensor).buffer.region == Region.SCRATCH

        upcoming = self.upcoming if in_band(self.source.tensor) else ()
        far = [tensor for tensor in upcoming if tensor.nbytes >= PREFETCHED and not in_band(tensor)]
        if not far:
            yield from super().compute(image, rows, offset, columns, at)
        for number, tensor in enumerate(far):
            first = rows.start + self._lead + len(rows) * (tensor is self.upcoming[-1])
            start, stop = (
                self._extent(tensor) * min(tile, self.rows) // self.rows for tile in (first, first + len(rows))
            )
            spare = at(tensor) + start, stop - start
            for call in super().compute(image, rows, offset, share(columns, number, len(far)), at):
                yield call._replace(stream=call.stream and call.stream._replace(spare=spare))


class _TransformStep(Step):
    """Each of its rows is a strip of tiles, which are counted row by row through the batch."""

    def __init__(self, layer: ConvLayer, transform: Transform, places: Rows, strip: int, context: Context) -> None:
        self._layer, self._transform, self._places, self._strip = layer, transform, places, strip
        self._down, self._across = map(tile_count, layer.windows)
        self.nodes, self.rows = (layer.node,), ceil_div(places.height, strip)
        self.least_rows, self._padding = shortest_band(self.rows, layer.batch), layer.padding(context)
        self.cycles = places.height * transform_cycles(transform, places.row_size // transform.places, context.isa)
        x, self._extent = layer.input, context.extent
        self._geometry = transform, context.stored(x), layer.depth, places.row_size
        self._row_size = context.extent(x) // (layer.batch * layer.vertical.size)
        self._pixel_size = self._row_size // layer.horizontal.size

    def _tiles(self, rows: range) -> range:
        return range(self._places.height)[rows.start * self._strip : rows.stop * self._strip]

    def _patch(self, tile: int) -> tuple[int, int]:
        """Its image, and the input's row at which it starts, which may be one of the padding."""
        image, row = divmod(tile // self._across, self._down)
        return image, row * TILE * self._transform.stride - self._layer.vertical.before

    def _input_offset(self, image: int, row: int) -> int:
        height = self._layer.vertical.size
        return (image * height + min(max(row, 0), height)) * self._row_size

    def _arguments(self, tiles: range, at: Locator) -> tuple[Address | int, ...]:
        """The first ones of both kernels, for tiles of one image: those of their walk, and of their `Image`."""
        layer, (image, top) = self._layer, self._patch(tiles.start)
        places = at(self._places.tensor) + tiles.start * self._places.row_size
        # A kernel that does not read the input is given any address.
        rows = at(layer.input) + self._input_offset(image, top) if layer.input in self.inputs else places
        shape = top, -layer.horizontal.before, layer.vertical.size, layer.horizontal.size, self._pixel_size
        walk = places, tiles.start % self._across, self._across, len(tiles)
        return *walk, rows, *shape, self._padding.address(image, at)

    def needs(self, tensor: Tensor, rows: range) -> range:
        if tensor is not self._layer.input:
            return range(tensor.nbytes)
        first, (image, top) = self._patch(self._tiles(rows)[0]), self._patch(self._tiles(rows)[-1])
        return range(self._input_offset(*first), self._input_offset(image, top + self._transform.patch))


class _PatchesStep(_TransformStep):
    banded, label = True, "Winograd, transform the input"

    def __init__(self, layer: ConvLayer, method: Method, target: Rows, context: Context) -> None:
        super().__init__(layer, method.transform, target, 1, context)
        self.inputs, self.outputs = (layer.input, *self._padding.tensors), (target.tensor,)
        narrow = 2 * self._pixel_size <= LINE <= context.isa.vector_size
        self._kernel = Patches(*self._geometry, method.dot.header, prefetches=narrow)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        count = self._down * self._across

        def calls(image: int, own: range) -> list[Call]:
            return [Call(self._kernel, self._arguments(range(image * count, self.rows)[own.start : own.stop], at))]

        return by_image(rows, count, calls)


class _OutputsStep(_TransformStep, EpilogueStep):
    """Its strips are as long as the products' tile, so that a band wastes none of those."""

    label = "Winograd, transform the products"

    def __init__(self, plan: LayerPlan, method: Method, products: _ProductsStep, context: Context) -> None:
        layer, dot = plan.layer, method.dot
        assert isinstance(layer, ConvLayer)
        super().__init__(layer, method.transform, products.target, products.strip, context)
        self.epilogue = epilogue = plan.epilogue(plan.result(context).layout, context)
        self._height = layer.height
        self.nodes, self.outputs = epilogue.nodes, (epilogue.result,)
        self.inputs, self.operands = (products.target.tensor, *epilogue.tensors), epilogue.tensors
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
            self.inputs += (layer.input,)

    def _first_row(self, tile: int) -> int:
        """Of its outputs, counted through the batch."""
        image, row = divmod(tile // self._across, self._down)
        return image * self._height + row * TILE

    def needs(self, tensor: Tensor, rows: range) -> range:
        tiles, height = self._tiles(rows), self._layer.batch * self._height
        if tensor is self._places.tensor:
            return range(tiles.start * self._places.row_size, tiles.stop * self._places.row_size)
        if tensor not in self.epilogue.tensors or tensor is self._layer.ranges:
            return super().needs(tensor, rows)
        first, last = self._first_row(tiles[0]), min(self._first_row(tiles[-1]) + TILE, height)
        own = range(first * self._extent(tensor) // height, last * self._extent(tensor) // height)
        if tensor is not self._layer.input:
            return own
        patches = super().needs(tensor, rows)  # the input is also an operand of a fused node
        return range(min(own.start, patches.start), max(own.stop, patches.stop))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        count, whole, rest = self._down * self._across, self._height // TILE * self._across, self._height % TILE

        def calls(image: int, own: range) -> Iterator[Call]:
            tiles = range(image * count, (image + 1) * count)
            for part, height in (
                (tiles[own.start : min(own.stop, whole)], TILE),
                (tiles[max(own.start, whole) : own.stop], rest),
            ):
                if part:
                    offset = self._first_row(part.start) * self.epilogue.layout.row
                    output = self.epilogue.arguments(at(self.outputs[0]), offset, at)
                    blocks = self._packed.entry(0, 0, at), self._packed.blocks
                    yield Call(replace(self._kernel, height=height), (*self._arguments(part, at), *blocks, *output))

        return by_image(self._tiles(rows), count, calls)


def lower(plan: LayerPlan, method: Method, context: Context) -> list[Step]:
    """`plan` is that of the direct method, whose input and epilogue this one shares."""
    layer = plan.layer
    assert isinstance(layer, ConvLayer)
    products = _ProductsStep(layer, method, context)
    outputs = _OutputsStep(plan, method, products, context)
    products.upcoming = *outputs.outputs, *outputs.operands, layer.input
    return [*products.packed.steps, _PatchesStep(layer, method, products.source, context), products, outputs]
