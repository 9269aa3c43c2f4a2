"""The kernels that carry out a move: one loop nest around a run of bytes, a square tile or a woven tile."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Vec, u8, u16, u32, u64
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.views import Axis
from litejit.delegate.cpu.kernels.loops import Nest, tiles
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, power_below

UNITS = {type.size: type for type in (u8, u16, u32, u64)}

Convert = Callable[[Vec], Vec]
Body = Callable[[Ptr, Ptr], None]


class Change(Enum):
    """What happens to each byte on its way."""

    NONE = 0
    FLIP = 1  # between signed and unsigned storage
    TABLE = 2

    def apply(self, isa: Isa, value: Vec, table: Ptr | None = None) -> Vec:
        if self is Change.NONE:
            return value
        raw = value.view(u8)
        if self is Change.FLIP:
            return (raw ^ 0x80).view(value.type)
        assert table is not None
        whole = raw.shuffle(lane % len(raw) for lane in range(isa.vector_size))
        return isa.lookup(table, whole).part(0, len(raw)).view(value.type)


class Tile(ABC):
    @abstractmethod
    def prepare(self, k: Function, convert: Convert) -> Body:
        """Take any arguments of its own, and give what moves one tile from a source to a target."""


@frozen
class Copy(Kernel):
    widths: tuple[int, ...]  # how many items of each axis a tile spans
    tile: Tile
    change: Change

    def emit(self, k: Function, isa: Isa) -> None:
        self.move(k, isa, k.pointer(), k.pointer())

    def move(self, k: Function, isa: Isa, source: Ptr, target: Ptr) -> None:
        """Take the arguments that follow the two addresses, and copy."""
        table = k.pointer() if self.change is Change.TABLE else None
        nest = Nest(k, self.widths)
        body = self.tile.prepare(k, lambda value: self.change.apply(isa, value, table))
        with nest.walk(source, target) as places:
            body(*places)


@frozen
class CopyIfApart(Kernel):
    """A copy between an input and an output, which the caller may have bound to one array."""

    copy: Copy

    def emit(self, k: Function, isa: Isa) -> None:
        source, target = k.pointer(), k.pointer()
        with k.when(source.address.equals(target.address)):
            k.leave(0)
        self.copy.move(k, isa, source, target)


@frozen
class Run(Tile):
    """Consecutive bytes, whose number is an argument: copied, or filled with one element of the source."""

    width: int  # bytes moved at once
    pieces: int | None  # of that width, or None for more than `UNROLLED`
    element: Type | None = None  # what to fill with

    UNROLLED = 4

    @classmethod
    def of(cls, size: int, isa: Isa, element: Type | None = None) -> Run:
        width = min(power_below(size), isa.vector_size)
        return cls(width, pieces if (pieces := ceil_div(size, width)) <= cls.UNROLLED else None, element)

    def prepare(self, k: Function, convert: Convert) -> Body:
        size, width, element = k.integer(), self.width, self.element

        def body(source: Ptr, target: Ptr) -> None:
            filler = None if element is None else convert(source.load(element).splat(width // element.size))

            def move(offsets: Sequence[int | Vec], start: int | Vec = 0) -> None:
                for offset in offsets:
                    value = convert((source + start + offset).load(u8, width)) if filler is None else filler
                    (target + start + offset).store(value)

            if self.pieces is None:
                with tiles(k, size, self.UNROLLED * width) as start:
                    move(range(0, self.UNROLLED * width, width), start)
            else:
                move([*range(0, (self.pieces - 1) * width, width), size - width if self.pieces > 1 else 0])

        return body


@frozen
class Square(Tile):
    """`blocks` squares that lie side by side in the source's rows, each transposed within its own part of a vector."""

    element: Type
    side: int
    blocks: int
    prefetch: bool  # the rows are too many streams for the CPU to follow by itself

    def prepare(self, k: Function, convert: Convert) -> Body:
        source_stride, target_stride = k.integer(), k.integer()
        target_ahead = target_stride * (LINE // self.element.size)  # where the next line of each source row goes
        side, half, lanes = self.side, self.side // 2, self.side * self.blocks
        zips = [
            [block + start + i + other for block in range(0, lanes, side) for i in range(half) for other in (0, lanes)]
            for start in (0, half)
        ]

        def body(source: Ptr, target: Ptr) -> None:
            rows = []
            for _ in range(side):
                rows.append(convert(source.load(self.element, lanes)))
                if self.prefetch:
                    (source + LINE).prefetch()
                source += source_stride
            for _ in range(half.bit_length()):  # each perfect shuffle turns one bit of the row into one of the column
                rows = [a.shuffle(picks, b) for a, b in zip(rows[:half], rows[half:], strict=True) for picks in zips]
            for block in range(self.blocks):
                for row in rows:
                    target.store(row.part(block * side, side))
                    if self.prefetch:
                        (target + target_ahead).prefetch()
                    target += target_stride

        return body


@frozen
class Weave(Tile):
    """Any small pattern, such as three planes into pixels: whole vectors are read, shuffled together and written."""

    unit: Type
    lanes: int
    axes: tuple[Axis, ...]  # in units; the target's runs are whole vectors

    @cached_property
    def _offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """In the source and in the target, as [vectors, lanes]."""
        counts, *strides = zip(*self.axes, strict=True)
        source, target = np.array(strides) @ np.indices(counts).reshape(len(counts), -1)
        return source.reshape(-1, self.lanes), target.reshape(-1, self.lanes)

    @cached_property
    def _loads(self) -> tuple[int, np.ndarray]:
        """The lanes of each load and where they start: all that the tile needs, and nothing beyond its two ends."""
        wanted = np.unique(self._offsets[0]).tolist()
        lanes = min(self.lanes, power_below(wanted[-1] - wanted[0] + 1))
        starts = [wanted[0]]
        for offset in wanted:
            if offset >= starts[-1] + lanes:
                starts.append(min(offset, wanted[-1] + 1 - lanes))
        return lanes, np.array(starts)

    @cached_property
    def shuffles(self) -> int:
        return sum(len(np.unique(row)) for row in np.searchsorted(self._loads[1], self._offsets[0], "right"))

    def prepare(self, k: Function, convert: Convert) -> Body:
        (sources, targets), (lanes, starts), size = self._offsets, self._loads, self.unit.size
        numbers = np.searchsorted(starts, sources, "right") - 1

        def body(source: Ptr, target: Ptr) -> None:
            loaded = [(source + start * size).load(self.unit, lanes).part(0, self.lanes) for start in starts]
            for vectors, places, offset in zip(numbers, sources - starts[numbers], targets[:, 0], strict=True):
                (target + offset * size).store(convert(_pick(loaded, vectors.tolist(), places.tolist())))

        return body


def _pick(loaded: Sequence[Vec], vectors: Sequence[int], places: Sequence[int]) -> Vec:
    """Lane i of the result is lane places[i] of loaded[vectors[i]]."""
    lanes_from: dict[int, list[int]] = defaultdict(list)
    for lane, vector in enumerate(vectors):
        lanes_from[vector].append(lane)
    result, count = loaded[vectors[0]], len(vectors)
    picks: list[int | None] = [place if v == vectors[0] else None for v, place in zip(vectors, places, strict=True)]
    for vector, lanes in list(lanes_from.items())[1:]:
        for lane in lanes:
            picks[lane] = count + places[lane]
        result = result.shuffle(picks, loaded[vector])
        picks = [None if pick is None else lane for lane, pick in enumerate(picks)]
    return result.shuffle(picks) if len(lanes_from) == 1 else result
