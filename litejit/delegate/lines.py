"""Requantization as one or two float multiply-adds, proved equal to the fixed-point rescale.

Requantization is a monotone step function of the accumulator with at most 255 steps. Another monotone function that
agrees with it at each step and just below it is equal to it everywhere, and that is checked here for each channel.

Floats in [2^23, 2^24) are the integers, one for each bit pattern. So an accumulator that starts from the right bits
is a float with no conversion, and a multiply-add whose result is in that range rounds it to an integer that stands in
its low bits. The sum, which is such an integer too, cannot give the line a fraction; moving the accumulator's start
does. Results are negative, which makes their high halves what `Isa.narrow` wants.

One line fails where a 24-bit slope is too coarse, and where steps on both sides of zero must round away from it. Then
a first line maps each step to a multiple of some period, whose choice refines the slope, and a second divides by the
period. The second one's slope is a little too steep, so that its steps slip by one unit just where zero is.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.ops.fixed_point import INT32_MAX, INT32_MIN, Multiplier

CENTRE = 3 << 22  # the middle of the range in which floats are the integers
BITS_OF_ZERO = int(np.float32(CENTRE).view(np.int32)) - CENTRE  # an integer in that range + this = its bits
_MARGIN = 2.0**-28  # covers float64's rounding in the checks below
_LONGEST_PERIOD = 13  # as a power of two: all 255 steps must fit between two slips
_ATTEMPTS = 16  # periods to try
_BATCH = 256  # channels at a time, which keeps the tables of steps in cache


@dataclass(frozen=True)
class Lines:
    """With x = the bits of `start` + accumulator, the result is the low half of fma(fma(x, *first), *second)."""

    start: np.ndarray  # int32
    first: np.ndarray  # float32 [2, channels]: slopes and sums; (1, 0) for a channel that needs one line only
    second: np.ndarray
    proved: np.ndarray  # whether each channel has lines at all

    @property
    def single(self) -> np.ndarray:
        return (self.first[0] == 1) & (self.first[1] == 0)


def prove(multiplier: Multiplier, least: np.ndarray, most: np.ndarray, zero: int, low: int, high: int) -> Lines:
    """Lines for clamp(rescale(a) + zero, low, high), where 0 <= low <= high <= 255. The caller clamps.

    Channel c is proved for least[c] <= a <= most[c].
    """
    mantissa, exponent = (np.broadcast_to(part, least.shape) for part in multiplier)
    scale = np.ldexp(1.0, np.maximum(exponent, 0))
    fits = (mantissa >= 0) & (least * scale >= INT32_MIN) & (most * scale <= INT32_MAX) & (low < high)
    table, proved, candidates = np.zeros((5, len(least))), np.zeros(len(least), bool), np.flatnonzero(fits)
    for part in (candidates[start : start + _BATCH] for start in range(0, len(candidates), _BATCH)):
        steps = _Steps(mantissa[part], exponent[part], least[part], most[part], zero, low, high)
        table[:, part], proved[part] = steps.solve()
    start, first, second = (table[0] + BITS_OF_ZERO).astype(np.int64), table[1:3], table[3:]
    for bits in start + least, start + most:
        # Far from the steps the lines need only be monotone, and give what 16 bits can hold.
        x = bits.clip(0, 0x7F000000).astype(np.int32).view(np.float32).astype(np.float64)
        proved &= (bits > 0) & (np.abs((x * first[0] + first[1]) * second[0] + second[1] + CENTRE) < 32000)
        proved &= bits < 0x7F000000
    return Lines(start.astype(np.int32), first.astype(np.float32), second.astype(np.float32), proved)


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
        self.flat = np.where(lowest == highest, lowest, -1)  # the one value of a channel that has no step
        self.middle = (lowest + highest + 1) // 2
        self.kinked = (lowest < zero) & (zero < highest) & (self.bits > 0)
        self.origin = np.take_along_axis(edges, np.maximum(self.middle - low - 1, 0)[:, None], 1)[:, 0]
        self.origin = self.origin.clip(least, most)
        # The accumulators at and just below each step, from the origin; infinite where none can be there.
        self.at = np.where(reached, np.maximum(edges, least[:, None]) - self.origin[:, None], np.inf)
        self.below = np.where(missed, np.minimum(edges - 1, most[:, None]) - self.origin[:, None], -np.inf)
        self.reach = np.maximum(np.where(reached, self.at, 0).max(1), -np.where(missed, self.below, 0).min(1))

    def solve(self) -> tuple[np.ndarray, np.ndarray]:
        """A column for each channel with its start and its two lines, and whether they were found."""
        table = np.array([[CENTRE], [1.0], [0], [0], [-CENTRE]]).repeat(len(self.flat), 1)
        table[0] -= self.origin
        table[4] -= self.flat
        open_ = self.flat < 0
        for nudge in (0, 1, -1):
            self._try_one_line(table, open_, np.flatnonzero(open_ & ~self.kinked), nudge)
        for attempt in range(_ATTEMPTS):
            self._try_two_lines(table, open_, np.flatnonzero(open_), attempt)
        return table, ~open_

    def _try_one_line(self, table: np.ndarray, open_: np.ndarray, which: np.ndarray, nudge: int) -> None:
        if which.size:
            slope = nudged(self.slope[which], nudge)
            good, start, sum_ = self._fit(which, slope, self.levels + CENTRE)
            table[:, which[good]] = np.stack([start, slope * 0 + 1, slope * 0, -slope, -sum_])[:, good]
            open_[which[good]] = False

    def _try_two_lines(self, table: np.ndarray, open_: np.ndarray, which: np.ndarray, attempt: int) -> None:
        if not which.size:
            return
        kinked, bits = self.kinked[which], self.bits[which]
        # The reference slips by 2^-bits of a step, so a kinked channel's period must stay close to 2^bits.
        change = (attempt + 1) // 2 * (-1) ** attempt
        natural = 1 << bits.clip(1, _LONGEST_PERIOD)
        coarse = bits < 7
        period = natural + np.where(coarse, 0, 2 * change)
        slope = nudged(self.slope[which] * period, np.where(coarse, change, 0))

        steep = (1 / period * (1 + 3 * 2.0**-23)).astype(np.float32)
        steep = (steep.view(np.int32) | 1).view(np.float32).astype(np.float64)  # an odd mantissa meets no ties
        drift = period - 1 / steep  # how much each step slips
        slips = np.round(CENTRE * drift / period - 0.5 * ~kinked) + 0.5 * ~kinked
        offset = np.floor(slips / drift + 0.5) - np.where(kinked, self.zero, self.middle[which])
        levels = np.floor((self.levels + offset[:, None] - 0.5) / steep[:, None]) + 1

        good, start, sum_ = self._fit(which, slope, levels)
        good &= (levels[:, 0] > 1 << 23) & (levels[:, -1] < 1 << 24)
        table[:, which[good]] = np.stack([start, slope, sum_, -steep, offset - CENTRE])[:, good]
        open_[which[good]] = False

    def _fit(
        self, which: np.ndarray, slope: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A start and a sum with which round((start + a) * slope + sum) reaches each level exactly at its step."""
        middle = np.broadcast_to(levels, (len(which), len(self.levels)))[:, len(self.levels) // 2]
        heights = levels - (middle + 0.5)[:, None]
        above = (heights - self.at[which] * slope[:, None]).max(1) + _MARGIN
        under = (heights - self.below[which] * slope[:, None]).min(1) - _MARGIN
        target = (above + under) / 2
        start = CENTRE + shift_onto(target - CENTRE * slope, slope, (under - above) / 2)
        whole = np.round(target - start * slope)
        value, sum_ = start * slope + whole, whole + middle
        good = (above < value) & (value < under) & (sum_ == sum_.astype(np.float32))
        good &= np.abs(start - CENTRE) + self.reach[which] < 1 << 22
        return good, start - self.origin[which], sum_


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
