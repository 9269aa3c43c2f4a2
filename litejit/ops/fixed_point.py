"""TFLite's fixed-point primitives, on int64 arrays."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Integers = Any  # an int64 array or scalar, or a Python int
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
MAX_EXPONENT = 30  # TFLite's left shift is undefined past this
FIXED_POINT_WORK = 64  # what a few rescales of one element add to `Operator.work`
_HUGE = 2.0**200  # stands for any larger multiplier, infinity included


class Multiplier(NamedTuple):
    """The real number mantissa * 2^(exponent - 31): int64 scalars, or arrays with one value per channel."""

    mantissa: Integers
    exponent: Integers


def round_away(value: ArrayLike) -> np.ndarray:
    """The nearest whole number, with ties away from zero, in the type of `value`."""
    whole = np.trunc(value)
    return whole + np.trunc(2 * (value - whole)).astype(whole.dtype)


def exact_log2(scale: float | np.floating) -> int | None:
    """The power of two that a scale is, within the tolerance that TFLite allows; None if it is none."""
    power = math.log2(scale)
    return round(power) if abs(power - round(power)) < 1e-3 else None


def split(real: ArrayLike) -> Multiplier:
    """Write a real multiplier with a mantissa in [2^30, 2^31), or as zero if it is below 2^-32."""
    real = np.clip(np.asarray(real, np.float64), -_HUGE, _HUGE)
    if np.isnan(real).any():
        raise ValueError("its multiplier is NaN")
    fraction, exponent = np.frexp(real)
    mantissa = round_away(fraction * 2.0**31).astype(np.int64)
    carry = (mantissa == 2**31).astype(np.int64)
    mantissa, exponent = mantissa >> carry, exponent + carry
    kept = exponent >= -31
    return Multiplier(mantissa * kept, exponent * kept)


def high_multiply(a: Integers, b: Integers, bits: int = 31) -> Integers:
    """a * b / 2^bits, with ties toward +infinity."""
    return (a * b + (1 << (bits - 1))) >> bits


def rounding_shift(a: Integers, bits: Integers) -> Integers:
    """a / 2^bits, with ties away from zero."""
    half = (np.int64(1) << bits) >> 1
    return (a + half - ((a < 0) & (half > 0))) >> bits


def truncating_divide(a: Integers, b: Integers) -> Integers:
    """a / b toward zero, as in C."""
    return (a - np.fmod(a, b)) // b


def rounding_divide(a: Integers, b: Integers) -> Integers:
    """a / b for a positive b, with ties away from zero."""
    return np.sign(a) * ((np.abs(a) + b // 2) // b)


def saturate(a: Integers, bits: int = 32) -> Integers:
    return np.clip(a, -(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def bit_length(a: Integers) -> Integers:
    return np.frexp(a)[1].astype(np.int64)


def rescale(a: ArrayLike, mantissa: Integers, exponent: Integers) -> np.ndarray:
    """a * mantissa * 2^(exponent - 31), rounded twice. As in TFLite, the shifted `a` wraps to 32 bits.

    Past `MAX_EXPONENT`, every `a` but 0 gives a magnitude of at least 2^29, which the caller's clamp saturates.
    """
    a = np.asarray(a, np.int64)
    if np.any(huge := exponent > MAX_EXPONENT):
        a, exponent = np.where(huge, np.sign(a.astype(np.int32)), a), np.minimum(exponent, MAX_EXPONENT)
    shifted = (a << np.maximum(exponent, 0)).astype(np.int32).astype(np.int64)
    return rounding_shift(high_multiply(shifted, mantissa), np.maximum(-exponent, 0))


def narrow(mantissa: Integers) -> Integers:
    """A mantissa rounded to 16 bits."""
    return np.minimum((mantissa + 2**15) >> 16, 2**15 - 1)


def factor_and_shift(mantissa: Integers, exponent: Integers) -> tuple[Integers, Integers]:
    """The multiplier as factor / 2^shift, for `rescale_int64`. It stops at 2^16 or so, which saturates any int16."""
    return narrow(mantissa) << np.clip(exponent - 14, 0, 3), np.maximum(15 - exponent, 1)


def rescale_int64(a: np.ndarray, mantissa: Integers, exponent: Integers) -> np.ndarray:
    """The rescale of the 64-bit sums of int16 operators: a 16-bit mantissa and one rounding, ties toward +infinity."""
    factor, shift = factor_and_shift(mantissa, exponent)
    return (a * factor + (np.int64(1) << (shift - 1))) >> shift
