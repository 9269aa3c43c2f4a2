"""8-bit binary operators in the reference's own integer arithmetic, which holds for all scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, boolean, i32, u8
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.elementwise.expression import ByteFormula, ExpressionBuilder, Value, Words
from litejit.delegate.cpu.kernels.elementwise.real import COMPARISONS, FUNCTIONS
from litejit.delegate.cpu.kernels.rescale import rescale
from litejit.delegate.cpu.storage import shift, zero_point
from litejit.graph import Node, Operation

_COMPARED_BITS = 8
_ZEROS, _LOW, _HIGH, _MULTIPLIERS = 0, 3, 4, 5  # where these are among the constants


@dataclass(frozen=True)
class FixedPoint(ByteFormula):
    kind: type[Operation]
    left_shift: int

    @property
    def cost(self) -> float:
        return 100 if self.kind is ops.Mul else 220

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        # A loop over the quarters keeps this rare and long formula quick to compile.
        k, size, words = constants.k, isa.vector_size, Words(constants, isa.lanes)
        spare = k.stack(2 * size)
        spare.store(values[0])
        (spare + size).store(values[1])
        with k.loop(size, step=isa.lanes) as start:
            a, b = ((spare + start + size * n).load(u8, isa.lanes).to(i32) - words(_ZEROS + n, i32) for n in (0, 1))
            y = self._centred(isa, words, a, b)
            if y.type is not boolean:
                y = y.clamp(words(_LOW, i32), words(_HIGH, i32)) + words(_ZEROS + 2, i32)
            (spare + start).store(y.to(u8))
        return spare.load(u8, size)

    def _centred(self, isa: Isa, words: Words, a: Vec, b: Vec) -> Vec:
        def scaled(x: Vec, number: int) -> Vec:
            return rescale(isa, x, words(_MULTIPLIERS + 2 * number, i32), words(_MULTIPLIERS + 2 * number + 1, i32))

        if self.kind is ops.Mul:
            return scaled(a * b, 0)
        if self.kind is ops.Prelu:
            return (a >= 0).select(scaled(a, 0), scaled(a * b, 1))
        combined = FUNCTIONS[self.kind][0](scaled(a << self.left_shift, 0), scaled(b << self.left_shift, 1))
        return combined if self.kind in COMPARISONS else scaled(combined, 2)


def bounds(node: Node[ops.Binary]) -> tuple[int, int]:
    """The least and greatest result, when it is held as u8."""
    stored = node.op.bounds(node)
    return (int(stored[0]) + shift(node.output, u8), int(stored[1]) + shift(node.output, u8)) if stored else (0, 255)


def covers(node: Node[ops.Binary]) -> bool:
    """False for division, and for a sum whose rescale would shift it out of 32 bits."""
    if isinstance(node.op, ops.Add | ops.Sub):
        return node.op.multipliers(node)[2].exponent <= 0
    return not isinstance(node.op, ops.Div)


def build(builder: ExpressionBuilder, node: Node[ops.Binary], values: Sequence[Value]) -> Value:
    op, (low, high) = node.op, bounds(node)
    centre = 0 if type(op) in COMPARISONS else zero_point(node.output, u8)
    left_shift = op.left_shift(node) if isinstance(op, ops.Add | ops.Sub | ops.SquaredDifference) else _COMPARED_BITS
    multipliers = [part for multiplier in op.multipliers(node) for part in multiplier]
    constants = [
        zero_point(node.input(0), u8),
        zero_point(node.input(1), u8),
        centre,
        low - centre,
        high - centre,
        *multipliers,
    ]
    return builder.add(FixedPoint(type(op), left_shift), u8, values, np.array(constants).astype(np.int32).tobytes())
