"""Where the values of a tile of pixels by vectors of channels go in memory, and the padding beside them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from litejit.codegen.dsl import Ptr, Type, Vec, boolean, concat, u32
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
    return sorted(found, key=lambda cell: cell.offset)


class Scatter:
    """Moves the lanes of a few cells, held in one vector, to and from their places with as few accesses as can be."""

    def __init__(
        self, group: Sequence[Cell], stride: int, lanes: int, order: Sequence[int], in_words: bool = False
    ) -> None:
        """`order` says which lane, counted through the cells, each element is; lanes lie `stride` apart in memory.

        With `in_words`, four bytes move as one word, since LLVM would take a vector of them apart.
        """
        elements = sorted(
            (cell.offset + source % lanes * stride, position, cell.pixel is None)
            for position, source in enumerate(order)
            if source // lanes < len(group) and source % lanes < (cell := group[source // lanes]).count
        )
        self._size, self._in_words = len(order), in_words
        self._positions = [position for _, position, _ in elements]
        self._padding = [padding for _, _, padding in elements]
        self.has_padding = any(self._padding)
        self._runs = []  # (offset, first element, count)
        for shift, run in groupby(range(len(elements)), key=lambda index: elements[index][0] - index):
            indices = list(run)
            self._runs.append((shift + indices[0], indices[0], len(indices)))

    def arrange(self, values: Vec) -> Vec:
        """The elements in the order of memory, which is the order that the other methods use."""
        spare = sorted(set(range(self._size)) - set(self._positions))
        return values.shuffle(self._positions + spare)

    def pad(self, values: Vec, padding: Vec) -> Vec:
        mask = self._padding + [False] * (self._size - len(self._padding))
        return values.k.vector(boolean, mask).select(padding, values)

    def load(self, base: Ptr, type: Type) -> Vec:
        unit, runs = self._in_units(type)
        parts = [(base + offset).load(unit, power_above(count), count).part(0, count) for offset, _, count in runs]
        return concat(parts).part(0, self._size * type.size // unit.size).view(type)

    def store(self, base: Ptr, values: Vec) -> None:
        unit, runs = self._in_units(values.type)
        for offset, first, count in runs:
            (base + offset).store(values.view(unit).part(first, power_above(count)), count)

    def _in_units(self, type: Type) -> tuple[Type, list[tuple[int, int, int]]]:
        """The type in which to move the runs, and each one's offset in bytes, first unit and count of units."""
        whole = self._in_words and type.size == 1 and all(count % 4 == 0 for *_, count in self._runs)
        unit = u32 if whole and any(count % 8 for *_, count in self._runs) else type
        share = unit.size // type.size
        return unit, [(offset * type.size, first // share, count // share) for offset, first, count in self._runs]


def fill(target: Ptr, count: int, padding: Vec) -> None:
    """Store `count` elements from a vector that has the same value in every lane."""
    size = padding.type.size
    whole = count - count % len(padding)
    if whole:
        with target.k.loop(whole * size, step=len(padding) * size) as offset:
            (target + offset).store(padding)
    if count > whole:
        (target + whole * size).store(padding, count - whole)


def pad_plane(plane: Ptr, layout: Interleaved, padding: Vec) -> None:
    """Fill the groups on both sides that hold no pixel."""
    end = (layout.left + round_up(layout.width, layout.group)) * layout.lanes
    fill(plane, layout.left * layout.lanes, padding)
    fill(plane + end * layout.type.size, layout.plane - end, padding)
