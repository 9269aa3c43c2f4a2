"""Winograd's inner product for int16 inputs and 8-bit weights, whose sums need not fit in 16 bits.

The inputs are staged less 128, so that the greatest, which ReLU6 often gives, has room for any weight. Only the least
256 values do not. A pixel with one of those is marked in its header's second word, and its tile takes the plain dot.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Var, Vec, boolean, i16, i32, minimum
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.inner_product import PAIR, SPAN, InnerProductDot, pieces, store_header
from litejit.delegate.cpu.kernels.matmul.rows import ConvertRows
from litejit.graph.frozen import frozen

OFFSET = 128
LEAST_SAFE = -(2**15) + 2 * OFFSET


class _RestoringDot(Dot):
    """The plain dot on staged inputs. Those that wrapped there wrap back."""

    def broadcast(self, source: Ptr, lanes: int) -> Vec:
        return super().broadcast(source, lanes) + OFFSET


class GuardedDot(InnerProductDot):
    @property
    def plain(self) -> Dot:
        return _RestoringDot(**vars(replace(self, span=1, header=0)))

    def surplus(self, steps: np.ndarray) -> np.ndarray:
        return super().surplus(steps) - OFFSET * steps.sum((0, 1, 3), np.int32)

    def span_surplus(self, total: Vec, weights: Sequence[Vec]) -> Vec:
        summed = reduce(operator.add, weights)
        return self.accumulate(super().span_surplus(total, weights), summed, summed.like(-OFFSET))


@frozen
class GuardedRows(ConvertRows):
    """Stages pixels of whole spans, each behind its header."""

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, count = k.pointer(), k.pointer(), k.integer()
        layout, lanes = self.layout, 2 * isa.lanes
        with k.loop(count * layout.width) as number:
            pixel, header = source + number * self.pixel_size, target + number * (layout.stride * i16.size)
            least = Var(k.constant(i16, 0, lanes))

            def copied() -> Iterator[Vec]:
                for start, part in pieces(k, layout.channels, lanes):
                    values = (pixel + start * i16.size).load(i16, lanes, part)
                    least.value = minimum(least.value, values)
                    (header + (layout.stride - layout.channels + start) * i16.size).store(values - OFFSET, part)
                    paired = [lane < part and lane % (2 * SPAN) < PAIR for lane in range(lanes)]
                    yield k.vector(boolean, paired).select(values - OFFSET, 0)

            store_header(isa, header, copied())
            (header + 4).store((least.value.reduce(minimum) < LEAST_SAFE).to(i32))
