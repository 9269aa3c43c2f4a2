"""Winograd's inner product of 1968, which trades multiplications for additions.

Two steps take one multiplication, as x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁. The weights' own products are
summed while packing. The inputs' own are the same for all channels, and are staged in a header before each pixel.
Any input plus any weight must fit in 16 bits. The sums may wrap.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Var, Vec, i16, i32, u64
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.loops import cover, vectors
from litejit.delegate.cpu.kernels.matmul.rows import ConvertRows
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div

# Of the plain dot's cycles. Measured on a Zen 5.
CYCLES = 0.78  # with VNNI, which adds as it multiplies
STAGED_CYCLES = 0.92  # without it

SPAN = 4  # steps, whose inputs are 16 bytes
PAIR = 4  # inputs of two steps
UNROLLED = 4  # vectors of a pixel


class InnerProductDot(Dot):
    @classmethod
    def of(cls, dot: Dot, groups: int) -> InnerProductDot:
        """Two plain steps follow each pair, which keeps the multipliers as busy as the adders."""
        header = (ceil_div(4 * groups, LINE) | 1) * LINE  # odd, so that pixels fall in different sets of the cache
        return cls(**vars(replace(dot, span=SPAN, cycles=CYCLES * dot.cycles, header=header)))

    @classmethod
    def staged(cls, isa: Isa) -> InnerProductDot:
        """For inputs with headers, in whole pairs of steps. A header is as long as a vector, to keep those aligned."""
        changes = replace(isa.dot, span=2, cycles=STAGED_CYCLES * isa.dot.cycles, latency=1, header=isa.vector_size)
        return cls(**vars(changes))

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        return (pixels + 2) * vectors + 4

    def step_loads(self, pixels: int, vectors: int) -> float:
        share = 1 if self.span == SPAN else 0.55  # the additions leave time for more
        return share * super().step_loads(pixels, vectors)

    def surplus(self, steps: np.ndarray) -> np.ndarray:
        products = np.multiply(steps[:, : -1 : self.span], steps[:, 1 :: self.span], dtype=np.int32)
        return products.sum((0, 1), np.int32).sum(1, np.int32)

    def surplus_at(self, weights: Ptr, steps: int, vectors: int, lanes: int) -> list[Vec]:
        """The same in generated code, for each vector of a block that has one run."""
        k = weights.k
        totals = [Var(k.constant(self.accumulator, 0, lanes)) for _ in range(vectors)]
        with k.loop(steps - 1, step=self.span) as step:
            span = weights + step * (vectors * self.step_size(lanes))
            for vector, total in enumerate(totals):
                by_step = [self.load_weights(span, vector + n * vectors, lanes) for n in range(self.span)]
                total.value = self.span_surplus(total.value, by_step)
        return [total.value for total in totals]

    def span_surplus(self, total: Vec, weights: Sequence[Vec]) -> Vec:
        """The total plus that of one span, from a vector of weights for each of its steps."""
        return self.accumulate(total, weights[0], weights[1])

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        lanes, across, paired = sums[0][0].lanes, len(sums[0]), 2 * (steps > 1)
        if paired:
            w = [self.load_weights(weights, vector, lanes) for vector in range(2 * across)]
            for source, row in zip(inputs, sums, strict=True):
                x0, x1 = (self.broadcast(source + offset, lanes) for offset in (0, self.group_size))
                for sum_, w0, w1 in zip(row, w[:across], w[across:], strict=True):
                    sum_.value = self.accumulate(sum_.value, x0 + w1, x1 + w0)
                    if steps == paired:  # or LLVM would regroup the additions, and run out of registers
                        weights.k.keep_order(sum_.value)
        rest = [source + paired * self.group_size for source in inputs]
        weights += paired * across * self.step_size(lanes)
        super().multiply(sums, rest, weights, steps - paired)


def store_group_headers(isa: Isa, header: Ptr, inputs: Ptr, groups: int, depth: int) -> None:
    """A word for each of a pixel's groups. Each span has one x₀ and one x₁, so four groups share a vector of sums."""
    k, lanes = header.k, isa.lanes
    spans, size = range(0, lanes, SPAN), depth * i16.size
    pairs, fours = (
        [at + pick for at in spans for pick in picks] for picks in ((0, lanes, 1, lanes + 1), (0, 1, lanes, lanes + 1))
    )
    for first in cover(groups, SPAN):
        total = Var(k.constant(i32, 0, lanes))
        for start, count in vectors(k, depth, 2 * lanes):
            a, b, c, d = (
                (inputs + start * i16.size + (first + n) * size).load(i16, 2 * lanes, count).view(i32)
                for n in range(SPAN)
            )
            ab, cd = a.shuffle(pairs, b), c.shuffle(pairs, d)
            x0, x1 = (ab.shuffle([pick + step for pick in fours], cd).view(i16) for step in (0, 2))
            total.value = isa.pair_dot(total.value, x0, x1)
        value = total.value
        while (half := len(value) // 2) >= SPAN:
            value = value.part(0, half) + value.part(half, half)
        (header + 4 * first).store(-value)


def pieces(k: Function, length: int, lanes: int) -> Iterator[tuple[int | Vec, int]]:
    """The start and the count of each vector of a pixel. All but the last few are in a loop."""
    looped = length - length % (UNROLLED * lanes) if length >= 2 * UNROLLED * lanes else 0
    if looped:
        with k.loop(looped, step=UNROLLED * lanes) as first:
            yield from ((first + number * lanes, lanes) for number in range(UNROLLED))
    yield from ((start, min(lanes, length - start)) for start in range(looped, length, lanes))


def store_header(isa: Isa, header: Ptr, inputs: Iterable[Vec]) -> None:
    """It holds minus the sum of x₀x₁ over a pixel's vectors of int16, of which the last is filled up with zeros."""
    total = Var(header.k.constant(i32, 0, isa.lanes))
    for x in inputs:
        total.value = isa.pair_dot(total.value, x, (x.view(u64) >> 32).view(i16))
    header.store(-total.value.view(u64).reduce(operator.add).to(i32))


@frozen
class RowsWithHeaders(ConvertRows):
    """From bytes to int16. Each pixel of the layout has its header first, and then its channels."""

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, count = k.pointer(), k.pointer(), k.integer()
        layout, lanes = self.layout, 2 * isa.lanes
        with k.loop(count * layout.width) as number:
            pixel, header = source + number * self.pixel_size, target + number * (layout.stride * i16.size)

            def copied() -> Iterator[Vec]:
                for start, part in pieces(k, layout.channels, lanes):
                    values = self._convert(isa, (pixel + start).load(self.type, lanes, part))
                    (header + isa.vector_size + start * i16.size).store(values, part)
                    # Converting turns the zeros that fill up a partial vector into something else.
                    yield values if part == lanes else (k.vector(i16, range(lanes)) < part).select(values, 0)

            store_header(isa, header, copied())
