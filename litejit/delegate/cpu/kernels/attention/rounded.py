"""Attention on floats by way of 16-bit integers, for a result that its reader rounds to 8 bits anyway.

Each query and key is scaled to the length `LENGTH`, so that no score passes 2^30. Each value is scaled to at most
`PEAK`, and its step goes into its power. A row of those is scaled to at most `LENGTH`, so that a chunk's sums stay
under 2^31. No scale depends on another row, or on a key that a mask hides.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from litejit.codegen.dsl import Ptr, Var, Vec, f32, fma, i16, i32, maximum, minimum
from litejit.delegate.cpu.kernels.attention.floats import Float32Attend
from litejit.delegate.cpu.kernels.attention.kernel import KEYS, QUERIES, VALUES, Frame
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.reduction.batches import Batch, batches
from litejit.delegate.formulas.requantize_fma import CENTRE
from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import INT32_MAX

LENGTH, PEAK = 32700, 1023
_GREATEST = int(np.finfo(np.float32).max.view(np.int32))


@frozen
class RoundedAttend(Float32Attend):
    """The terms of the rows, the keys and the values are their steps."""

    chunk = 64

    def _find_steps(self, f: Frame, operand: int, count: Vec) -> None:
        def squares(index: Vec) -> Vec:
            source, total = f.source(operand, index), Var(f.k.constant(f32, 0, f.isa.lanes))
            for start, rest in vectors(f.k, self.operands[operand].depth, f.isa.lanes):
                values = f.load(operand, source, start, rest)
                total.value = fma(values, values, total.value)
            return total.value

        for first, totals in f.reduce(count, squares, Vec.__add__):
            (_steps(f, operand) + first * 4).store(maximum(totals, 2.0**-120).apply("sqrt") * (1 / LENGTH))

    def stage_queries(self, f: Frame) -> None:
        self._find_steps(f, QUERIES, f.count)
        super().stage_queries(f)

    def pack(self, f: Frame) -> None:
        """A value's step is always finite, since powers of 0 meet it. Its key takes over any NaN."""
        k, lanes = f.k, f.isa.lanes

        def magnitudes(key: Vec) -> Vec:
            source, peak = f.source(VALUES, key), Var(k.constant(f32, 2.0**-90, lanes).view(i32))
            for start, count in vectors(k, self.operands[VALUES].depth, lanes):
                peak.value = maximum(peak.value, f.load(VALUES, source, start, count).view(i32) & INT32_MAX)
            return peak.value

        self._find_steps(f, KEYS, f.live)
        for first, peaks in f.reduce(f.live, magnitudes, maximum):  # as integers, NaN is the greatest
            (f.value_terms + first * 4).store(minimum(peaks, _GREATEST).view(f32) * (1 / PEAK))
            steps = f.key_terms + first * 4
            steps.store(fma(peaks.view(f32), 0, steps.load(f32, len(peaks))))
        (f.value_terms + f.live * 4).store(k.constant(f32, 0, 2 * lanes))
        super().pack(f)

    def stage(self, f: Frame, operand: int, index: Vec, target: Ptr) -> None:
        source, gain = f.source(operand, index), 1 / (_steps(f, operand) + index * 4).load(f32)
        for start, count in vectors(f.k, self.operands[operand].depth, f.isa.lanes):
            (target + start * 2).store(_rounded(f.load(operand, source, start, count), gain))

    def scaled(self, f: Frame, sums: Vec, row: Vec, key: Vec) -> Vec:
        return sums.to(f32) * (f.key_terms + key * 4).load(f32, len(sums)) * (f.row_terms + row * 4).load(f32)

    def softmax(self, f: Frame) -> None:
        k, lanes = f.k, 2 * f.isa.lanes
        self.find_maxima(f)
        for batch in batches(f.count, f.isa):
            totals, peaks = batch.reduce_several(partial(self._weights, f, batch), [Vec.__add__, maximum])
            (f.row_terms + batch.first * 4).store(peaks * (1 / LENGTH) / totals)
            gains = batch.keep(LENGTH / peaks)
            with k.loop(batch.count) as row:
                scores, gain = f.scores + (batch.first + row) * f.score_stride, gains(row)
                with k.loop(f.live, step=lanes) as key:
                    (scores + key * 2).store(_rounded((scores + key * 4).load(f32, lanes), gain))

    def _weights(self, f: Frame, batch: Batch, row: Vec) -> list[Vec]:
        """Store each power times its value's step. Gives, by lane, the sum of the powers and the greatest product."""
        total, peak = (Var(f.k.constant(f32, 0, 2 * f.isa.lanes)) for _ in range(2))
        for place, key, powers in self.powers(f, batch.first + row, 3):
            place.store(weights := powers * (f.value_terms + key * 4).load(f32, len(powers)))
            total.value, peak.value = total.value + powers, maximum(peak.value, weights)
        return [total.value, peak.value]

    def add_results(self, place: Ptr, sums: Vec) -> None:
        super().add_results(place, sums.to(f32))


def _steps(f: Frame, operand: int) -> Ptr:
    return (f.row_terms, f.key_terms, f.value_terms)[operand]


def _rounded(x: Vec, factor: Vec) -> Vec:
    return fma(x, factor, CENTRE).view(i32).to(i16)
