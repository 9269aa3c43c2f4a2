"""Attention on floats. The one parameter is the softmax's beta times log2(e)."""

from __future__ import annotations

import math
from collections.abc import Iterator

from litejit.codegen.dsl import Ptr, Type, Var, Vec, f32, fma, maximum, minimum
from litejit.codegen.isa import Isa, Sums
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.attention.kernel import KEYS, QUERIES, VALUES, Attend, Frame
from litejit.delegate.cpu.kernels.attention.packed import PackedAttend
from litejit.delegate.cpu.kernels.loops import tiles, vectors
from litejit.delegate.formulas import maths
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, power_below


@frozen
class FloatAttend(Attend):
    """Powers take the place of the scores. They are not divided by their sum, but the results are."""

    def score_type(self) -> Type:
        return f32

    def find_maxima(self, f: Frame) -> None:
        """They go in the row terms. The scores are padded for loops that take two vectors at once."""
        k, lanes = f.k, 2 * f.isa.lanes
        with k.loop(f.count) as row:
            (f.scores + row * f.score_stride + f.live * 4).store(k.constant(f32, -math.inf, lanes))

        def largest(row: Vec) -> Vec:
            scores, found = f.scores + row * f.score_stride, Var(k.constant(f32, -math.inf, lanes))
            with k.loop(f.live, step=lanes) as key:
                found.value = maximum(found.value, (scores + key * 4).load(f32, lanes))
            return found.value

        for first, maxima in f.reduce(f.count, largest, maximum):
            (f.row_terms + first * 4).store(maxima)

    def powers(self, f: Frame, row: Vec, degree: int) -> Iterator[tuple[Ptr, Vec, Vec]]:
        """A loop over a row: the place of some scores, their first key, and their powers."""
        scores, lanes = f.scores + row * f.score_stride, 2 * f.isa.lanes
        top, slope = (f.row_terms + row * 4).load(f32), f.parameters.load(f32)
        with f.k.loop(f.live, step=lanes) as key:
            place = scores + key * 4
            yield place, key, maths.exp2_negative((place.load(f32, lanes) - top) * slope, degree)

    def softmax(self, f: Frame) -> None:
        def total(row: Vec) -> Vec:
            found = Var(f.k.constant(f32, 0, 2 * f.isa.lanes))
            for place, _, powers in self.powers(f, row, 5):
                place.store(powers)
                found.value += powers
            return found.value

        self.find_maxima(f)
        for first, totals in f.reduce(f.count, total, Vec.__add__):
            (f.row_terms + first * 4).store(1 / totals)

    def finish(self, f: Frame, row: Vec, target: Ptr) -> None:
        sums, factor = f.results + row * self.row_size(f.isa), (f.row_terms + row * 4).load(f32)
        for start, count in vectors(f.k, self.operands[VALUES].depth, f.isa.lanes):
            (target + start * 4).store((sums + start * 4).load(f32, f.isa.lanes) * factor, count)


@frozen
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


@frozen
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
