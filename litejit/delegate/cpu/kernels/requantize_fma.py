"""Requantization as one to three float multiply-adds, proved equal to the fixed-point rescale.

Requantization is a monotone step function of the accumulator with at most 255 steps. Another monotone function that
agrees with it at each step and just below it is equal to it everywhere, and that is checked here for each channel.

Floats in [2^23, 2^24) are the integers, one for each bit pattern. So an accumulator that starts from the right bits
is a float with no conversion, and a multiply-add whose result is in that range rounds it to an integer that stands in
its low bits. The sum, which is such an integer too, cannot give the line a fraction; moving the accumulator's start
does. Results are negative, which makes their high halves what `Isa.narrow` wants.

One line fails where a 24-bit slope is too coarse, and where steps on both sides of zero must round away from it. Then
a first line maps each step to a multiple of some period, whose choice refines the slope, and a second divides by the
period. The second one's slope is a little too steep, so that its steps slip by one unit just where zero is.
That leaves little choice of period, so where the slope is still too coarse a third line first multiplies by a small
integer, exactly.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.ops.fixed_point import INT32_MAX, INT32_MIN, Multiplier

MOST_LINES = 3
CENTRE = 3 << 22  # the middle of the range in which floats are the integers
BITS_OF_ZERO = int(np.float32(CENTRE).view(np.int32)) - CENTRE  # an integer in that range + this = its bits
RESULT_BITS = int(np.float32(-CENTRE).view(np.int32))  # a result + this = the bits that the last line leaves
_MARGIN = 2.0**-28  # covers float64's rounding in the checks below
_LONGEST_PERIOD = 13  # as a power of two: all 255 steps must fit between two slips
_LARGE = 0x7E000000  # the bits of a float that is still far from infinite
# Rounds of the search: a gain, and the changes to the period that are tried at once.
_ROUNDS = ((1, [0]), (1, [-1, 1]), (1, [*range(-7, -1), *range(2, 8)]), *((gain, range(-6, 7)) for gain in (3, 5, 7)))
_BATCH = 256  # channels at a time, which keeps the tables of steps in cache

_Line = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Lines:
    """x starts as the bits of `start` + accumulator, and passes through its lines; the result is its low half."""

    start: np.ndarray  # int32
    lines: np.ndarray  # float32 [MOST_LINES, 2, channels]: slopes and sums, the last line first
    count: np.ndarray  # how many lines each channel needs, or 0 if none were found; spare ones change nothing


def prove(multiplier: Multiplier, least: np.ndarray, most: np.ndarray, zero: int, low: int, high: int) -> Lines:
    """Lines for clamp(rescale(a) + zero, low, high), where 0 <= low <= high <= 255. The caller clamps.

    Channel c is proved for least[c] <= a <= most[c].
    """
    mantissa, exponent = (np.broadcast_to(part, least.shape) for part in multiplier)
    scale = np.ldexp(1.0, np.maximum(exponent, 0))
    fits = (mantissa >= 0) & (least * scale >= INT32_MIN) & (most * scale <= INT32_MAX) & (low < high)
    start, count = np.zeros((2, len(least)), np.int64)
    lines, candidates = np.zeros((MOST_LINES, 2, len(least))), np.flatnonzero(fits)
    for part in (candidates[first : first + _BATCH] for first in range(0, len(candidates), _BATCH)):
        steps = _Steps(mantissa[part], exponent[part], least[part], most[part], zero, low, high)
        steps.solve()
        start[part], lines[..., part], count[part] = steps.start + BITS_OF_ZERO, steps.lines, steps.count
    for bits in start + least, start + most:
        # Far from the steps the lines need only be monotone, and give what 16 bits can hold.
        x = bits.clip(0, _LARGE).astype(np.int32).view(np.float32).astype(np.float64)
        for slope, sum_ in lines[::-1]:
            x = x * slope + sum_
        count *= (bits > 0) & (bits < _LARGE) & (np.abs(x + CENTRE) < 32000)
    return Lines(start.astype(np.int32), lines.astype(np.float32), count)


class _Steps:
    """For each channel and each level above `low`, the least accumulator that reaches it."""

    def __init__(
        self, mantissa: np.ndarray, exponent: np.ndarray, least: np.ndarray, most: np.ndarray, zero: int, low: int,
        high: int,
    ) -> None:  # fmt: skip
        self.zero, self.levels = zero, np.arange(low + 1, high + 1)
        self.bits = np.maximum(-exponent, 0)
        self.slope = np.ldexp(mantissa, exponent - 31)
        values, unit = self.levels - zero, np.int64(1) << self.bits[:, None]
        shifted = (values * unit - (unit >> 1) + ((values <= 0) & (unit > 1))).clip(INT32_MIN, INT32_MAX + 1)
        edges = -(((1 << 30) - (shifted << 31)) // np.maximum(mantissa << np.maximum(exponent, 0), 1)[:, None])
        reached, missed = edges <= most[:, None], edges > least[:, None]
        lowest, highest = high - missed.sum(1), low + reached.sum(1)
        self.middle = (lowest + highest + 1) // 2
        self.kinked = (lowest < zero) & (zero < highest) & (self.bits > 0)
        self.origin = np.take_along_axis(edges, np.maximum(self.middle - low - 1, 0)[:, None], 1)[:, 0]
        self.origin = self.origin.clip(least, most)
        # The accumulators at and just below each step, from the origin; infinite where none can be there.
        self.at = np.where(reached, np.maximum(edges, least[:, None]) - self.origin[:, None], np.inf)
        self.below = np.where(missed, np.minimum(edges - 1, most[:, None]) - self.origin[:, None], -np.inf)
        self.reach = np.maximum(np.where(reached, self.at, 0).max(1), -np.where(missed, self.below, 0).min(1))

        # What is found so far.
        self.start, self.count = CENTRE - self.origin, (lowest == highest).astype(np.int64)
        self.lines = np.zeros((MOST_LINES, 2, len(least)))
        self.lines[1:, 0], self.lines[0, 1] = 1, -CENTRE - lowest  # right for a channel that has no step

    def solve(self) -> None:
        for nudge in (0, 1, -1):
            if (which := np.flatnonzero((self.count == 0) & ~self.kinked)).size:
                slope = nudged(self.slope[which], nudge)
                good, start, sum_ = self._fit(which, slope, self.levels + CENTRE)
                self._keep(which, good, start, [(-slope, -sum_)])
        for gain, changes in _ROUNDS:
            if (which := np.flatnonzero(self.count == 0)).size:
                self._try_period(np.tile(which, len(changes)), np.repeat(changes, len(which)), gain)

    def _keep(self, which: np.ndarray, good: np.ndarray, start: np.ndarray, lines: list[_Line]) -> None:
        channels, first = np.unique(which[good], return_index=True)
        self.start[channels], self.count[channels] = start[good][first], len(lines)
        self.lines[: len(lines), :, channels] = np.array(lines)[..., good][..., first]

    def _try_period(self, which: np.ndarray, change: np.ndarray, gain: int) -> None:
        # The reference slips by 2^-bits of a step, so a kinked channel's period must stay close to 2^bits.
        kinked, bits = self.kinked[which], self.bits[which]
        coarse = bits < 7
        period = (1 << bits.clip(1, np.where(kinked, 20, _LONGEST_PERIOD))) + np.where(coarse, 0, 2 * change)
        slope = nudged(self.slope[which] * period / gain, np.where(coarse, change, 0))

        steep = (1 / period * (1 + 3 * 2.0**-23)).astype(np.float32)
        steep = (steep.view(np.int32) | 1).view(np.float32).astype(np.float64)  # an odd mantissa meets no ties
        drift = period - 1 / steep  # how much each step slips
        slips = np.round(CENTRE * drift / period - 0.5 * ~kinked) + 0.5 * ~kinked
        offset = np.floor(slips / drift + 0.5) - np.where(kinked, self.zero, self.middle[which])
        levels = np.floor((self.levels + offset[:, None] - 0.5) / steep[:, None]) + 1

        good, start, sum_ = self._fit(which, slope, levels.clip(1 << 23, 1 << 24), gain)
        stretch = [(np.full_like(slope, gain), np.full_like(slope, (1 - gain) * CENTRE))] if gain > 1 else []
        self._keep(which, good, start, [(-steep, offset - CENTRE), (slope, sum_), *stretch])

    def _fit(
        self, which: np.ndarray, slope: np.ndarray, levels: np.ndarray, gain: int = 1
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A start and a sum with which round(x * slope + sum) reaches each level exactly at its step.

        Here x = CENTRE + gain * (start + a - CENTRE). Gives first whether they were found.
        """
        levels = np.broadcast_to(levels, (len(which), len(self.levels)))
        middle = levels[np.arange(len(which)), np.maximum(self.middle[which] - self.levels[0], 0)]
        heights, rise, base = levels - (middle + 0.5)[:, None], slope * gain, CENTRE * slope
        above = (heights - self.at[which] * rise[:, None]).max(1) + _MARGIN
        under = (heights - self.below[which] * rise[:, None]).min(1) - _MARGIN
        target = (above + under) / 2
        shift = shift_onto(target - base, rise, (under - above) / 2)
        whole = np.round(target - base - shift * rise)
        value, sum_ = base + shift * rise + whole, whole + middle
        good = (above < value) & (value < under) & (sum_ == sum_.astype(np.float32))
        good &= gain * (np.abs(shift) + self.reach[which]) < 1 << 22
        good &= np.abs(middle + value - CENTRE) + rise * self.reach[which] < (1 << 22) - 1
        return good, CENTRE + shift - self.origin[which], sum_


def nudged(slope: np.ndarray, units: np.ndarray | int) -> np.ndarray:
    """The float32 that lies some units in the last place from the nearest one."""
    return (slope.astype(np.float32).view(np.int32) + np.int32(units)).view(np.float32).astype(np.float64)


def shift_onto(target: np.ndarray, slope: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """A small integer n for which n * slope is within `tolerance` of `target`, modulo 1, if one is found.

    Each convergent of the slope's continued fraction is a longer stride that moves the product by less.
    """
    shift, miss = np.zeros_like(slope), target - np.round(target)
    stride, move = np.ones_like(slope), slope - np.round(slope)
    last_stride, last_move = np.zeros_like(slope), np.ones_like(slope)
    while (busy := (np.abs(miss) >= tolerance) & (tolerance > 0) & (move != 0) & (np.abs(stride) < 1 << 21)).any():
        safe = np.where(busy, move, np.inf)
        count, quotient = np.round(miss / safe), np.round(last_move / safe)
        shift, miss = shift + count * stride, miss - count * move
        stride, last_stride = last_stride - quotient * stride, stride
        move, last_move = np.where(busy, last_move - quotient * move, 0), move
    return shift
