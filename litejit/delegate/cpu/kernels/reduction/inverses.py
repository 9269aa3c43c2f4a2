"""The reference's fixed-point reciprocal and inverse square root (see `ops.transcendental`), on i64 scalars."""

from __future__ import annotations

import math

from litejit.codegen.dsl import Vec, boolean, i64, maximum, minimum
from litejit.ops.fixed_point import INT32_MAX, INT32_MIN, high_multiply
from litejit.ops.transcendental import constant


def bit_length(a: Vec) -> Vec:
    return 64 - a.k.intrinsic("llvm.ctlz.i64", i64, None, a, a.k.constant(boolean, 0))


def _saturate(a: Vec) -> Vec:
    return a.clamp(INT32_MIN, INT32_MAX)


def reciprocal(a: Vec) -> tuple[Vec, Vec]:
    length = bit_length(a)
    half = (a << (63 - length)) >> 32
    x = high_multiply(half, constant(-32 / 17 / 4)) + constant(48 / 17 / 4)
    for _ in range(3):
        x += _saturate(4 * high_multiply(x, 2**29 - high_multiply(half, x)))
    return _saturate(2 * x), length


def inverse_sqrt(a: Vec) -> tuple[Vec, Vec]:
    pairs = ((31 - bit_length(maximum(a, 1))) >> 1) - 1
    normal = (a << 2 * maximum(pairs, 0)) >> 2 * maximum(-pairs, 0)
    half, x = high_multiply(normal >> 1, 1, 1), a.like(2**28)
    for _ in range(5):
        cube = _saturate(high_multiply(high_multiply(x, x), x) << 6)
        x = _saturate((high_multiply(x, 3 * 2**27) - high_multiply(half, cube)) << 3)
    mantissa = high_multiply(x, constant(math.sqrt(0.5))) << maximum(pairs - 11, 0)
    return (a > 1).select(mantissa, INT32_MAX), (a > 1).select(minimum(pairs - 11, 0), 0)
