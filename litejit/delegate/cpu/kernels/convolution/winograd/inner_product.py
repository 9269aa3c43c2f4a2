"""Winograd's inner product of 1968, which trades multiplications for additions.

Two steps take one multiplication, as x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁. The weights' own products are
summed while packing, and the inputs' own are the same for all channels. Any input plus any weight must fit in 16 bits.
The sums may wrap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import Ptr, Var, Vec
from litejit.codegen.isa import Dot, Sums

SPAN = 3  # steps: two that share a multiplication, and a plain one, which keeps the multipliers as busy as the adders
CYCLES = 0.7  # of the plain dot's, apart from x₀x₁; measured on a Zen 5


class InnerProductDot(Dot):
    @classmethod
    def of(cls, dot: Dot) -> InnerProductDot:
        return cls(**vars(replace(dot, span=SPAN, cycles=CYCLES * dot.cycles)))

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        return pixels * (vectors + 1) + 2 * vectors + 4

    def step_cycles(self, pixels: int, vectors: int) -> float:
        return pixels * (vectors + 0.5) * self.cycles

    def surplus(self, steps: np.ndarray) -> np.ndarray:
        products = np.multiply(steps[:, :-1:SPAN], steps[:, 1::SPAN], dtype=np.int32)
        return products.sum((0, 1), np.int32).sum(1, np.int32)

    def surplus_at(self, weights: Ptr, steps: int, vectors: int, lanes: int) -> list[Vec]:
        """The same in generated code, for each vector of a block that has one run."""
        k = weights.k
        totals = [Var(k.constant(self.accumulator, 0, lanes)) for _ in range(vectors)]
        with k.loop(steps - 1, step=SPAN) as step:
            span = weights + step * (vectors * self.step_size(lanes))
            for vector, total in enumerate(totals):
                w0, w1 = (self.load_weights(span, vector + offset, lanes) for offset in (0, vectors))
                total.value = self.accumulate(total.value, w0, w1)
        return [total.value for total in totals]

    @contextmanager
    def arranged(self, sums: Sums) -> Iterator[Sums]:
        """Each pixel has one more sum, of x₀x₁."""
        extended = [[*row, Var(row[0].value.like(0))] for row in sums]
        yield extended
        for *row, of_inputs in extended:
            for sum_ in row:
                sum_.value -= of_inputs.value

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        lanes, across, paired = sums[0][0].lanes, len(sums[0]) - 1, steps & 2
        if paired:
            w = [self.load_weights(weights, vector, lanes) for vector in range(2 * across)]
            for source, (*row, of_inputs) in zip(inputs, sums, strict=True):
                x0, x1 = (self.broadcast(source + offset, lanes) for offset in (0, self.group_size))
                of_inputs.value = self.accumulate(of_inputs.value, x0, x1)
                for sum_, w0, w1 in zip(row, w[:across], w[across:], strict=True):
                    sum_.value = self.accumulate(sum_.value, x0 + w1, x1 + w0)
        rest = [source + paired * self.group_size for source in inputs]
        weights += paired * across * self.step_size(lanes)
        super().multiply([row[:-1] for row in sums], rest, weights, steps - paired)
