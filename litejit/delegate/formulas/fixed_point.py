"""Quantized binary operators in the reference's own integer arithmetic, which holds for all scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, boolean, i16, i32, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas.expression import ByteFormula, ExpressionBuilder, Formula, Value, Words
from litejit.delegate.formulas.real import COMPARISONS, FUNCTIONS
from litejit.delegate.formulas.rescale import rescale, rounding_shift
from litejit.delegate.formulas.storage import shift, zero_point
from litejit.graph import Node, Operation, is_8_bit

_ZEROS, _LOW, _HIGH, _MULTIPLIERS = 0, 3, 4, 5  # where these are among the constants


@dataclass(frozen=True)
class FixedPoint(Formula):
    """On inputs of any integer types, in i32 lanes."""

    kind: type[Operation]
    left_shift: int
    result: Type
    shrinks: bool  # no multiplier shifts left, and each exponent is stored negated

    @property
    def cost(self) -> float:
        return 25 if self.kind is ops.Mul else 55

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, len(values[0]))
        y = self._centred(isa, words, *(x.to(i32) - words(_ZEROS + number, i32) for number, x in enumerate(values)))
        if y.type is not boolean:
            y = y.clamp(words(_LOW, i32), words(_HIGH, i32)) + words(_ZEROS + 2, i32)
        return y.to(self.result)

    def _centred(self, isa: Isa, words: Words, a: Vec, b: Vec) -> Vec:
        def scaled(x: Vec, number: int) -> Vec:
            mantissa, exponent = (words(_MULTIPLIERS + 2 * number + part, i32) for part in (0, 1))
            if self.shrinks:
                return rounding_shift(isa.high_multiply(x, mantissa), exponent)
            return rescale(isa, x, mantissa, exponent)

        if self.kind is ops.Mul:
            return scaled(a * b, 0)
        if self.kind is ops.Prelu:
            return (a >= 0).select(scaled(a, 0), scaled(a * b, 1))
        combined = FUNCTIONS[self.kind][0](scaled(a << self.left_shift, 0), scaled(b << self.left_shift, 1))
        return combined if self.kind in COMPARISONS else scaled(combined, 2)


@dataclass(frozen=True)
class ByteFixedPoint(ByteFormula):
    """Loops over the quarters of a vector of bytes, which keeps this rare and long formula quick to compile."""

    quarter: FixedPoint

    @property
    def cost(self) -> float:
        return 4 * self.quarter.cost

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        k, size = constants.k, isa.vector_size
        spare = k.stack(2 * size)
        spare.store(values[0])
        (spare + size).store(values[1])
        with k.loop(size, step=isa.lanes) as start:
            quarters = [(spare + start + offset).load(u8, isa.lanes) for offset in (0, size)]
            (spare + start).store(self.quarter.apply(isa, constants, quarters))
        return spare.load(u8, size)


def _result_type(node: Node) -> Type:
    return i16 if node.output.dtype == np.int16 else u8


def bounds(node: Node[ops.Binary]) -> tuple[int, int]:
    """The least and greatest result, when it is held as u8 or i16."""
    type, stored = _result_type(node), node.op.bounds(node)
    low, high = (bound + shift(node.output, type) for bound in stored) if stored else type.limits
    return int(low), int(high)


def covers(node: Node[ops.Binary]) -> bool:
    """False for division, for whatever needs more than 32 bits, and for a product that narrows its type."""
    if isinstance(node.op, ops.Add | ops.Sub):
        return node.op.multipliers(node)[2].exponent <= 0
    if isinstance(node.op, ops.Mul | ops.Prelu):
        return node.op.products_fit_int32(node) and node.output.dtype == node.input().dtype
    return not isinstance(node.op, ops.Div)


def build(builder: ExpressionBuilder, node: Node[ops.Binary], values: Sequence[Value]) -> Value:
    op, result, (low, high) = node.op, _result_type(node), bounds(node)
    zeros = [zero_point(node.input(position), value.type) for position, value in enumerate(values)]
    centre = 0 if type(op) in COMPARISONS else zero_point(node.output, result)
    shrinks = all(multiplier.exponent <= 0 for multiplier in op.multipliers(node))
    multipliers = [part for m in op.multipliers(node) for part in (m.mantissa, -m.exponent if shrinks else m.exponent)]
    constants = np.array([*zeros, centre, low - centre, high - centre, *multipliers], np.int32)
    formula = FixedPoint(type(op), op.left_shift(node), result, shrinks)
    chosen = ByteFixedPoint(formula) if is_8_bit(node.input()) else formula
    return builder.add(chosen, result, values, constants.tobytes())
