"""The reference's fixed-point arithmetic, instruction for instruction. It holds for every input and multiplier."""

from __future__ import annotations

from litejit.codegen.dsl import Vec, boolean, f32, i32, i64, maximum
from litejit.codegen.isa import Isa
from litejit.ops.fixed_point import INT32_MAX, INT32_MIN, MAX_EXPONENT
from litejit.ops.transcendental import Primitives, newton_inverse

# With these, the functions of `ops.transcendental` generate code for i64 values.
ON_I64 = Primitives(
    bit_length=lambda a: (
        64 - a.k.intrinsic(f"llvm.ctlz.{i64.mangle(a.lanes)}", i64, a.lanes, a, a.k.constant(boolean, 0))
    ),
    saturate=lambda a, bits: a.clamp(-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
    where=Vec.select,
)


def bit_length(a: Vec) -> Vec:
    """Of positive i32 lanes. With its second bit clear, a number cannot round up to the next power of two."""
    return ((a & ~(a >> 1)).to(f32).view(i32) >> 23) - 126


def reciprocal(isa: Isa, a: Vec) -> tuple[Vec, Vec]:
    """`transcendental.reciprocal` of positive i32 or i64 lanes, as i32 lanes."""
    if a.type is i64:
        length = ON_I64.bit_length(a)
        half, length = ((a << (63 - length)) >> 32).to(i32), length.to(i32)
    else:
        length = bit_length(a)
        half = a << (31 - length)
    on = ON_I64._replace(saturate=lambda x, _: x, high_multiply=lambda x, y, _: isa.high_multiply(x, x.like(y)))
    inverse = newton_inverse(half, 31, on)
    return inverse.apply("sadd.sat", inverse), length


def rounding_shift(a: Vec, bits: Vec | int) -> Vec:
    """a / 2^bits on i32 lanes, with ties away from zero."""
    bits = a.like(bits)
    mask = ~(a.like(-1) << bits)
    return (a >> bits) + ((a & mask) > (mask >> 1) - (a >> 31)).to(a.type)


def rescale(isa: Isa, a: Vec, mantissa: Vec, exponent: Vec) -> Vec:
    """`fixed_point.rescale` on i32 lanes; the multiplier is a pair of scalars or of vectors."""
    mantissa, exponent = a.like(mantissa), a.like(exponent)
    huge = exponent > MAX_EXPONENT
    held = a.clamp(huge.select(a.like(-1), INT32_MIN), huge.select(a.like(1), INT32_MAX))
    return rounding_shift(isa.high_multiply(held << exponent.clamp(0, MAX_EXPONENT), mantissa), maximum(-exponent, 0))
