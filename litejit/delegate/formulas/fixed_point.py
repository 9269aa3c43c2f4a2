"""Quantized binary operators in the reference's own integer arithmetic, which holds for all scales."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, boolean, i16, i32, i64, maximum, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas.expression import ByteFormula, ExpressionBuilder, Formula, Value, Words
from litejit.delegate.formulas.real import COMPARISONS, FUNCTIONS
from litejit.delegate.formulas.rescale import bit_length, reciprocal, rescale, rounding_shift
from litejit.delegate.formulas.storage import shift, zero_point
from litejit.graph import Node, Operation, is_8_bit
from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import INT32_MAX, factor_and_shift, high_multiply


class Scaling(Enum):
    """How a multiplier is applied. Its constants are its mantissa, its exponent or shift, and half of that shift."""

    ANY = 20  # each value is its instructions
    HALVING = 1  # of a value whose lowest bit is clear
    PRODUCT = 8  # for an exponent of 0
    SHRINKING = 12  # for one from -30 to -1, of values that are at most 2^30 in magnitude
    WIDE = 24  # `rescale_int64`, of an int16 product that may pass 32 bits; its mantissa is the factor

    def apply(self, isa: Isa, x: Vec, mantissa: Vec, exponent: Vec, half: Vec) -> Vec:
        if self is Scaling.ANY:
            return rescale(isa, x, mantissa, exponent)
        if self is Scaling.WIDE:
            bits = exponent.to(i64)
            return ((x * mantissa.to(i64) + (x.like(1) << bits - 1)) >> bits).clamp(*i32.limits).to(i32)
        if self is Scaling.HALVING:
            return x >> 1
        product = isa.high_multiply(x, mantissa)
        return product if self is Scaling.PRODUCT else (product + half + (product >> 31)) >> exponent


_ZEROS, _LOW, _HIGH, _MULTIPLIERS = 0, 3, 4, 5  # where these are among the constants


@frozen
class FixedPoint(Formula):
    """On inputs of any integer types, in i32 lanes."""

    kind: type[Operation]
    left_shift: int
    result: Type
    scalings: tuple[Scaling, ...]  # of its multipliers
    symmetric: bool  # all its zero points are 0
    narrows: bool  # int16 to 8 bits
    saturates: bool  # its bounds are those of an int16, which costs less where LLVM knows it

    @property
    def cost(self) -> float:
        return 130 if self.kind is ops.Div else 8 + sum(scaling.value for scaling in self.scalings)

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, len(values[0]))
        a, b = (x.to(i32) - (0 if self.symmetric else words(_ZEROS + number, i32)) for number, x in enumerate(values))
        y = self._centred(isa, words, a, b)
        if y.type is not boolean:
            y = y.clamp(*i16.limits) if self.saturates else y.clamp(words(_LOW, i32), words(_HIGH, i32))
            y += 0 if self.symmetric else words(_ZEROS + 2, i32)
        return y.to(self.result)

    def _centred(self, isa: Isa, words: Words, a: Vec, b: Vec) -> Vec:
        def scaled(x: Vec, number: int) -> Vec:
            return self.scalings[number].apply(isa, x, *(words(_MULTIPLIERS + 3 * number + at, i32) for at in range(3)))

        if self.kind is ops.Div:
            return _divide(isa, a, b, words(_MULTIPLIERS, i32), words(_MULTIPLIERS + 1, i32))
        if self.kind is ops.Mul and self.narrows:
            return rounding_shift(high_multiply(a, b, 15).clamp(*i16.limits), 8)
        if self.kind in (ops.Mul, ops.Prelu):
            product = a.to(i64) * b.to(i64) if Scaling.WIDE in self.scalings else a * b
            return scaled(product, 0) if self.kind is ops.Mul else (a >= 0).select(scaled(a, 0), scaled(product, 1))
        combined = FUNCTIONS[self.kind][0](scaled(a << self.left_shift, 0), scaled(b << self.left_shift, 1))
        return combined if self.kind in COMPARISONS else scaled(combined, 2)


def _divide(isa: Isa, a: Vec, b: Vec, mantissa: Vec, exponent: Vec) -> Vec:
    inverse, length = reciprocal(isa, maximum(abs(b), 1))
    a = (b < 0).select(-a, a)
    headroom = 32 - bit_length((a < 0).select(~a, a) * 2 + 1)
    quotient = isa.high_multiply(isa.high_multiply(a << headroom, inverse), mantissa)
    bits = length - 1 + headroom - exponent
    y = (bits < 32).select(rounding_shift(quotient, bits.clamp(0, 31)), 0)
    return b.equals(0).select(a.clamp(-1, 1) * INT32_MAX, y)


@frozen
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
    """False for sums and narrowing products past 32 bits, and for 8-bit division, whose table is quicker."""
    if isinstance(node.op, ops.Add | ops.Sub):
        return node.op.multipliers(node)[2].exponent <= 0
    if isinstance(node.op, ops.Mul | ops.Prelu):
        return node.op.products_fit_int32(node) or not is_8_bit(node.output)
    return not (isinstance(node.op, ops.Div) and is_8_bit(node.input()))


def _scalings(node: Node[ops.Binary]) -> Iterator[Scaling]:
    """Only an int16 with a zero point can pass 2^30 when it is shifted or multiplied."""
    bounded = all(is_8_bit(x) or not x.quant.zero_point for x in map(node.input, (0, 1)))
    wide = isinstance(node.op, ops.Mul | ops.Prelu) and not node.op.products_fit_int32(node)
    for number, (mantissa, exponent) in enumerate(multipliers := node.op.multipliers(node)):
        if wide and number == len(multipliers) - 1:
            yield Scaling.WIDE
        elif isinstance(node.op, ops.Div) or not bounded or not -30 <= exponent <= 0:
            yield Scaling.ANY
        elif exponent:
            yield Scaling.SHRINKING
        else:
            yield Scaling.HALVING if mantissa == 2**30 and number < 2 and node.op.left_shift(node) else Scaling.PRODUCT


def build(builder: ExpressionBuilder, node: Node[ops.Binary], values: Sequence[Value]) -> Value:
    op, result, (low, high) = node.op, _result_type(node), bounds(node)
    zeros = [zero_point(node.input(position), value.type) for position, value in enumerate(values)]
    centre = 0 if type(op) in COMPARISONS else zero_point(node.output, result)
    scalings, multipliers = tuple(_scalings(node)), list[int]()
    for scaling, (mantissa, exponent) in zip(scalings, op.multipliers(node), strict=True):
        mantissa, exponent = factor_and_shift(mantissa, exponent) if scaling is Scaling.WIDE else (mantissa, exponent)
        multipliers += (
            (mantissa, -exponent, 1 << -exponent - 1) if scaling is Scaling.SHRINKING else (mantissa, exponent, 0)
        )
    constants = np.array([*zeros, centre, low - centre, high - centre, *multipliers], np.int32)
    narrows = result is u8 and not is_8_bit(node.input())
    symmetric, saturates = not any((*zeros, centre)), (low - centre, high - centre) == i16.limits
    formula = FixedPoint(type(op), op.left_shift(node), result, scalings, symmetric, narrows, saturates)
    chosen = ByteFixedPoint(formula) if is_8_bit(node.input()) and builder.isa.lanes > 1 else formula
    return builder.add(chosen, result, values, constants.tobytes())
