"""The ways of combining values, and the accumulation loop that reductions, pools and normalizations share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import ClassVar

from litejit.codegen.dsl import (
    Function,
    Ptr,
    Type,
    Var,
    Vec,
    concat,
    f32,
    f64,
    fma,
    i16,
    i32,
    i64,
    maximum,
    minimum,
    u16,
)
from litejit.codegen.isa import Isa
from litejit.delegate.formulas.rescale import rescale
from litejit.delegate.formulas.storage import restore
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, power_below
from litejit.ops.fixed_point import INT32_MAX

CHUNK = 256  # values: a sum of this many bytes fits in 16 bits, and one of floats loses little precision
VECTORS = 4  # independent accumulators, which hide the latency of an addition
SHORT = 32  # vectors, under which those cost more than they save


@frozen
class Reducer(ABC):
    """Values are combined in chunks as the type `partial`, and the chunks as `total`. `finish` gives the result."""

    source: Type
    target: Type
    parameter_count: ClassVar[int] = 0  # of type `total`, which `finish` takes
    idempotent: ClassVar[bool] = False  # combining a value twice changes nothing

    @property
    def partial(self) -> Type:
        return f32 if self.source.floating else self.source

    @property
    def total(self) -> Type:
        return self.partial

    @property
    def real(self) -> Type:
        """The type of `finish`'s `inverse_count`."""
        return f32

    @property
    @abstractmethod
    def identity(self) -> float: ...

    @abstractmethod
    def combine(self, a: Vec, b: Vec) -> Vec: ...

    def load(self, isa: Isa, place: Ptr, lanes: int, index: Vec | None = None) -> Vec:
        """The values at `place`, whose positions along the reduced axis are `index`, as `partial`."""
        return self.term(isa.convert(place.load(self.source, lanes), self.partial))

    def term(self, value: Vec) -> Vec:
        """What is combined for a value."""
        return value

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        """`inverse_count` is 1 / the number of values in the total."""
        return isa.convert(total, self.target)

    def parameters(self, place: Ptr) -> list[Vec]:
        return [(place + index * self.total.size).load(self.total) for index in range(self.parameter_count)]

    def lanes(self, isa: Isa, count: int) -> int:
        """Of the vectors that take `count` consecutive values."""
        return min(isa.vector_size // self.partial.size, power_below(count))

    def block(self, isa: Isa, channels: int) -> int:
        """How many channels to reduce at once."""
        lanes = self.lanes(isa, channels)
        return min(channels, lanes * ceil_div(channels, lanes * ceil_div(channels, lanes * VECTORS)))

    def start(self, k: Function, lanes: int, vectors: int) -> list[Var]:
        return [Var(k.constant(self.total, self.identity, lanes)) for _ in range(vectors)]

    def accumulate(self, k: Function, totals: Sequence[Var], count: Vec, load: Callable[[Vec], list[Vec]]) -> None:
        """Combine `load(index)`, one vector for each total, into the totals for each index below `count`."""
        ways, empty = VECTORS // len(totals), k.constant(self.partial, self.identity, len(totals[0].value))

        def take(partials: Sequence[Var], index: Vec) -> None:
            for partial, value in zip(partials, load(index), strict=True):
                partial.value = self.combine(partial.value, value)

        with k.loop(count, step=CHUNK) as start:
            stop = minimum(start + CHUNK, count)
            groups = [[Var(empty) for _ in totals] for _ in range(ways)]
            with k.loop(stop - (ways - 1), start, ways) as index:
                for way, partials in enumerate(groups):
                    take(partials, index + way)
            if ways > 1:
                with k.loop(stop, stop - (stop & (ways - 1))) as index:
                    take(groups[0], index)
            for total, *partials in zip(totals, *groups, strict=True):
                chunk = reduce(self.combine, (partial.value for partial in partials))
                total.value = self.combine(total.value, chunk.to(self.total))

    def accumulate_run(self, total: Var, count: Vec, short: bool, load: Callable[[Vec], Vec]) -> None:
        """Combine `count` consecutive values into the lanes of `total`; `load(start)` gives a vector of them.

        They fill at least one vector. If they are `short`, which is under `SHORT` vectors, one accumulator takes all.
        """
        k, lanes = count.k, len(total.value)
        if short:
            first = load(k.index(0))
            run = Var(self.combine(first.like(self.identity), first) if self.idempotent else first)  # NaN is left out
            with k.loop(count & -lanes, lanes, lanes) as start:
                run.value = self.combine(run.value, load(start))
        else:
            self.accumulate(k, [total], count >> (lanes.bit_length() - 1), lambda index: [load(index * lanes)])
            run = total
        if lanes > 1:
            with k.when((rest := count & (lanes - 1)).differs(0)):
                last = load(count - lanes)
                if not self.idempotent:
                    last = (k.vector(i32, range(lanes)) >= (lanes - rest).to(i32)).select(last, self.identity)
                run.value = self.combine(run.value, last.to(run.value.type))
        if short:
            total.value = self.combine(total.value, run.value.to(self.total))


def is_short(count: int, lanes: int, any_order: bool) -> bool:
    """Where rounding must not depend on the count, only a run that both ways of accumulating take in one order."""
    return count < lanes * (SHORT if any_order else 2)


@frozen
class Product(Reducer):
    own: Type  # the type in which a plain byte's bits are its value
    identity = 1

    def term(self, value: Vec) -> Vec:
        return restore(value, self.own).view(value.type) if self.own.size == 1 else value

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        return restore(total.view(self.own), self.target) if self.own.size == 1 else isa.convert(total, self.target)

    def combine(self, a: Vec, b: Vec) -> Vec:
        return a * b


@frozen
class Sum(Reducer):
    identity = 0

    @property
    def partial(self) -> Type:
        if self.source.size == 1:
            return i16 if self.source.signed else u16
        return i32 if self.source is i16 else super().partial

    @property
    def total(self) -> Type:
        return i32 if self.source.size == 1 else self.partial

    def combine(self, a: Vec, b: Vec) -> Vec:
        return a + b


@frozen
class PlainSum(Sum):
    """Of integers with no scale, in 64 bits. A mean is rounded toward zero."""

    own: Type
    mean: bool
    partial = total = i64
    real = f64

    def load(self, isa: Isa, place: Ptr, lanes: int, index: Vec | None = None) -> Vec:
        return restore(place.load(self.source, lanes), self.own).to(i64)

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        result = total // (1 / inverse_count + 0.5).to(i64) if self.mean else total
        return restore(result.to(self.own), self.target)


@frozen
class RescaledSum(Sum):
    """Takes what to add to the sum, a multiplier's mantissa and exponent, and the output's stored zero point."""

    parameter_count = 4

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        offset, mantissa, exponent, zero = parameters
        low, high = (zero.like(limit) - zero for limit in self.target.limits)
        parts = (total.part(start, isa.lanes) + offset for start in range(0, len(total), isa.lanes))
        results = concat([rescale(isa, part, mantissa, exponent).clamp(low, high) + zero for part in parts])
        return results.part(0, len(total)).to(self.target)


@frozen
class Average(Sum):
    """Takes the least and greatest result, and what storage adds to the inputs and to the outputs."""

    precise: bool = False
    parameter_count = 4

    @classmethod
    def of(cls, source: Type, target: Type, count: int) -> Average:
        return cls(source, target, not source.floating and (source.size > 1 or count > 1024))

    @property
    def real(self) -> Type:
        return f64 if self.precise else f32

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        low, high, source_shift, target_shift = parameters
        if total.type.floating:
            return isa.convert((total * inverse_count).clamp(low, high), self.target)
        # Ties must go away from zero. Let e bound the float error of the mean (1.3 * 2^-14 in an f32). A mean that is
        # no tie is at least 1 / (2 * count) from one, so adding 1/2 + n rounds rightly if e < n < 1 / (2 * count) - e.
        mean = fma(total.to(self.real), inverse_count, -source_shift.to(self.real))
        half = mean.like(0.5 + (2**-30 if self.precise else 2**-13)).apply("copysign", mean)
        return ((mean + half).to(i32).clamp(low, high) + target_shift).to(self.target)


@frozen
class RootMeanSquare(Sum):
    """Of floats. Takes the least and greatest result."""

    parameter_count = 2

    def term(self, value: Vec) -> Vec:
        return value * value

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        return isa.convert((total * inverse_count).apply("sqrt").clamp(*parameters), self.target)


@frozen
class Extreme(Reducer):
    """The greatest or least value, NaN aside. Takes the least and greatest result, as the source stores them."""

    greatest: bool
    starts_from_first: bool = False  # for a single result, which is then NaN if the first value is
    parameter_count = 2
    idempotent = True

    @property
    def identity(self) -> float:
        return self.partial.limits[not self.greatest]

    def combine(self, a: Vec, b: Vec) -> Vec:
        return (maximum if self.greatest else minimum)(a, b)

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        result = total.clamp(*parameters)
        return isa.convert(result, self.target) if result.type.floating else restore(result, self.target)


@frozen
class ArgExtreme(Reducer):
    """The index of the first greatest or least value.

    Each value becomes an integer key: its high bits order as the values do, and its low bits are the inverted index.
    So the greatest key is that of the first best value.
    """

    greatest: bool
    key: Type
    leading_nan_wins: bool = True  # elsewhere, NaN loses to every number
    idempotent = True

    @classmethod
    def of(cls, source: Type, target: Type, greatest: bool, count: int) -> ArgExtreme:
        bits = (32 if source.floating else source.bits) + (count - 1).bit_length()
        return cls(source, target, greatest, next(key for key in (i16, i32, i64) if key.bits >= bits))

    @property
    def partial(self) -> Type:
        return self.key

    @property
    def identity(self) -> float:
        return self.key.limits[0]

    @property
    def _index_bits(self) -> int:
        return self.key.bits - (32 if self.source.floating else self.source.bits)

    @property
    def _index_mask(self) -> int:
        return (1 << self._index_bits) - 1

    def combine(self, a: Vec, b: Vec) -> Vec:
        return maximum(a, b)

    def load(self, isa: Isa, place: Ptr, lanes: int, index: Vec | None = None) -> Vec:
        assert index is not None
        return self.key_of(isa, place.load(self.source, lanes), index)

    def key_of(self, isa: Isa, value: Vec, index: Vec) -> Vec:
        if value.type.floating:
            real = isa.convert(value, f32) if self.greatest else -isa.convert(value, f32)
            magnitude = real.view(i32) & INT32_MAX
            signed = (real.view(i32) < 0).select(-magnitude, magnitude)
            unordered = signed.like(-INT32_MAX)
            if self.leading_nan_wins:
                unordered = signed.like(index.to(i32)).equals(0).select(-unordered, unordered)
            rank = real.equals(real).select(signed, unordered).to(self.key)
        else:
            rank = value.to(self.key) - (0 if value.type.signed else 128)
            rank = rank if self.greatest else ~rank
        return rank << self._index_bits | (index.to(self.key) ^ self._index_mask)

    def finish(self, isa: Isa, total: Vec, inverse_count: Vec, parameters: Sequence[Vec]) -> Vec:
        return self.index(total).to(self.target)

    def index(self, key: Vec) -> Vec:
        return ~key & self._index_mask
