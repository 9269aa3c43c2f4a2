"""exp, reciprocals and their kin in fixed point, rounded step by step as TFLite does.

`bits` is the number of bits after the sign: 31 for int32 and 15 for int16. Results lie in [-1, 1) with `bits`
fraction bits unless stated otherwise.
"""

from __future__ import annotations

import math

import numpy as np

from litejit.ops.fixed_point import INT32_MAX, Integers, Multiplier, bit_length, high_multiply, rounding_shift, saturate


def constant(real: float, bits: int = 31) -> int:
    """A real number in (-1, 1) with `bits` fraction bits."""
    return int(rounding_shift(round(real * 2**31), 31 - bits))


def exp_negative(a: np.ndarray, integer_bits: int, bits: int = 31) -> np.ndarray:
    """exp(a) for a <= 0: a Taylor series about -1/8 for the last quarter, and one factor for each higher bit."""
    fraction_bits = bits - integer_bits
    quarter = 1 << (fraction_bits - 2)
    part = (a & (quarter - 1)) - quarter
    u = (part << integer_bits) + (1 << (bits - 3))
    u2 = high_multiply(u, u, bits)
    u3, u4 = high_multiply(u2, u, bits), high_multiply(u2, u2, bits)
    series = u + rounding_shift(high_multiply(rounding_shift(u4, 2) + u3, constant(1 / 3, bits), bits) + u2, 1)
    centre = constant(math.exp(-1 / 8), bits)
    result = saturate(centre + high_multiply(centre, series, bits), bits + 1)
    for power in range(-2, min(integer_bits, 5)):
        scaled = high_multiply(result, constant(math.exp(-(2.0**power)), bits), bits)
        result = np.where((part - a) >> (fraction_bits + power) & 1, scaled, result)
    return np.where(a == 0, (1 << bits) - 1, np.where(a < -(32 << fraction_bits), 0, result))


def _two_over_one_plus(a: Integers, bits: int) -> Integers:
    """2 / (1 + a) with two integer bits, by three Newton steps."""
    half = (a + (1 << bits)) >> 1
    x = constant(48 / 17 / 4, bits) + high_multiply(half, constant(-32 / 17 / 4, bits), bits)
    for _ in range(3):
        error = (1 << (bits - 2)) - high_multiply(half, x, bits)
        x = x + saturate(4 * high_multiply(x, error, bits), bits + 1)
    return x


def reciprocal(a: Integers) -> tuple[Integers, Integers]:
    """(r, n) such that 1 / a = r * 2^-(30 + n), for a positive a. n is the bit length of a."""
    length = bit_length(a)
    return saturate(2 * _two_over_one_plus(((a << 31) >> (length - 1)) - 2**31, 31)), length


def logistic16(a: np.ndarray, integer_bits: int) -> np.ndarray:
    positive = saturate(2 * _two_over_one_plus(exp_negative(-np.abs(a), integer_bits, 15), 15), 16)
    return np.where(a == 0, 2**14, np.where(a > 0, positive, 2**15 - 1 - positive))


def tanh16(a: np.ndarray, integer_bits: int) -> np.ndarray:
    """tanh(a) = 2 / (1 + exp(-2a)) - 1."""
    decayed = exp_negative(-np.abs(a), integer_bits + 1, 15)
    return np.sign(a) * saturate(4 * (_two_over_one_plus(decayed, 15) - 2**13), 16)


def inverse_sqrt(a: np.ndarray) -> Multiplier:
    """1 / sqrt(a) for a whole a, by five Newton steps with three integer bits. Zero counts as one."""
    pairs = (31 - bit_length(np.maximum(a, 1))) // 2 - 1
    normal = (a << 2 * np.maximum(pairs, 0)) >> 2 * np.maximum(-pairs, 0)
    half, x = rounding_shift(normal >> 1, 1), np.full_like(a, 2**28)
    for _ in range(5):
        cube = saturate(high_multiply(high_multiply(x, x), x) << 6)
        x = saturate((high_multiply(3 * 2**27, x) - high_multiply(half, cube)) << 3)
    mantissa = high_multiply(x, constant(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return Multiplier(np.where(a > 1, mantissa, INT32_MAX), np.where(a > 1, np.minimum(pairs - 11, 0), 0))
