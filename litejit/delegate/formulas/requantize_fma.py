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
a first FMA computes x' = g * x + (1 - g) * C = C + g * (x - C) exactly, for a small odd gain g, and the slope s / g
rounds differently again.

The last FMA is negated. That keeps the low 16 bits and makes the high 16 negative, as `Isa.narrow` wants.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise, product

import numpy as np

from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import INT32_MAX, INT32_MIN, MAX_EXPONENT, Multiplier, rescale

MOST_FMAS = 3
CENTRE = 3 << 22  # C
BITS_OF_ZERO = int(np.float32(CENTRE).view(np.int32)) - CENTRE  # an integer in [2^23, 2^24) + this = its bits
RESULT_BITS = int(np.float32(-CENTRE).view(np.int32))  # a result + this = the bits that the last FMA leaves
_MARGIN = 2.0**-28  # covers float64's rounding in (2)
_LONGEST_PERIOD = 13  # as a power of two: all 255 levels must fit between two short gaps
_LARGE = 0x7E000000  # the bits of a float that is still far from infinite
# A change to the period with a nudge of the slope, the likeliest first; and the rounds, as a gain and some of those.
_CHANGES = np.array(sorted(product(range(-31, 32), range(-3, 4)), key=lambda pair: abs(pair[0]) + 2 * abs(pair[1])))
_ROUNDS = (
    *((1, _CHANGES[start:stop]) for start, stop in pairwise((0, 1, 3, 16, 64, len(_CHANGES)))),
    *((gain, _CHANGES[:24]) for gain in (3, 5, 7, 11)),
)
_MOST_TRIED = 4096  # in a round, over all its channels
_BATCH = 512  # channels at a time, which keeps the tables of thresholds in cache

_Fma = tuple[np.ndarray, np.ndarray]  # slopes and addends


@frozen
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


def _threshold(divisor: np.ndarray, unit: np.ndarray, centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """t(v) for m * 2^l, 2^n and v - z, and what rounding it up added to the dividend. Only a t(v) in int32 is right."""
    h = centred * unit - (unit >> 1) + ((centred <= 0) & (unit > 1))
    floor, excess = np.divmod((1 << 30) - (h << 31), divisor)
    return -floor, excess


class _Search:
    """The search for the FMAs of some channels. Tables are indexed by level, and then by channel.

    A channel's accumulators give the levels from `lowest` to `highest`. Between those, both sides of (1) are checked.
    Beyond them it is enough that f(least) >= lowest and f(most) < highest + 1, unless the clamp sees to that.
    """

    def __init__(
        self, mantissa: np.ndarray, exponent: np.ndarray, least: np.ndarray, most: np.ndarray, zero: int, low: int,
        high: int,
    ) -> None:  # fmt: skip
        self.zero, self.levels = zero, np.arange(low + 1.0, high + 1)[:, None]
        self.right_shift = np.maximum(-exponent, 0)
        self.slope = mantissa * 2.0 ** (exponent - 31)
        lowest, highest = (rescale(np.stack([least, most]), mantissa, exponent) + zero).clip(low, high)
        self.middle = (lowest + highest + 1) // 2
        self.crosses_zero = (lowest < zero) & (zero < highest) & (self.right_shift > 0)
        divisor, unit = np.maximum(mantissa << np.maximum(exponent, 0), 1), np.int64(1) << self.right_shift
        marks = np.stack([lowest + 1, self.middle, highest]) - zero
        (first, origin, last), (_, excess, _) = _threshold(divisor, unit, marks)
        self.origin = np.where(lowest < highest, origin, (least + most) // 2)
        bottom, top = np.where(lowest > low, least, first - 1), np.where(highest < high, most, last)
        self.reach = np.maximum(self.origin - bottom, top - self.origin)
        # The two outer levels, and the accumulators that are checked against them, less o.
        self.ends = np.stack([lowest, highest + 1.0])
        self.at_ends = np.where([lowest > low, highest < high], [least, most] - self.origin, [[np.inf], [-np.inf]])

        # t(v) - o, from its dividend counted from o * m * 2^l. Below 2^22, which `_fit` demands of the reach, float64
        # holds that dividend exactly, and rounds the quotient by less than 1 / m, so never onto a whole number.
        self.at = self.levels - self.middle
        self.at *= unit * 2.0**31
        self.at -= excess + ((self.middle <= zero) & (unit > 1)) * 2.0**31
        self.at[: max(zero - low, 0)] += (unit > 1) * 2.0**31
        self.at /= divisor.astype(np.float64)
        np.ceil(self.at, out=self.at)
        if (narrow := np.flatnonzero((lowest > low) | (highest < high))).size:
            inside = (lowest[narrow] < self.levels) & (self.levels <= highest[narrow])
            self.at[:, narrow] = np.where(inside, self.at[:, narrow], np.nan)

        # What is found so far: a channel with a single level needs one FMA, of slope 0.
        self.start, self.count = CENTRE - self.origin, (lowest == highest).astype(np.int64)
        self.fmas = np.zeros((MOST_FMAS, 2, len(least)))
        self.fmas[1:, 0], self.fmas[0, 1] = 1, -CENTRE - lowest

    def run(self) -> None:
        for nudge in (0, 1, -1):
            if not (which := np.flatnonzero((self.count == 0) & ~self.crosses_zero)).size:
                break
            slope = nudged(self.slope[which], nudge)
            good, start, addend = self._fit(which, slope, lambda levels: levels)
            self._keep(which, good, start, [(-slope, -addend)])
        for gain, changes in _ROUNDS:
            if not (which := np.flatnonzero((self.count == 0) & (gain * self.reach < 1 << 22))).size:
                break
            changes = changes[: _MOST_TRIED // len(which)]
            change, nudge = changes.repeat(len(which), 0).T
            self._try_period(np.tile(which, len(changes)), change, nudge, gain)

    def _keep(self, which: np.ndarray, good: np.ndarray, start: np.ndarray, fmas: list[_Fma]) -> None:
        """Record each channel's first good candidate."""
        channels, first = np.unique(which[good], return_index=True)
        chosen = good.nonzero()[0][first]
        self.start[channels], self.count[channels] = start[chosen], len(fmas)
        self.fmas[: len(fmas), :, channels] = np.array(fmas)[..., chosen]

    def _try_period(self, which: np.ndarray, change: np.ndarray, nudge: np.ndarray, gain: int) -> None:
        """Two FMAs, or three if there is a gain. `change` varies P, or s where P is too short to vary."""
        crosses, bits = self.crosses_zero[which], self.right_shift[which]
        short = bits < 7
        period = (1 << bits.clip(1, np.where(crosses, 20, _LONGEST_PERIOD))) + np.where(short, 0, change)
        slope = nudged(self.slope[which] * period / gain, nudge + short * change)

        r = (1 / period * (1 + 3 * 2.0**-23)).astype(np.float32)
        r = (r.view(np.int32) | 1).view(np.float32).astype(np.float64)  # an odd mantissa meets no ties
        drift = period - 1 / r
        # The short gap nearest to w = C, by its number; a half stands for the middle between two of them.
        # With an odd P, they all lie half of that distance further on.
        half = 0.5 * (crosses == (period % 2 == 1))
        gap = np.rint(CENTRE * drift / period - half) + half
        k = np.floor(gap / drift + 0.5) - np.where(crosses, self.zero, self.middle[which])

        def wanted(levels: np.ndarray) -> np.ndarray:
            steps = levels + (k - 0.5)  # the rest is done in place, as fresh pages cost more than the arithmetic
            np.floor(np.divide(steps, r, out=steps), out=steps)
            return np.add(steps, 1 - CENTRE, out=steps)

        good, start, addend = self._fit(which, slope, wanted, gain)
        first = [(np.full_like(slope, gain), np.full_like(slope, (1 - gain) * CENTRE))] if gain > 1 else []
        self._keep(which, good, start, [(-r, k - CENTRE), (slope, addend), *first])

    def _fit(
        self, which: np.ndarray, slope: np.ndarray, wanted: Callable[[np.ndarray], np.ndarray], gain: int = 1
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Solve (2) for L - C = `wanted`: whether there is a solution, the start C + d - o, and the addend b.

        u is counted from the middle level's L, so that float64 has bits to spare for its fraction.
        """
        middle, rise, base = wanted(self.middle[which]), slope * gain, CENTRE * slope
        gaps = self.at.take(which, 1)
        np.subtract(wanted(self.levels), np.multiply(gaps, rise, out=gaps), out=gaps)
        bottom, top = wanted(self.ends[:, which]) - self.at_ends[:, which] * rise
        lower = np.maximum(np.fmax.reduce(gaps), bottom) - (middle + 0.5) + _MARGIN
        upper = np.minimum(np.fmin.reduce(gaps) + rise, top) - (middle + 0.5) - _MARGIN
        aim = (lower + upper) / 2
        d = shift_onto(aim - base, rise, (upper - lower) / 2)
        whole = np.rint(aim - base - d * rise)
        u, addend = base + d * rise + whole, whole + middle + CENTRE
        good = (lower < u) & (u < upper) & (addend == addend.astype(np.float32))
        # Wherever (2) was checked, both x and w must be among the floats that are the integers.
        good &= gain * (np.abs(d) + self.reach[which]) < 1 << 22
        good &= np.abs(middle + u) + rise * self.reach[which] < (1 << 22) - 1
        return good, CENTRE + d - self.origin[which], addend


def nudged(slope: np.ndarray, units: np.ndarray | int) -> np.ndarray:
    """The float32 that lies some units in the last place from the nearest one."""
    return (slope.astype(np.float32).view(np.int32) + np.int32(units)).view(np.float32).astype(np.float64)


def shift_onto(aim: np.ndarray, slope: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """A small integer d for which d * slope is within `tolerance` of `aim`, modulo 1, if one is found.

    Each convergent of the slope's continued fraction is a longer stride of d that moves the product by less.
    """
    # Each of these is a value of d, and what is then left to go, modulo 1. They are paired to halve NumPy's calls.
    found, step, last = np.zeros((3, 2, len(slope)))
    found[1], step[0], step[1], last[1] = aim - np.rint(aim), 1, np.rint(slope) - slope, -1
    miss, busy = found[1], tolerance > 0
    while np.count_nonzero(busy := busy & (np.abs(miss) >= tolerance) & (step[1] != 0) & (np.abs(step[0]) < 1 << 21)):
        move = np.where(busy, step[1], np.inf)
        found -= np.rint(miss / move) * step
        step, last = last - np.rint(last[1] / move) * step, step
    return found[0]
