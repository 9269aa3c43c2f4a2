"""Attention on int16, with every rounding of the nodes that it stands for.

A score may pass 32 bits, so each query is two rows of the tile: its high bytes and its low ones. A result does not,
since a row of probabilities adds up to little more than 2^15.
"""

from __future__ import annotations

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, concat, i16, i32, i64, maximum
from litejit.codegen.isa import Isa, Sums
from litejit.delegate.cpu.kernels.attention.kernel import QUERIES, VALUES, Frame, Sizes
from litejit.delegate.cpu.kernels.attention.packed import PackedAttend
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.matmul.int16 import RequantizeInt64
from litejit.delegate.cpu.kernels.reduction.batches import BATCH
from litejit.delegate.cpu.kernels.reduction.normalization import BATCH_VALUES
from litejit.delegate.cpu.kernels.reduction.softmax import Int16Softmax
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import factor_and_shift

_WORDS = 4  # of each product's parameters; those of the scores and of the results come first, and then the softmax's


def product_parameters(node: Node[ops.BatchMatmul]) -> np.ndarray:
    """The last ones that `RequantizeInt64` takes."""
    factor, shift = (int(np.ravel(part)[0]) for part in factor_and_shift(*node.op.multipliers(node)))
    half = 1 << shift - 1
    return np.array([factor, shift, half, half >> 32]).astype(np.int32).view(np.uint8)


def _requantize(f: Frame, product: int, sums: list[Vec]) -> list[Vec]:
    words = [f.k.constant(i32, value, f.isa.lanes) for value in (*i16.limits, 0)]
    words += [(f.parameters + 4 * (product * _WORDS + at)).broadcast(i32, f.isa.lanes) for at in range(_WORDS)]
    return [RequantizeInt64().apply(f.isa, f.parameters, [sum_, *words]).to(i16) for sum_ in sums]


@frozen
class Int16Attend(PackedAttend):
    """The probabilities take the place of the scores. Their own part of the memory is for the softmax's words."""

    method: Int16Softmax
    chunk, parts = 256, 2

    def score_type(self) -> Type:
        return i16

    def sizes(self, isa: Isa, keys: int) -> Sizes:
        sizes = super().sizes(isa, keys)
        return sizes._replace(probabilities=2 * sizes.scores)

    def stage(self, f: Frame, operand: int, index: Vec, target: Ptr) -> None:
        if operand != QUERIES:
            f.copy(operand, index, target, i16)
            return
        source = f.source(operand, index)
        for start, count in vectors(f.k, self.operands[operand].depth, 2 * f.isa.lanes):
            values = f.load(operand, source, start, count)
            (target + start * 2).store(values >> 8)
            (target + start * 2 + self.row_size(f.isa) // 2).store(values & 0xFF)

    def store_scores(self, f: Frame, sums: Sums, row: Vec, key: Vec) -> None:
        for i, (high, low) in enumerate(zip(sums[::2], sums[1::2], strict=True)):
            exact = [(a.value.to(i64) << 8) + b.value.to(i64) for a, b in zip(high, low, strict=True)]
            (f.scores + (row + i) * f.score_stride + key * 2).store(concat(_requantize(f, 0, exact)))

    def softmax(self, f: Frame) -> None:
        count = maximum(f.live, self.method.least_count)
        together = (f.k.index(BATCH_VALUES) // count).clamp(1, BATCH)
        places = f.scores, f.scores, f.parameters + 8 * _WORDS, f.probabilities
        self.method.normalize(f.isa, *places, f.count, together, f.score_stride >> 1, count)
        with f.k.loop(f.count) as row:  # the last key may be half of a pair
            (f.scores + row * f.score_stride + f.live * 2).store(f.k.constant(i16, 0))

    def finish(self, f: Frame, row: Vec, target: Ptr) -> None:
        for start, count in vectors(f.k, self.operands[VALUES].depth, f.isa.lanes):
            sums = (f.results + row * self.row_size(f.isa) + start * 4).load(i32, f.isa.lanes)
            (target + start * 2).store(_requantize(f, 1, [sums])[0], count)
