"""The choice of a tile for a box."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from litejit.codegen.isa import Isa
from litejit.delegate.common.views import Axis
from litejit.delegate.cpu.kernels.loops import ONCE, flatten
from litejit.delegate.cpu.kernels.movement.copy import UNITS, Run, Square, Tile, Weave
from litejit.graph.sizes import power_below, round_up

LONG_RUN = 16  # bytes from which plain copies keep up with memory
SHORT_AXIS = 8  # a woven tile takes such axes whole
MOST_SHUFFLES = 64  # in a woven tile


class Tiling(NamedTuple):
    tile: Tile
    widths: tuple[int, ...]
    arguments: list[int]
    cycles: float  # for each byte


@lru_cache(maxsize=4096)
def choose(axes: tuple[Axis, ...], isa: Isa) -> Tiling:
    """The cheapest way to walk a box with these axes."""
    outer, run = (axes[:-1], axes[-1].count) if axes and axes[-1][1:] == (1, 1) else (axes, 1)
    options = [_runs(outer, run, isa)]
    if outer and run < LONG_RUN and outer[-1].target == run:
        options += filter(None, [_squares(outer, run, isa), _woven(outer, run, isa)])
    return min(options, key=lambda option: option.cycles)


def _tiling(tile: Tile, loops: Sequence[tuple[Axis, int]], arguments: list[int], cycles: float) -> Tiling:
    padded = [(ONCE, 1)] * (2 - len(loops)) + list(loops)  # so that the common depths share a kernel
    axes, widths = zip(*padded, strict=True)
    return Tiling(tile, widths, [*flatten(axes), *arguments], cycles)


def _runs(outer: Sequence[Axis], run: int, isa: Isa) -> Tiling:
    element = UNITS.get(run) if outer and outer[-1][1:] == (0, run) else None
    if element:
        outer, run = outer[:-1], run * outer[-1].count
    tile = Run.of(run, isa, element)
    return _tiling(tile, [(axis, 1) for axis in outer], [run], (1 + run / tile.width) / run)


def _squares(outer: Sequence[Axis], run: int, isa: Isa) -> Tiling | None:
    *others, down = outer
    across = next((axis for axis in others if axis.source == run), None)
    if across is None or run not in UNITS:
        return None
    # Shuffles of narrow elements are quick only within 16 bytes.
    most = (isa.vector_size if run >= 4 else 16) // run
    side = min(most, power_below(down.count), power_below(across.count))
    lanes = min(isa.vector_size // run, power_below(across.count)) if side * run >= 16 else side
    others.remove(across)
    pair = [(across, lanes), (down, side)]
    overlap = math.prod(round_up(axis.count, width) / axis.count for axis, width in pair)
    cycles = overlap * (1 + side * side.bit_length() + lanes) / (side * lanes * run)
    both_sides = 2 * run * math.prod(axis.count for axis in outer)
    tile = Square(UNITS[run], side, lanes // side, prefetch=both_sides > isa.caches.l2)
    strides = [down.source, across.target]
    return _tiling(tile, [*((axis, 1) for axis in others), *pair], strides, cycles)


def _woven(outer: Sequence[Axis], run: int, isa: Isa) -> Tiling | None:
    """A vector's worth of the innermost long axis, with the short axes that lie within it on either side."""
    position = max((at for at, axis in enumerate(outer) if axis.count > SHORT_AXIS), default=None)
    if position is None or any(a.target != b.count * b.target for a, b in pairwise(outer[position:])):
        return None
    long = outer[position]
    planes = [axis for axis in outer[:position] if axis.count <= SHORT_AXIS and 0 < axis.source < abs(long.source)]
    unit = math.gcd(run, 8, *(stride for axis in outer for stride in axis[1:]))
    lanes = min(isa.vector_size // unit, power_below(long.count))
    inside = [*planes, long._replace(count=lanes), *outer[position + 1 :]]
    size = run * math.prod(axis.count for axis in inside)
    if size > MOST_SHUFFLES * lanes * unit:
        return None
    in_units = (Axis(count, source // unit, target // unit) for count, source, target in inside)
    tile = Weave(UNITS[unit], lanes, (*in_units, Axis(run // unit, 1, 1)))
    if tile.shuffles > MOST_SHUFFLES:
        return None
    loops = [(axis, 1) for axis in outer[:position] if axis not in planes]
    return _tiling(tile, [*loops, (long, lanes)], [], (1 + 2 * tile.shuffles) / size)
