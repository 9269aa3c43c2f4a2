"""Requantization by one to three float multiply-adds (FMAs), proved equal to the fixed-point rescale.

**The target.** For one channel, let a be the accumulator, (m, e) the multiplier, z the output's zero point, and
l = max(e, 0) and n = max(-e, 0) the left and right shifts. With [.] for 1 if true and 0 if false, the reference is

    q(a) = clamp(z + round_away(floor((a * 2^l * m + 2^30) / 2^31) / 2^n), low, high).

While m >= 0 and a * 2^l fits in 32 bits, q never falls as a grows. So it is fixed by its thresholds: for each level v
with low < v <= high, q(a) >= v exactly when a >= t(v), where

    h(v) = (v - z) * 2^n - floor(2^n / 2) + [v <= z and n > 0]
    t(v) = ceil((h(v) * 2^31 - 2^30) / (m * 2^l)).

If m = 0 then q is constant, and t(v) is -infinity for v <= z and +infinity for v > z. Any other function f that never
falls equals q after the clamp if

    f(t(v) - 1) < v <= f(t(v))    for every v.                                                                     (1)

An FMA with a positive slope never falls, so at most 510 inequalities prove a chain of them for every accumulator.

**Floats as integers.** The float32 values in [2^23, 2^24) are the integers, one for each bit pattern. Let C = 3 * 2^22
be the middle of that range, o the threshold of a level in the middle of the channel's, and d a small integer. An
accumulator that starts from the bits of C + d - o needs no conversion: read as a float, it is x = C + d + (a - o).
Likewise an FMA whose result is in the range rounds it to an integer, which then stands in the low bits.

**One FMA** computes w = round(x * s + b), for a float32 slope s near m * 2^(e - 31) and a whole addend b. Suppose that
w must reach L(v) at level v. Then (1) says, with u = (C + d) * s + b,

    max over v of (L(v) - 1/2 - s * (t(v) - o))  <  u  <  min over v of (L(v) - 1/2 - s * (t(v) - 1 - o)).         (2)

b sets the whole part of u, and d its fraction (see `shift_onto`). For a single FMA, L(v) = C + v.

**Two FMAs** are needed where (2) is empty: s has only 24 bits, and ties round away from zero, so that
h(z + 1) - h(z) is 2^n - 1 where all other gaps are 2^n. The first FMA then spreads the levels a period P apart, with s
near P * m * 2^(e - 31); each P rounds s differently. The second computes C + round(w * r - k), for a whole k and a
float32 r just above 1 / P. That reaches C + v when w reaches

    L(v) = floor((v + k - 1/2) / r) + 1.

With 1 / r = P - drift, the gaps between these are P, but for one of P - 1 in each 1 / drift levels. k puts that short
gap between z and z + 1 if the channel has levels on both sides of z, and otherwise far from all of its levels. The
first FMA is then found by (2).

**Three FMAs.** The short gap must be about 2^-n of a level, which holds P close to 2^n. Where no such P gives a good s,
a first FMA computes x' = g * x + (1 - g) * C = C + g * (x - C) exactly, for a gain g of 3, 5 or 7, and the slope s / g
rounds differently again.

The last FMA is negated. That keeps the low 16 bits and makes the high 16 negative, as `Isa.narrow` wants.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.ops.fixed_point import INT32_MAX, INT32_MIN, MAX_EXPONENT, Multiplier

MOST_FMAS = 3
CENTRE = 3 << 22  # C
BITS_OF_ZERO = int(np.float32(CENTRE).view(np.int32)) - CENTRE  # an integer in [2^23, 2^24) + this = its bits
RESULT_BITS = int(np.float32(-CENTRE).view(np.int32))  # a result + this = the bits that the last FMA leaves
_MARGIN = 2.0**-28  # covers float64's rounding in (2)
_LONGEST_PERIOD = 13  # as a power of two: all 255 levels must fit between two short gaps
_LARGE = 0x7E000000  # the bits of a float that is still far from infinite
_NEVER = 2**40  # a threshold that no accumulator reaches
# Rounds of the search: a gain, and the changes to the period that are tried at once.
_ROUNDS = ((1, [0]), (1, [-1, 1]), (1, [*range(-7, -1), *range(2, 8)]), *((gain, range(-6, 7)) for gain in (3, 5, 7)))
_BATCH = 256  # channels at a time, which keeps the tables of thresholds in cache

_Fma = tuple[np.ndarray, np.ndarray]  # slopes and addends


@dataclass(frozen=True)
class FmaChain:
    """For each channel: read `start` + accumulator as a float, apply the FMAs, and take the low 16 bits."""

    start: np.ndarray  # int32
    fmas: np.ndarray  # float32 [MOST_FMAS, 2, channels]: slopes and addends, the last FMA first
    count: np.ndarray  # how many FMAs each channel needs, or 0 if none were found; spare ones change nothing


def prove(multiplier: Multiplier, least: np.ndarray, most: np.ndarray, zero: int, low: int, high: int) -> FmaChain:
    """FMAs for clamp(rescale(a) + zero, low, high), where low <= high are both u8 or both i8. The caller clamps.

    Channel c is proved for least[c] <= a <= most[c].
    """
    mantissa, exponent = (np.broadcast_to(part, least.shape) for part in multiplier)
    least, most, growth = least.astype(np.int64), most.astype(np.int64), 2.0 ** np.maximum(exponent, 0)
    monotone = (mantissa >= 0) & (least * growth >= INT32_MIN) & (most * growth <= INT32_MAX)
    candidates = np.flatnonzero(monotone & (exponent <= MAX_EXPONENT) & (low < high))
    (start, count), fmas = np.zeros((2, len(least)), np.int64), np.zeros((MOST_FMAS, 2, len(least)))
    for part in (candidates[first : first + _BATCH] for first in range(0, len(candidates), _BATCH)):
        search = _Search(mantissa[part], exponent[part], least[part], most[part], zero, low, high)
        search.run()
        start[part], fmas[..., part], count[part] = search.start + BITS_OF_ZERO, search.fmas, search.count
    for bits in start + least, start + most:
        # Far from the thresholds, x need only be a positive finite float, and the result fit in 16 bits.
        x = bits.clip(0, _LARGE).astype(np.int32).view(np.float32).astype(np.float64)
        for slope, addend in fmas[::-1]:
            x = x * slope + addend
        count *= (bits > 0) & (bits < _LARGE) & (np.abs(x + CENTRE) < 32000)
    return FmaChain(start.astype(np.int32), fmas.astype(np.float32), count)


def _thresholds(mantissa: np.ndarray, exponent: np.ndarray, centred: np.ndarray) -> np.ndarray:
    """t(v) for each channel and each v - z in `centred`. One that lies outside int32 may be moved, but not into it."""
    unit, divisor = np.int64(1) << np.maximum(-exponent, 0)[:, None], (mantissa << np.maximum(exponent, 0))[:, None]
    h = (centred * unit - (unit >> 1) + ((centred <= 0) & (unit > 1))).clip(INT32_MIN, INT32_MAX + 1)
    thresholds = -(((1 << 30) - (h << 31)) // np.maximum(divisor, 1))
    thresholds[mantissa == 0] = np.where(centred > 0, _NEVER, -_NEVER)
    return thresholds


class _Search:
    """The search for the FMAs of some channels. Arrays are indexed by channel, and then by level."""

    def __init__(
        self, mantissa: np.ndarray, exponent: np.ndarray, least: np.ndarray, most: np.ndarray, zero: int, low: int,
        high: int,
    ) -> None:  # fmt: skip
        self.zero, self.levels = zero, np.arange(low + 1, high + 1)
        self.right_shift = np.maximum(-exponent, 0)
        self.slope = mantissa * 2.0 ** (exponent - 31)
        thresholds = _thresholds(mantissa, exponent, self.levels - zero)
        reached, missed = thresholds <= most[:, None], thresholds > least[:, None]  # each by some accumulator
        lowest, highest = high - missed.sum(1), low + reached.sum(1)
        self.middle = (lowest + highest + 1) // 2
        self.crosses_zero = (lowest < zero) & (zero < highest) & (self.right_shift > 0)
        self.origin = np.take_along_axis(thresholds, np.maximum(self.middle - low - 1, 0)[:, None], 1)[:, 0]
        self.origin = self.origin.clip(least, most)
        # t(v) - o and t(v) - 1 - o, held to the accumulator's range; infinite where that side of (1) cannot occur.
        self.at = np.where(reached, np.maximum(thresholds, least[:, None]) - self.origin[:, None], np.inf)
        self.below = np.where(missed, np.minimum(thresholds - 1, most[:, None]) - self.origin[:, None], -np.inf)
        self.reach = np.maximum(np.abs(np.where(reached, self.at, 0)), np.abs(np.where(missed, self.below, 0))).max(1)

        # What is found so far: a channel with a single level needs one FMA, of slope 0.
        self.start, self.count = CENTRE - self.origin, (lowest == highest).astype(np.int64)
        self.fmas = np.zeros((MOST_FMAS, 2, len(least)))
        self.fmas[1:, 0], self.fmas[0, 1] = 1, -CENTRE - lowest

    def run(self) -> None:
        for nudge in (0, 1, -1):
            if (which := np.flatnonzero((self.count == 0) & ~self.crosses_zero)).size:
                slope = nudged(self.slope[which], nudge)
                good, start, addend = self._fit(which, slope, self.levels + CENTRE)
                self._keep(which, good, start, [(-slope, -addend)])
        for gain, changes in _ROUNDS:
            if (which := np.flatnonzero(self.count == 0)).size:
                self._try_period(np.tile(which, len(changes)), np.repeat(changes, len(which)), gain)

    def _keep(self, which: np.ndarray, good: np.ndarray, start: np.ndarray, fmas: list[_Fma]) -> None:
        """Record each channel's first good candidate."""
        channels, first = np.unique(which[good], return_index=True)
        self.start[channels], self.count[channels] = start[good][first], len(fmas)
        self.fmas[: len(fmas), :, channels] = np.array(fmas)[..., good][..., first]

    def _try_period(self, which: np.ndarray, change: np.ndarray, gain: int) -> None:
        """Two FMAs, or three if there is a gain. `change` varies P, or s where P is too short to vary."""
        crosses, bits = self.crosses_zero[which], self.right_shift[which]
        short = bits < 7
        period = (1 << bits.clip(1, np.where(crosses, 20, _LONGEST_PERIOD))) + np.where(short, 0, 2 * change)
        slope = nudged(self.slope[which] * period / gain, np.where(short, change, 0))

        r = (1 / period * (1 + 3 * 2.0**-23)).astype(np.float32)
        r = (r.view(np.int32) | 1).view(np.float32).astype(np.float64)  # an odd mantissa meets no ties
        drift = period - 1 / r
        # The short gap nearest to w = C, by its number; a half stands for the middle between two of them.
        gap = np.round(CENTRE * drift / period - 0.5 * ~crosses) + 0.5 * ~crosses
        k = np.floor(gap / drift + 0.5) - np.where(crosses, self.zero, self.middle[which])
        wanted = np.floor((self.levels + k[:, None] - 0.5) / r[:, None]) + 1

        good, start, addend = self._fit(which, slope, wanted.clip(1 << 23, 1 << 24), gain)
        first = [(np.full_like(slope, gain), np.full_like(slope, (1 - gain) * CENTRE))] if gain > 1 else []
        self._keep(which, good, start, [(-r, k - CENTRE), (slope, addend), *first])

    def _fit(
        self, which: np.ndarray, slope: np.ndarray, wanted: np.ndarray, gain: int = 1
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Solve (2) for L = `wanted`: whether there is a solution, the start C + d - o, and the addend b.

        L and u are counted from the middle level's L, so that float64 has bits to spare for their fractions.
        """
        wanted = np.broadcast_to(wanted, (len(which), len(self.levels)))
        middle = wanted[np.arange(len(which)), np.maximum(self.middle[which] - self.levels[0], 0)]
        heights, rise, base = wanted - (middle + 0.5)[:, None], slope * gain, CENTRE * slope
        lower = (heights - self.at[which] * rise[:, None]).max(1) + _MARGIN
        upper = (heights - self.below[which] * rise[:, None]).min(1) - _MARGIN
        aim = (lower + upper) / 2
        d = shift_onto(aim - base, rise, (upper - lower) / 2)
        whole = np.round(aim - base - d * rise)
        u, addend = base + d * rise + whole, whole + middle
        good = (lower < u) & (u < upper) & (addend == addend.astype(np.float32))
        # Wherever (2) was checked, both x and w must be among the floats that are the integers.
        good &= gain * (np.abs(d) + self.reach[which]) < 1 << 22
        good &= np.abs(middle + u - CENTRE) + rise * self.reach[which] < (1 << 22) - 1
        return good, CENTRE + d - self.origin[which], addend


def nudged(slope: np.ndarray, units: np.ndarray | int) -> np.ndarray:
    """The float32 that lies some units in the last place from the nearest one."""
    return (slope.astype(np.float32).view(np.int32) + np.int32(units)).view(np.float32).astype(np.float64)


def shift_onto(aim: np.ndarray, slope: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """A small integer d for which d * slope is within `tolerance` of `aim`, modulo 1, if one is found.

    Each convergent of the slope's continued fraction is a longer stride of d that moves the product by less.
    """
    shift, miss = np.zeros_like(slope), aim - np.round(aim)
    stride, move = np.ones_like(slope), slope - np.round(slope)
    last_stride, last_move = np.zeros_like(slope), np.ones_like(slope)
    while (busy := (np.abs(miss) >= tolerance) & (tolerance > 0) & (move != 0) & (np.abs(stride) < 1 << 21)).any():
        safe = np.where(busy, move, np.inf)
        count, quotient = np.round(miss / safe), np.round(last_move / safe)
        shift, miss = shift + count * stride, miss - count * move
        stride, last_stride = last_stride - quotient * stride, stride
        move, last_move = np.where(busy, last_move - quotient * move, 0), move
    return shift
