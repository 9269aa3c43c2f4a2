"""Where the values of a tile of pixels by vectors of channels go in memory, and the padding beside them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from litejit.codegen.dsl import Ptr, Type, Vec, boolean, concat, u32
from litejit.codegen.dsl.symbolic import Symbolic, terms
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved, RowLayout
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_above, round_up


@frozen
class Cell:
    """One vector of channels of one pixel."""

    pixel: int | None  # in the tile; None for the padding that completes a group
    vector: int
    offset: int  # of its first lane, in elements
    count: int  # of lanes that are stored


def cells(layout: RowLayout, width: int, counts: Sequence[int], lanes: int, height: int = 1) -> list[Cell]:
    """The cells of a tile that starts on a group, in the order of their offsets; `counts` has each vector's lanes."""
    found = [
        Cell(row * width + x if x < width else None, vector, row * layout.row + layout.offset(x, vector, lanes), count)
        for row in range(height)
        for x in range(round_up(width, layout.group))
        for vector, count in enumerate(counts)
    ]
    return sorted(found, key=lambda cell: terms(cell.offset))


class _Run(NamedTuple):
    """Elements of a vector that lie together in memory."""

    offset: int
    first: int
    length: int
    stored: int  # the same, or a symbolic size that is no greater


class Scatter:
    """Moves the lanes of a few cells, held in one vector, to and from their places with as few accesses as can be."""

    def __init__(
        self, group: Sequence[Cell], stride: int, lanes: int, order: Sequence[int], in_words: bool = False
    ) -> None:
        """`order` says which lane, counted through the cells, each element is; lanes lie `stride` apart in memory.

        With `in_words`, four bytes move as one word, since LLVM would take a vector of them apart.
        """
        # A symbolic count is that of a pixel's last cell, which then ends a run, and is placed as a whole vector.
        counts = [lanes if isinstance(cell.count, Symbolic) else cell.count for cell in group]
        elements = sorted(
            (multiple, offset + lane * stride, number, lane)
            for number, (multiple, offset) in enumerate(terms(cell.offset) for cell in group)
            for lane in range(counts[number])
        )
        places = {source: position for position, source in enumerate(order)}
        self._size, self._in_words = len(order), in_words
        self._positions = [places[number * lanes + lane] for _, _, number, lane in elements]
        self._padding = [group[number].pixel is None for _, _, number, _ in elements]
        self.has_padding = any(self._padding)
        self._runs: list[_Run] = []
        for _, run in groupby(enumerate(elements), key=lambda item: (item[1][0], item[1][1] - item[0])):
            (first, (_, _, head, lane)), *rest = run
            tail = rest[-1][1][2] if rest else head
            length, spare = 1 + len(rest), counts[tail] - group[tail].count
            self._runs.append(_Run(group[head].offset + lane * stride, first, length, length - spare))

    def arrange(self, values: Vec) -> Vec:
        """The elements in the order of memory, which is the order that the other methods use."""
        spare = sorted(set(range(self._size)) - set(self._positions))
        return values.shuffle(self._positions + spare)

    def pad(self, values: Vec, padding: Vec) -> Vec:
        mask = self._padding + [False] * (self._size - len(self._padding))
        return values.k.vector(boolean, mask).select(padding, values)

    def load(self, base: Ptr, type: Type) -> Vec:
        unit, runs = self._in_units(type)
        parts = [(base + x.offset).load(unit, power_above(x.length), x.stored).part(0, x.length) for x in runs]
        return concat(parts).part(0, self._size * type.size // unit.size).view(type)

    def store(self, base: Ptr, values: Vec) -> None:
        unit, runs = self._in_units(values.type)
        for offset, first, length, stored in runs:
            (base + offset).store(values.view(unit).part(first, power_above(length)), stored)

    def _in_units(self, type: Type) -> tuple[Type, list[_Run]]:
        """The type in which to move the runs, and the runs in units of it, with their offsets in bytes."""
        whole = self._in_words and type.size == 1 and all(run.stored % 4 == 0 for run in self._runs)
        unit = u32 if whole and any(run.stored % 8 for run in self._runs) else type
        share = unit.size // type.size
        return unit, [_Run(offset * type.size, *(count // share for count in rest)) for offset, *rest in self._runs]


def fill(target: Ptr, count: int | Vec, padding: Vec) -> None:
    """Store `count` elements from a vector that has the same value in every lane."""
    for start, part in vectors(target.k, count, len(padding)):
        (target + start * padding.type.size).store(padding, part)


def pad_plane(plane: Ptr, layout: Interleaved, padding: Vec) -> None:
    """Fill the groups on both sides that hold no pixel."""
    end = (layout.left + round_up(layout.width, layout.group)) * layout.lanes
    fill(plane, layout.left * layout.lanes, padding)
    fill(plane + end * layout.type.size, layout.plane - end, padding)
