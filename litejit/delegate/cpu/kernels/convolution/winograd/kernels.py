"""The kernels on both sides of the products. Between them a tile is its places, each with all its channels.

Both take `count` tiles, from the column `first` of a row of `across` tiles on through the following rows. The input's
width and strides are arguments too, so that layers of one depth share the code of its transform, which is long.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self

from litejit.codegen.dsl import Function, Ptr, Sizes, Type, Var, Vec, f32, i16, i32, maximum, u64
from litejit.codegen.dsl.symbolic import terms
from litejit.codegen.isa import Isa, Sums
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TILE, Transform
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.inner_product import store_group_headers
from litejit.delegate.cpu.kernels.matmul.packed import Block, TableFormat
from litejit.delegate.cpu.kernels.matmul.tile_store import cells
from litejit.delegate.cpu.steps import Kernel
from litejit.delegate.formulas.storage import restore
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below

AHEAD = 9  # cache lines; tuned on a Zen 5


class Tile(NamedTuple):
    places: Ptr
    row: Vec
    column: Vec


class Pixels(NamedTuple):
    """An address, and the bytes from row to row and from pixel to pixel."""

    start: Ptr
    row: Vec
    pixel: Vec

    def at(self, y: int | Vec, x: int | Vec) -> Ptr:
        return self.start + y * self.row + x * self.pixel


class Image:
    """A kernel's view of the input, which lies as any tensor does, with no padding. It takes seven arguments."""

    def __init__(self, k: Function, isa: Isa, kernel: _TileKernel) -> None:
        rows, (self._top, self._left, self._height, self._width, pixel) = k.pointer(), (k.integer() for _ in range(5))
        self._pixels, padding = Pixels(rows, self._width * pixel, pixel), k.pointer()
        self._isa, self._type, self._transform = isa, kernel.stored, kernel.transform
        stored, self._padding = self._type, k.stack(isa.vector_size)
        zero = restore(padding.load(i32).to(isa.byte), stored) if self._transform.integer else k.constant(stored, 0)
        self._padding.store(zero.splat(isa.vector_size // stored.size))

    def corner(self, tile: Tile) -> tuple[Vec, Vec]:
        """The row and the column at which a tile's patch starts."""
        step = TILE * self._transform.stride
        return tile.row * step + self._top, tile.column * step + self._left

    def holds(self, row: Vec, column: Vec) -> Vec:
        return (row.to(u64) < self._height.to(u64)) & (column.to(u64) < self._width.to(u64))

    def onward(self, row: Vec, column: Vec, channel: Vec) -> Pixels:
        """The pixels that are counted from this one."""
        start = self._pixels.at(row - maximum(self._top, 0), column) + channel * self._type.size
        return self._pixels._replace(start=start.opaque())  # which halves LLVM's time

    def padded(self, place: Ptr, inside: Vec) -> Ptr:
        """Where the place is not `inside`, a vector of the padding."""
        return Ptr.at(inside.select(place.address, self._padding.address))

    def load(self, place: Ptr, lanes: int | None) -> Vec:
        values = place.load(self._type, lanes)
        return restore(values, self._isa.byte).to(i16) if self._transform.integer else self._isa.convert(values, f32)


@frozen
class _TileKernel(Kernel):
    transform: Transform
    stored: Type  # of the input
    depth: int
    tile_size: int  # bytes from one tile's places to the next one's

    def generalized(self, size: Sizes, isa: Isa) -> Self:
        return replace(self, depth=size(self.depth, self._lanes(isa)), tile_size=size(self.tile_size))

    def _lanes(self, isa: Isa) -> int:
        """The input's channels that are transformed at once."""
        _, least = terms(self.depth)
        return power_below(min(isa.vector_size // (2 if self.transform.integer else 4), least))

    @contextmanager
    def _tiles(self, places: Ptr, first: Vec, across: Vec, count: Vec) -> Iterator[Tile]:
        # If the column were found by a division, LLVM would keep a counter in memory for each address of a patch.
        row, column = Var(first.like(0)), Var(first)
        with places.k.loop(count) as number:
            yield Tile(places + number * self.tile_size, row.value, column.value)
            more = column.value + 1 < across
            row.value, column.value = more.select(row.value, row.value + 1), more.select(column.value + 1, 0)


@frozen
class Patches(_TileKernel):
    """Bᵀ patch B, which for integers takes 16 bits."""

    header: int  # bytes before the places, for the inner product
    prefetches: bool  # for pixels of half a cache line or less, which it passes over too quickly for the CPU to do so

    def emit(self, k: Function, isa: Isa) -> None:
        walk, image = self._tiles(k.pointer(), k.integer(), k.integer(), k.integer()), Image(k, isa, self)
        transform, depth, last = self.transform, self.depth, self.transform.patch - 1
        size, lanes = 2 if transform.integer else 4, self._lanes(isa)

        def patch(tile: Tile, top: Vec, left: Vec, edge: bool) -> None:
            first, side = image.onward(top, left, k.index(0)), range(transform.patch)
            columns = [x * first.pixel for x in side]
            with tiles(k, depth, lanes) as channel:
                pixels = first._replace(start=(first.start + channel * self.stored.size).opaque())
                rows = [pixels.at(y, 0).opaque() for y in side]
                places = (tile.places + channel * size).opaque() + self.header
                if self.prefetches and not edge:
                    for row, line in product(rows, range(TILE * transform.stride // 2)):
                        (row + (AHEAD + line) * LINE).prefetch(level=1)

                def load(y: int, x: int) -> Vec:
                    place = rows[y] + columns[x]
                    return image.load(image.padded(place, image.holds(top + y, left + x)) if edge else place, lanes)

                for y, values in enumerate(transform.both_ways(transform.forward, load)):
                    for x, value in enumerate(values):
                        (places + (y * transform.patch + x) * depth * size).store(value)

        with walk as tile:
            top, left = image.corner(tile)
            whole = image.holds(top, left) & image.holds(top + last, left + last)
            with k.when(whole):
                patch(tile, top, left, edge=False)
            with k.when(~whole):
                patch(tile, top, left, edge=True)
            if self.header:
                store_group_headers(isa, tile.places, tile.places + self.header, transform.places, depth)


@frozen
class Outputs(_TileKernel):
    """Aᵀ products A, and the layer's epilogue, for tiles that are `height` pixels high. A block is one vector."""

    height: int
    table: TableFormat
    epilogue: Epilogue

    def emit(self, k: Function, isa: Isa) -> None:
        walk, image = self._tiles(k.pointer(), k.integer(), k.integer(), k.integer()), Image(k, isa, self)
        table, blocks = k.pointer(), k.integer()
        writer, layout = EpilogueWriter(k, isa, self.epilogue, 1), self.epilogue.layout

        def write(tile: Tile, width: int) -> None:
            offset = (tile.row * layout.row + tile.column * layout.stride) * TILE
            stored = cells(layout, width, [min(isa.lanes, layout.channels)], isa.lanes, self.height)
            add_sums = self._summing(image, tile, width)
            with k.loop(blocks) as number:
                block = Block(table, number, self.table, isa)
                sums = writer.start(block, self.height * width, i32 if self.transform.integer else f32)
                add_sums(block, sums)
                writer.write(block, sums, stored, offset + block.output)

        whole, rest = divmod(layout.width, TILE)
        with walk as tile:
            if whole and rest:
                with k.when(tile.column < whole):
                    write(tile, TILE)
                with k.when(tile.column >= whole):
                    write(tile, rest)
            else:
                write(tile, rest or TILE)

    def generalized(self, size: Sizes, isa: Isa) -> Self:
        return replace(super().generalized(size, isa), epilogue=self.epilogue.generalized(size, isa.lanes))

    @abstractmethod
    def _summing(self, image: Image, tile: Tile, width: int) -> Callable[[Block, Sums], None]:
        """Gives the function that adds a block's sums, pixel by pixel, to their starts."""
