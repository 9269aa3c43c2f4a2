"""exp, reciprocals and their kin in fixed point, rounded step by step as TFLite does.

`bits` is the number of bits after the sign: 31 for int32 and 15 for int16. Results lie in [-1, 1) with `bits`
fraction bits unless stated otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from litejit.ops.fixed_point import INT32_MAX, Integers, Multiplier, bit_length, high_multiply, rounding_shift, saturate


class Primitives(NamedTuple):
    """What Python has no operator for. With these of its own, a kernel generates code from the functions below."""

    bit_length: Callable[[Integers], Integers]
    saturate: Callable[[Integers, int], Integers]
    where: Callable[[Integers, Integers, Integers], Integers]
    high_multiply: Callable[..., Integers] = high_multiply

    def minimum(self, a: Integers, b: Integers) -> Integers:
        return self.where(a < b, a, b)

    def maximum(self, a: Integers, b: Integers) -> Integers:
        return self.where(a > b, a, b)


NUMPY = Primitives(bit_length, saturate, np.where)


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


def newton_inverse(half: Integers, bits: int, on: Primitives = NUMPY) -> Integers:
    """1 / half, for a half in [1/2, 1), with two integer bits, by three Newton steps. No value needs more bits."""
    x = constant(48 / 17 / 4, bits) + on.high_multiply(half, constant(-32 / 17 / 4, bits), bits)
    for _ in range(3):
        error = (1 << (bits - 2)) - on.high_multiply(half, x, bits)
        x = x + on.saturate(4 * on.high_multiply(x, error, bits), bits + 1)
    return x


def _two_over_one_plus(a: Integers, bits: int, on: Primitives = NUMPY) -> Integers:
    return newton_inverse((a + (1 << bits)) >> 1, bits, on)


def _one_over_one_plus(a: Integers, on: Primitives) -> Integers:
    return on.saturate(2 * _two_over_one_plus(a, 31, on), 32)


def reciprocal(a: Integers, on: Primitives = NUMPY) -> tuple[Integers, Integers]:
    """(r, n) such that 1 / a = r * 2^-(30 + n), for a positive a. n is the bit length of a."""
    length = on.bit_length(a)
    return _one_over_one_plus(((a << (63 - length)) >> 31) - 2**31, on), length


def logarithm(a: Integers, on: Primitives = NUMPY) -> Integers:
    """log(a) with 26 fraction bits, for an a >= 1 with 19.

    With c = 2^(-1/4), write a = 2^n * r / c, where n is a multiple of 1/2 plus 1/4 and r is near c. Then log(a) is
    n * log(2) plus a rational function of r.
    """
    root_half, c = constant(math.sqrt(0.5)), constant(2**-0.25)
    excess = on.maximum(on.bit_length(a) - 31, 0)  # TFLite's 32 bits wrap where there is any
    a = a >> excess
    room, scaled_room = (31 - on.bit_length(x) for x in (a, high_multiply(a, root_half)))
    r = on.minimum(on.saturate(2 * high_multiply(a << room, root_half), 32), a << scaled_room)
    n = on.maximum(((11 - room) << 25) + 2**23, ((12 - scaled_room) << 25) - 2**23) + (excess << 25)

    p, q = (r + c + 1) >> 1, 2 * (r - c)
    square, k = high_multiply(q, q), 2**0.25
    numerator = high_multiply(q, r) + high_multiply(high_multiply(q, square), constant(11 / 240 * k))
    series = q + constant(2 / k - k) + high_multiply(square, constant(k / 20))
    inverse = _one_over_one_plus(high_multiply(p, series) + high_multiply(q, constant(k / 4)), on)
    rest = high_multiply((numerator + 32 + (numerator >> 63)) >> 6, inverse)  # the shift rounds ties away from zero
    return 2 * (high_multiply(n, constant(math.log(2))) + rest)


def logistic16(a: np.ndarray, integer_bits: int) -> np.ndarray:
    positive = saturate(2 * _two_over_one_plus(exp_negative(-np.abs(a), integer_bits, 15), 15), 16)
    return np.where(a == 0, 2**14, np.where(a > 0, positive, 2**15 - 1 - positive))


def tanh16(a: np.ndarray, integer_bits: int) -> np.ndarray:
    """tanh(a) = 2 / (1 + exp(-2a)) - 1."""
    decayed = exp_negative(-np.abs(a), integer_bits + 1, 15)
    return np.sign(a) * saturate(4 * (_two_over_one_plus(decayed, 15) - 2**13), 16)


def inverse_sqrt(a: Integers, on: Primitives = NUMPY) -> Multiplier:
    """1 / sqrt(a) for a whole a, by five Newton steps with three integer bits. Zero counts as one."""
    pairs = ((31 - on.bit_length(on.maximum(a, 1))) >> 1) - 1
    normal = (a << 2 * on.maximum(pairs, 0)) >> 2 * on.maximum(-pairs, 0)
    half, x = high_multiply(normal >> 1, 1, 1), 0 * a + 2**28
    for _ in range(5):
        cube = on.saturate(high_multiply(high_multiply(x, x), x) << 6, 32)
        x = on.saturate((high_multiply(x, 3 * 2**27) - high_multiply(half, cube)) << 3, 32)
    mantissa = high_multiply(x, constant(math.sqrt(0.5))) << on.maximum(pairs - 11, 0)
    return Multiplier(on.where(a > 1, mantissa, INT32_MAX), on.where(a > 1, on.minimum(pairs - 11, 0), 0))
