"""Quantizing rows of floats as they arrive, as `ops.hybrid` does, for dynamic-range layers and LSTMs."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Vec, concat, f32, f64, i8, i16, i32, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.extremes import TYPES, Extremes
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.reduction.batches import reduce_each
from litejit.delegate.cpu.steps import Kernel
from litejit.delegate.formulas import maths
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_above

DEEPEST = 2**31 // (255 * 128)  # products that a 32-bit sum holds
PIECE = 8192  # values of an image whose extremes are found together
GROUP = 4  # vectors of floats that make one of bytes
# Adding a float's negative to this leaves the nearest integer in the low half of the bits, as `Isa.narrow` takes it.
_ROUNDER = -1.5 * 2**23


@frozen
class QuantizeRows(Kernel):
    """Also writes each row's scale, and the stored value that stands for zero, which in 16 bits is 0."""

    source: Type
    target: Type
    asymmetric: bool
    length: int | None = None  # of short rows, which are then written out; otherwise it is the last argument

    def emit(self, k: Function, isa: Isa) -> None:
        """Rows go in groups of one for each lane, so that short ones share the work of finding their scales.

        That work is one long chain of instructions, so short rows are quantized a group later, while it runs.
        """
        source, target, ranges, rows = k.pointer(), k.pointer(), k.pointer(), k.integer()
        length, lanes, size = self.length or k.integer(), isa.lanes, 4 * isa.lanes
        extremes, factors = [k.stack(lanes * size) for _ in TYPES], k.stack(4 * size)
        offsets, lag = range(0, lanes * size, size), lanes if self.length else 0
        for table, offset in product(extremes, offsets):
            (table + offset).store(k.constant(f32, 0, lanes))
        with k.loop(rows + lag, step=lanes) as first:
            count = minimum(rows - first, lanes)
            with k.when(count > 0):
                with k.loop(count) as row:
                    x = source + (first + row) * length * self.source.size
                    for table, extreme in zip(extremes, _extremes(isa, x, self.source, length), strict=True):
                        (table + row * size).store(extreme)
                low, high = (
                    reduce_each([(table + offset).load(type, lanes) for offset in offsets], maximum)
                    for table, type in zip(extremes, TYPES, strict=True)
                )
                parameters = _parameters(low, high, self.asymmetric)
                _store_parameters(ranges + first * 8, factors + (first & lanes) * 8, self.target, parameters, count)
            with k.loop(minimum(first - lag + lanes, rows), start=maximum(first - lag, 0)) as row:
                x, y = source + row * length * self.source.size, target + row * length * self.target.size
                QuantizeRun(self.source, self.target).run(isa, x, y, factors + (row & 2 * lanes - 1) * 8, length)

    def row(self, isa: Isa, x: Ptr, y: Ptr, stored_range: Ptr, length: Vec) -> None:
        factors, parameters = x.k.stack(8), _row_parameters(isa, x, self.source, length, self.asymmetric)
        _store_parameters(stored_range, factors, self.target, parameters)
        QuantizeRun(self.source, self.target).run(isa, x, y, factors, length)


@frozen
class PieceExtremes(Kernel):
    """For `count` pieces of an image, two vectors of floats with the same range. The last piece overlaps another."""

    source: Type

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, first, count, length = k.pointer(), k.pointer(), k.integer(), k.integer(), k.integer()
        with k.loop(count) as number:
            x = source + minimum((first + number) * PIECE, length - PIECE) * self.source.size
            (target + number * (2 * isa.vector_size)).store(
                concat([extreme.view(f32) for extreme in _extremes(isa, x, self.source, PIECE)])
            )


@frozen
class ImageRanges(Kernel):
    """From the extremes of an image's pieces: its range as `QuantizeRows` writes it, and `QuantizeRun`'s factors."""

    target: Type

    def emit(self, k: Function, isa: Isa) -> None:
        extremes, stored_range, factors, length = k.pointer(), k.pointer(), k.pointer(), k.integer()
        _store_parameters(stored_range, factors, self.target, _row_parameters(isa, extremes, f32, length, True))


@frozen
class QuantizeRun(Kernel):
    """Values whose two factors are known: the inverse of the scale, and `_ROUNDER` with the zero point, negated."""

    source: Type
    target: Type

    def emit(self, k: Function, isa: Isa) -> None:
        self.run(isa, k.pointer(), k.pointer(), k.pointer(), k.integer())

    def run(self, isa: Isa, x: Ptr, y: Ptr, factors: Ptr, length: int | Vec) -> None:
        negated, rounder = ((factors + offset).load(f32).splat(isa.lanes) for offset in (0, 4))
        for start, count, values in _groups(isa, x, self.source, length):
            # Setting the last bit moves a tie away from zero, and takes no other value onto or past one.
            rounded = [(((value * negated).view(i32) | 1).view(f32) + rounder).view(i32) for value in values]
            narrow, order = isa.narrow((rounded * GROUP)[:GROUP])
            levels = narrow.shuffle(np.argsort(order)[: power_above(len(values)) * isa.lanes].tolist())
            stored = levels.to(i16) - rounder.view(i16).lane(0) if self.target is i16 else levels
            (y + start * self.target.size).store(stored ^ 128 if self.target is i8 else stored, count)


def _store_parameters(
    ranges: Ptr, factors: Ptr, target: Type, parameters: tuple[Vec, Vec, Vec], count: Vec | None = None
) -> None:
    """Two words in each place for each lane, but in `ranges` only for the first `count`."""
    scale, inverse, zero = (value if value.lanes else value.splat(1) for value in parameters)
    picks = [half + lane for lane in range(len(zero)) for half in (0, len(zero))]
    stored_zero = zero.like(0) if target is i16 else zero + (0 if target.signed else 128)
    ranges.store(scale.view(i32).shuffle(picks, stored_zero), None if count is None else 2 * count)
    factors.store((-inverse).shuffle(picks, _ROUNDER - (zero + 128).to(f32)))


def _row_parameters(isa: Isa, row: Ptr, source: Type, length: Vec, asymmetric: bool) -> tuple[Vec, Vec, Vec]:
    low, high = (extreme.reduce(maximum) for extreme in _extremes(isa, row, source, length))
    return _parameters(low, high, asymmetric)


def _parameters(low: Vec, high: Vec, asymmetric: bool) -> tuple[Vec, Vec, Vec]:
    """From the extremes' bits: the scale, which is NaN unless both are finite, its inverse and the zero point."""
    low, high = low.view(f32), high.view(f32)
    scale, inverse, zero = _asymmetric(low, high) if asymmetric else _symmetric(low, high)
    return scale + (low * 0 + high * 0), inverse, zero


def _groups(
    isa: Isa, row: Ptr, type: Type, length: int | Vec
) -> Iterator[tuple[int | Vec, int | Vec | None, list[Vec]]]:
    """Loops over whole groups of vectors, and then the rest. Yields the start, any count, and the values."""

    def load(start: int | Vec, count: int | Vec | None = None) -> Vec:
        return isa.convert((row + start * type.size).load(type, isa.lanes, count), f32)

    k, whole = row.k, length & -(GROUP * isa.lanes)
    if isinstance(whole, Vec) or whole:
        with k.loop(whole, step=GROUP * isa.lanes) as start:
            yield start, None, [load(start + vector * isa.lanes) for vector in range(GROUP)]
    if not isinstance(rest := length - whole, int):
        for offset, count in vectors(k, rest, isa.lanes):
            yield whole + offset, count, [load(whole + offset, count)]
    elif rest:
        yield whole, rest, [load(whole + offset, rest - offset) for offset in range(0, rest, isa.lanes)]


def _extremes(isa: Isa, row: Ptr, source: Type, length: int | Vec) -> list[Vec]:
    """By lane, the bits of the least and of the greatest value, with zero among them."""
    found = Extremes(row.k, isa.lanes)
    for _, _, values in _groups(isa, row, source, length):
        found.add(values)
    return found.bits


def _symmetric(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    reach = maximum(-low, high)
    reach = reach.differs(0).select(reach, 127)
    return reach / 127, 127 / reach, low.k.constant(i32, 0, low.lanes)


def _asymmetric(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    low, high = low.to(f64), high.to(f64)
    step = low.differs(high).select((high - low) / 255, 1)
    below, above = low / step, high / step
    zero = (128 + abs(below) < 127 + abs(above)).select(-128 - below, 127 - above)
    zero = minimum(maximum(zero.like(-128), zero), 127)
    # A row of zeros gets the scale 0, so that it gives the bias even where the zero point is taken off in floats.
    return ((high - low) / 255).to(f32), 1 / step.to(f32), maths.round_away(zero)
