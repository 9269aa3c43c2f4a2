"""Quantizing rows of floats as they arrive, as `ops.hybrid` does, for dynamic-range layers and LSTMs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, f32, f64, fma, i16, i32, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels import maths
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.steps import Kernel

DEEPEST = 2**31 // (255 * 128)  # products that a 32-bit sum holds
STREAMS = 4  # vectors whose extremes are sought side by side, to cover the latency

# How to combine values into the least, the greatest, and a "poison" that is NaN if any of them is not finite.
_COMBINERS = minimum, maximum, lambda a, b: fma(b, 0, a)


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    """Also writes each row's scale, and the stored value that stands for zero, which in 16 bits is 0."""

    source: Type
    target: Type
    asymmetric: bool

    def emit(self, k: Function, isa: Isa) -> None:
        """Rows go in groups of one for each lane, so that short ones share the work of finding their scales."""
        source, target, ranges, rows, length = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        lanes, size = isa.lanes, 4 * isa.lanes
        extremes, parameters = [k.stack(lanes * size) for _ in _COMBINERS], [k.stack(size) for _ in range(3)]
        offsets = range(0, lanes * size, size)
        for table, offset in product(extremes, offsets):
            (table + offset).store(k.constant(f32, 0, lanes))
        with k.loop(rows, step=lanes) as first:
            count = minimum(rows - first, lanes)
            with k.loop(count) as row:
                x = source + (first + row) * length * self.source.size
                for table, extreme in zip(extremes, self._extremes(isa, x, length), strict=True):
                    (table + row * size).store(extreme)
            stored = [[(table + offset).load(f32, lanes) for offset in offsets] for table in extremes]
            for table, values in zip(parameters, self._parameters(*map(_reduce_each, stored, _COMBINERS)), strict=True):
                table.store(values)
            with k.loop(count) as row:
                scale, inverse, zero = ((table + row * 4).load(f32) for table in parameters)
                start = (first + row) * length
                x, y = source + start * self.source.size, target + start * self.target.size
                self._quantize(isa, x, y, ranges + (first + row) * 8, length, scale, inverse, zero.view(i32))

    def row(self, isa: Isa, x: Ptr, y: Ptr, stored_range: Ptr, length: Vec) -> None:
        extremes = map(Vec.reduce, self._extremes(isa, x, length), _COMBINERS)
        self._quantize(isa, x, y, stored_range, length, *self._parameters(*extremes))

    def _parameters(self, low: Vec, high: Vec, poison: Vec) -> tuple[Vec, Vec, Vec]:
        """The scale, which is NaN for a row that is not all finite, its inverse and the zero point."""
        scale, inverse, zero = _asymmetric(low, high) if self.asymmetric else _symmetric(low, high)
        return scale + poison * 0, inverse, zero

    def _quantize(
        self, isa: Isa, x: Ptr, y: Ptr, stored_range: Ptr, length: Vec, scale: Vec, inverse: Vec, zero: Vec
    ) -> None:
        stored_zero = zero.like(0) if self.target is i16 else zero + (0 if self.target.signed else 128)
        stored_range.store(scale)
        (stored_range + 4).store(stored_zero)
        least, most = ((bound - zero).to(f32).splat(isa.lanes) for bound in (-127 - self.asymmetric, 127))
        for start, count in vectors(x.k, length, isa.lanes):
            steps = minimum(maximum(least, self._load(isa, x, start, count) * inverse), most)
            (y + start * self.target.size).store((maths.round_away(steps) + stored_zero).to(self.target), count)

    def _load(self, isa: Isa, row: Ptr, start: int | Vec, count: int | Vec | None) -> Vec:
        return isa.convert((row + start * self.source.size).load(self.source, isa.lanes, count), f32)

    def _extremes(self, isa: Isa, row: Ptr, length: Vec) -> list[Vec]:
        """By lane, the least and the greatest value, with zero among them; then NaN if any is not finite."""
        k, zeros = row.k, row.k.constant(f32, 0, isa.lanes)
        found = Var(zeros), Var(zeros), Var(zeros)

        def include(values: list[Vec]) -> None:
            for extreme, combine in zip(found, _COMBINERS, strict=True):
                partial = values[0]
                for value in values[1:]:
                    partial = combine(partial, value)
                extreme.value = combine(extreme.value, partial)

        whole = length & -(STREAMS * isa.lanes)
        with k.loop(whole, step=STREAMS * isa.lanes) as start:
            include([self._load(isa, row, start + vector * isa.lanes, None) for vector in range(STREAMS)])
        for offset, count in vectors(k, length - whole, isa.lanes):
            include([self._load(isa, row, whole + offset, count)])
        return [extreme.value for extreme in found]


def _reduce_each(rows: list[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Lane i of the result is all the lanes of `rows[i]` combined. There are as many rows as lanes."""
    lanes = len(rows)
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [combine(*(a.shuffle(range(odd, 2 * lanes, 2), b) for odd in (0, 1))) for a, b in pairs]
    return rows[0]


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
