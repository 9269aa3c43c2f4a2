"""Quantizing rows of floats as they arrive, as `ops.hybrid` does, for dynamic-range layers and LSTMs."""

from __future__ import annotations

from dataclasses import dataclass

from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, f32, f64, fma, i16, i32, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels import maths
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.steps import Kernel

DEEPEST = 2**31 // (255 * 128)  # products that a 32-bit sum holds
STREAMS = 4  # vectors whose extremes are sought side by side, to cover the latency

# How the least value, the greatest and the poison gather. b * 0 is NaN just where b is not finite.
_COMBINERS = minimum, maximum, lambda a, b: fma(b, 0, a)


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    """Also writes each row's scale, and the stored value that stands for zero, which in 16 bits is 0."""

    source: Type
    target: Type
    asymmetric: bool

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, ranges, rows, length = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        with k.loop(rows) as row:
            x, y = source + row * length * self.source.size, target + row * length * self.target.size
            self.row(isa, x, y, ranges + row * 8, length)

    def row(self, isa: Isa, x: Ptr, y: Ptr, stored_range: Ptr, length: Vec) -> None:
        low, high, poison = self._extremes(isa, x, length)
        scale, inverse, zero = _asymmetric(low, high) if self.asymmetric else _symmetric(low, high)
        stored_zero = zero.like(0) if self.target is i16 else zero + (0 if self.target.signed else 128)
        stored_range.store(scale + poison)
        (stored_range + 4).store(stored_zero)
        least, most = ((bound - zero).to(f32).splat(isa.lanes) for bound in (-127 - self.asymmetric, 127))
        for start, count in vectors(x.k, length, isa.lanes):
            steps = minimum(maximum(least, self._load(isa, x, start, count) * inverse), most)
            (y + start * self.target.size).store((maths.round_away(steps) + stored_zero).to(self.target), count)

    def _load(self, isa: Isa, row: Ptr, start: int | Vec, count: int | Vec | None) -> Vec:
        return isa.convert((row + start * self.source.size).load(self.source, isa.lanes, count), f32)

    def _extremes(self, isa: Isa, row: Ptr, length: Vec) -> tuple[Vec, Vec, Vec]:
        """The least and the greatest value, with zero among them; then NaN if any is not finite, or else zero."""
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
        with k.loop(length, whole, isa.lanes) as start:
            include([self._load(isa, row, start, length - start)])
        low, high, poison = (extreme.value.reduce(combine) for extreme, combine in zip(found, _COMBINERS, strict=True))
        return low, high, poison * 0


def _symmetric(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    """The scale, its inverse and the zero point."""
    reach = maximum(-low, high)
    reach = reach.differs(0).select(reach, 127)
    return reach / 127, 127 / reach, low.k.constant(i32, 0)


def _asymmetric(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    low, high = low.to(f64), high.to(f64)
    step = low.differs(high).select((high - low) / 255, 1)
    below, above = low / step, high / step
    zero = (128 + abs(below) < 127 + abs(above)).select(-128 - below, 127 - above)
    zero = minimum(maximum(zero.like(-128), zero), 127)
    scale = step.to(f32)
    return scale, 1 / scale, maths.round_away(zero)
