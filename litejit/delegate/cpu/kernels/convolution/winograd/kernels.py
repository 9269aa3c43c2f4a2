"""The kernels on both sides of the products. Between them a tile is its places, each with all its channels.

Both take `count` tiles, from the column `first` of a row of tiles on through the following rows.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from litejit.codegen.dsl import Function, Ptr, Vec, f32, i16, i64, u64
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TILE, Transform
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.packed import Block, TableFormat
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.sizes import power_below


class Tile(NamedTuple):
    """Where one lies."""

    patch: Ptr  # its inputs, in the padded rows
    places: Ptr
    row: Vec
    column: Vec


@dataclass(frozen=True)
class _TileKernel(Kernel):
    transform: Transform
    source: Plain  # the padded rows
    across: int  # tiles in a row
    tile_size: int  # bytes from one tile's places to the next one's

    @property
    def _pixel_size(self) -> int:
        return self.source.channels * self.source.type.size

    @property
    def _row_size(self) -> int:
        return self.source.row * self.source.type.size

    @contextmanager
    def _tiles(self, source: Ptr, places: Ptr, first: Vec, count: Vec) -> Iterator[Tile]:
        with source.k.loop(count) as number:
            index = (first + number).to(u64)
            row, column = (index // self.across).to(i64), (index % self.across).to(i64)
            patch = source + (row * self._row_size + column * self._pixel_size) * (TILE * self.transform.stride)
            yield Tile(patch, places + number * self.tile_size, row, column)


@dataclass(frozen=True)
class Patches(_TileKernel):
    """Bᵀ patch B. Integers are at most 255 in magnitude, so theirs is at most 25,500, and takes 16 bits."""

    def emit(self, k: Function, isa: Isa) -> None:
        transform, depth, stored = self.transform, self.source.channels, self.source.type
        type = i16 if transform.integer else f32
        lanes = min(isa.vector_size // type.size, power_below(depth))
        with self._tiles(k.pointer(), k.pointer(), k.integer(), k.integer()) as tile, tiles(k, depth, lanes) as channel:
            patch, places = tile.patch + channel * stored.size, tile.places + channel * type.size

            def load(y: int, x: int) -> Vec:
                return (patch + y * self._row_size + x * self._pixel_size).load(stored, lanes).to(type)

            for y, values in enumerate(transform.both_ways(transform.forward, load)):
                for x, value in enumerate(values):
                    (places + (y * transform.patch + x) * depth * type.size).store(value)


@dataclass(frozen=True)
class Outputs(_TileKernel):
    """Aᵀ products A, and the layer's epilogue, for tiles that are `height` pixels high. A block is one vector."""

    height: int
    table: TableFormat
    epilogue: Epilogue

    def emit(self, k: Function, isa: Isa) -> None:
        walk = self._tiles(k.pointer(), k.pointer(), k.integer(), k.integer())
        table, blocks = k.pointer(), k.integer()
        writer, layout = EpilogueWriter(k, isa, self.epilogue, 1), self.epilogue.layout

        def write(tile: Tile, width: int) -> None:
            offset = (tile.row * layout.row + tile.column * layout.channels) * TILE
            self._write(writer, tile, width, self._blocks(table, blocks), offset)

        whole, rest = divmod(layout.width, TILE)
        with walk as tile:
            if whole and rest:
                with k.when(tile.column < whole):
                    write(tile, TILE)
                with k.when(tile.column >= whole):
                    write(tile, rest)
            else:
                write(tile, rest or TILE)

    def _blocks(self, table: Ptr, count: Vec) -> Iterator[Block]:
        with table.k.loop(count) as number:
            yield Block(table, number, self.table)

    @abstractmethod
    def _write(self, writer: EpilogueWriter, tile: Tile, width: int, blocks: Iterator[Block], offset: Vec) -> None:
        """All channels of a tile whose first output is `offset` elements on. Iterating `blocks` makes their loop."""
