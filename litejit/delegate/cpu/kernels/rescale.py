"""The reference's fixed-point rescale, instruction for instruction. It holds for every input and multiplier."""

from __future__ import annotations

from litejit.codegen.dsl import Vec, maximum, u32
from litejit.codegen.isa import Isa


def rounding_shift(a: Vec, bits: Vec | int) -> Vec:
    """a / 2^bits on i32 lanes, with ties away from zero."""
    bits = a.like(bits)
    half = (a.like(1).view(u32) << bits.view(u32)) >> 1
    magnitude = ((abs(a).view(u32) + half) >> bits.view(u32)).view(a.type)
    return (a < 0).select(-magnitude, magnitude)


def rescale(isa: Isa, a: Vec, mantissa: Vec, exponent: Vec) -> Vec:
    """`fixed_point.rescale` on i32 lanes; the multiplier is a pair of scalars or of vectors."""
    mantissa, exponent = a.like(mantissa), a.like(exponent)
    return rounding_shift(isa.high_multiply(a << maximum(exponent, 0), mantissa), maximum(-exponent, 0))
