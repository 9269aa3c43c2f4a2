"""Attention on floats. The one parameter is the softmax's beta times log2(e)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from litejit.codegen.dsl import Ptr, Type, Var, Vec, f32, fma, i16, i32, maximum, minimum
from litejit.codegen.isa import Isa, Sums
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.attention.kernel import KEYS, QUERIES, VALUES, Attend, Frame
from litejit.delegate.cpu.kernels.attention.packed import PackedAttend
from litejit.delegate.cpu.kernels.loops import tiles, vectors
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.requantize_fma import CENTRE
from litejit.graph.sizes import ceil_div, power_below
from litejit.ops.fixed_point import INT32_MAX


@dataclass(frozen=True)
class FloatAttend(Attend):
    """Powers take the place of the scores. They are not divided by their sum, but the results are."""

    def score_type(self) -> Type:
        return f32

    def power(self, exponent: Vec, row: Ptr, key: Vec) -> Vec:
        """Store 2^exponent, and give it."""
        power = maths.exp2_negative(exponent)
        (row + key * 4).store(power)
        return power

    def softmax(self, f: Frame) -> None:
        k, lanes, slope = f.k, 2 * f.isa.lanes, f.parameters.load(f32)
        with k.loop(f.count) as row:
            (f.scores + row * f.score_stride + f.live * 4).store(k.constant(f32, -math.inf, lanes))
        with k.loop(f.count) as row:
            scores, largest = f.scores + row * f.score_stride, Var(k.constant(f32, -math.inf, lanes))
            with k.loop(f.live, step=lanes) as key:
                largest.value = maximum(largest.value, (scores + key * 4).load(f32, lanes))
            (f.row_terms + row * 4).store(largest.value.reduce(maximum))
        with k.loop(f.count) as row:
            scores, total = f.scores + row * f.score_stride, Var(k.constant(f32, 0, lanes))
            top = (f.row_terms + row * 4).load(f32)
            with k.loop(f.live, step=lanes) as key:
                total.value += self.power(((scores + key * 4).load(f32, lanes) - top) * slope, scores, key)
            (f.row_terms + row * 4).store(1 / total.value.reduce(Vec.__add__))

    def result(self, f: Frame, sums: Vec, channel: int | Vec) -> Vec:
        return sums

    def finish(self, f: Frame, row: Vec, target: Ptr) -> None:
        sums, inverse = f.results + row * self.row_size(f.isa), (f.row_terms + row * 4).load(f32)
        for start, count in vectors(f.k, self.operands[VALUES].depth, f.isa.lanes):
            values = self.result(f, (sums + start * 4).load(f32, f.isa.lanes), start)
            (target + start * 4).store(values * inverse, count)


@dataclass(frozen=True)
class StreamingAttend(FloatAttend):
    """For the rows of a token or two, which share one reading of the keys and values, where they lie."""

    rows: int
    by_columns: bool  # of the values

    LEAD = 8192  # bytes that are prefetched ahead; tuned on Zen 5

    def block(self, isa: Isa) -> int:
        return self.rows

    def _prefetch(self, f: Frame, first: Ptr, stride: Vec, key: Vec, width: int) -> None:
        """In a cache, other heads lie between one head's rows, and the CPU's own prefetching falls behind."""
        row = first + minimum(key + ceil_div(self.LEAD, 4 * width), f.live - 1) * stride
        for offset in range(0, 4 * width, LINE):
            (row + offset).prefetch(level=1)

    def score(self, f: Frame) -> None:
        k, lanes, row_size = f.k, f.isa.lanes, self.row_size(f.isa)
        with k.loop(f.count) as row:
            f.copy(QUERIES, row, f.queries + row * row_size, f32)
        depth, first = self.operands[KEYS].depth, f.source(KEYS, k.index(0))
        with k.loop(f.live) as key:
            source, sums = first + key * f.strides[0], [Var(k.constant(f32, 0, lanes)) for _ in range(self.rows)]
            self._prefetch(f, first, f.strides[0], key, depth)
            for start in range(0, depth, lanes):
                keys = f.load(KEYS, source, start, depth - start if depth - start < lanes else None)
                for number, sum_ in enumerate(sums):
                    sum_.value = fma(keys, (f.queries + number * row_size + 4 * start).load(f32, lanes), sum_.value)
            for number, sum_ in enumerate(sums):
                (f.scores + f.score_stride * number + key * 4).store(sum_.value.reduce(Vec.__add__))

    def weigh(self, f: Frame) -> None:
        (self._weigh_columns if self.by_columns else self._weigh_rows)(f)

    def _weigh_columns(self, f: Frame) -> None:
        k, lanes, depth = f.k, f.isa.lanes, self.operands[VALUES].depth
        across = min(depth, 4, f.isa.registers // (2 * self.rows))
        ahead = minimum(k.index(self.LEAD // 4) // f.live + across, depth) * f.strides[1]
        with tiles(k, depth, across) as channel:
            columns = [f.source(VALUES, channel + number) for number in range(across)]
            sums = [[Var(k.constant(f32, 0, lanes)) for _ in range(self.rows)] for _ in columns]
            for key, count in vectors(k, f.live, lanes):
                powers = [(f.scores + f.score_stride * row + key * 4).load(f32, lanes) for row in range(self.rows)]
                for column, own in zip(columns, sums, strict=True):
                    (column + ahead + key * 4).prefetch(level=1)
                    values = f.load(VALUES, column, key, count)
                    for power, sum_ in zip(powers, own, strict=True):
                        sum_.value = fma(values, power, sum_.value)
            for number, own in enumerate(sums):
                for row, sum_ in enumerate(own):
                    place = f.results + (channel + number) * 4 + row * self.row_size(f.isa)
                    place.store(sum_.value.reduce(Vec.__add__))

    def _weigh_rows(self, f: Frame) -> None:
        k, lanes, depth = f.k, f.isa.lanes, self.operands[VALUES].depth
        across, first = power_below((f.isa.registers - 1) // self.rows - 1), f.source(VALUES, k.index(0))
        for channel, rest in vectors(k, depth, across * lanes):
            assert not isinstance(rest, Vec)
            width = rest or across * lanes
            sums = [[Var(k.constant(f32, 0, lanes)) for _ in range(self.rows)] for _ in range(ceil_div(width, lanes))]
            with k.loop(f.live) as key:
                self._prefetch(f, first + channel * 4, f.strides[1], key, width)
                powers = [(f.scores + f.score_stride * number + key * 4).load(f32) for number in range(self.rows)]
                for start, column in zip(range(0, width, lanes), sums, strict=True):
                    count = width - start if width - start < lanes else None
                    values = f.load(VALUES, first + key * f.strides[1], channel + start, count)
                    for power, sum_ in zip(powers, column, strict=True):
                        sum_.value = fma(values, power, sum_.value)
            for vector, column in enumerate(sums):
                for number, sum_ in enumerate(column):
                    (f.results + channel * 4 + number * self.row_size(f.isa) + vector * 4 * lanes).store(sum_.value)


@dataclass(frozen=True)
class Float32Attend(PackedAttend, FloatAttend):
    chunk = 128

    def stage(self, f: Frame, operand: int, index: Vec, target: Ptr) -> None:
        f.copy(operand, index, target, f32)

    def scaled(self, f: Frame, sums: Vec, row: Vec, key: Vec) -> Vec:
        return sums

    def store_scores(self, f: Frame, sums: Sums, row: Vec, key: Vec) -> None:
        for i, tile_row in enumerate(sums):
            for j, sum_ in enumerate(tile_row):
                first = key + j * f.isa.lanes
                (f.scores + (row + i) * f.score_stride + first * 4).store(self.scaled(f, sum_.value, row + i, first))


@dataclass(frozen=True)
class Int16Attend(Float32Attend):
    """Multiplies 16-bit integers, for a result that its reader rounds to 8 bits anyway.

    Each query and key is scaled to the length `LENGTH`, so that no score passes 2^30. Each channel of the values is
    scaled to at most `PEAK`, and the powers to `LENGTH`, so that a chunk's sums stay under 2^31.
    """

    LENGTH, PEAK = 32700, 1023
    chunk = 64

    def is_stale(self, f: Frame, packed: Vec) -> Vec:
        return f.live.differs(packed)  # the values' scales depend on it

    def pack(self, f: Frame) -> None:
        k, lanes, depth = f.k, f.isa.lanes, self.operands[VALUES].depth
        for start, count in vectors(k, depth, lanes):
            peak = Var(k.constant(f32, 2.0**-100, lanes).view(i32))  # as integers, NaN is the greatest
            with k.loop(f.live) as key:
                values = f.load(VALUES, f.source(VALUES, key), start, count)
                peak.value = maximum(peak.value, values.view(i32) & INT32_MAX)
            (f.channel_terms + start * 4).store(self.PEAK / peak.value.view(f32))
        super().pack(f)

    def stage(self, f: Frame, operand: int, index: Vec, target: Ptr) -> None:
        k, lanes, depth, source = f.k, f.isa.lanes, self.operands[operand].depth, f.source(operand, index)
        if operand != VALUES:
            squares = Var(k.constant(f32, 0, lanes))
            for start, count in vectors(k, depth, lanes):
                values = f.load(operand, source, start, count)
                squares.value = fma(values, values, squares.value)
            step = maximum(squares.value.reduce(Vec.__add__), 2.0**-120).apply("sqrt") * (1 / self.LENGTH)
            ((f.row_terms if operand == QUERIES else f.key_terms) + index * 4).store(step)
            gain = 1 / step
        for start, count in vectors(k, depth, lanes):
            factor = (f.channel_terms + start * 4).load(f32, lanes) if operand == VALUES else gain
            (target + start * 2).store(_rounded(f.load(operand, source, start, count), factor))

    def scaled(self, f: Frame, sums: Vec, row: Vec, key: Vec) -> Vec:
        return sums.to(f32) * (f.key_terms + key * 4).load(f32, len(sums)) * (f.row_terms + row * 4).load(f32)

    def power(self, exponent: Vec, row: Ptr, key: Vec) -> Vec:
        power = maths.exp2_negative(exponent, degree=3)
        (row + key * 2).store(_rounded(power, self.LENGTH))
        return power

    def add_results(self, place: Ptr, sums: Vec) -> None:
        super().add_results(place, sums.to(f32))

    def result(self, f: Frame, sums: Vec, channel: int | Vec) -> Vec:
        return sums * (1 / self.LENGTH) / (f.channel_terms + channel * 4).load(f32, len(sums))


def _rounded(x: Vec, factor: Vec | float) -> Vec:
    return fma(x, factor, CENTRE).view(i32).to(i16)
