"""What is kept of the values that a tensor takes: a histogram per channel, of a size that the data does not change."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from litejit.graph import Tensor

_SHIFT = 20  # a float32's exponent and the first 3 bits of its fraction name its bin: 8 bins an octave
_BINS = 128  # for each sign, so 16 octaves below the largest magnitude seen; bin 0 takes all that is smaller
_COUNTED = 2**16  # values binned from each input; the extremes come from all
_EVIDENCE = 1000  # with this many nonzero values seen, a channel's extreme is half believed
_MOST_CHANNELS = 4096  # a longer last axis is time or a vocabulary, and is treated as one channel


def channels(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.shape and 0 < tensor.shape[-1] <= _MOST_CHANNELS else 1


@dataclass(frozen=True)
class Distribution:
    """Channel c takes the value `gains[c] * centres[b]` with probability `shares[c, b]`."""

    low: np.ndarray  # the least value of each channel, or 0
    high: np.ndarray
    shares: np.ndarray
    centres: np.ndarray
    gains: np.ndarray
    count: int  # of the values seen in each channel

    @property
    def width(self) -> float:
        return float(self.high.max() - self.low.min())

    @property
    def uncertainty(self) -> np.ndarray:
        """From 0 to 1: how likely a channel is to go as far as any other, because it was too seldom active to tell."""
        return _EVIDENCE / (_EVIDENCE + self.count * self.nonzero)

    @property
    def reach(self) -> np.ndarray:
        """How far each channel is expected to go below zero (row 0) and above it (row 1)."""
        ends = np.abs([self.low, self.high], dtype=float)
        furthest = ends.max(axis=1, keepdims=True)
        return np.maximum(ends, 1e-3 * furthest) ** (1 - self.uncertainty) * furthest**self.uncertainty

    @property
    def values(self) -> np.ndarray:
        return np.clip(np.outer(self.gains, self.centres), self.low[:, None], self.high[:, None])

    @property
    def power(self) -> np.ndarray:
        return self.shares @ self.centres**2 * self.gains**2

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.power - (self.shares @ self.centres * self.gains) ** 2, 0)

    @property
    def nonzero(self) -> np.ndarray:
        return self.shares @ (self.centres != 0)

    def mapped(self, function: Callable[[np.ndarray], np.ndarray]) -> Distribution:
        """That of the results of a function that never falls. The gains must still be 1."""
        low, high = np.minimum(function(self.low), 0), np.maximum(function(self.high), 0)
        return replace(self, low=low, high=high, centres=function(self.centres))

    def scaled(self, gains: np.ndarray) -> Distribution:
        return replace(self, low=self.low * gains, high=self.high * gains, gains=self.gains * gains)


class Histogram:
    """Counts a tensor's values, one input at a time."""

    def __init__(self, tensor: Tensor) -> None:
        count = channels(tensor)
        self.low, self.high = np.zeros(count, np.float32), np.zeros(count, np.float32)
        self.counts = np.zeros((count, 2, _BINS), np.float32)
        self.count = 0
        self.top = _BINS - 1  # the magnitude code of the last bin
        self.starts = np.arange(count, dtype=np.int32) * (2 * _BINS)

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.low).all() and np.isfinite(self.high).all())

    def add(self, values: np.ndarray, rng: np.random.Generator) -> None:
        rows = values.reshape(-1, len(self.low))
        self.low = np.minimum(self.low, along_channels(np.minimum, rows))
        self.high = np.maximum(self.high, along_channels(np.maximum, rows))
        self.count += len(rows)
        self._grow(int(np.maximum(-self.low, self.high).max().view(np.int32)) >> _SHIFT)
        if rows.size > _COUNTED:
            rows = rows[rng.integers(len(rows), size=_COUNTED // rows.shape[1])]
        bits = rows.view(np.int32)
        bins = np.clip(((bits & 0x7FFFFFFF) >> _SHIFT) - (self.top - _BINS + 1), 0, _BINS - 1)
        np.add.at(self.counts.ravel(), (self.starts + bins + ((bits >> 31) & _BINS)).ravel(), np.float32(1))

    def distribution(self) -> Distribution:
        codes = np.arange(self.top - _BINS + 1, self.top + 1, dtype=np.int32)
        magnitudes = ((codes << _SHIFT) + (1 << _SHIFT - 1)).view(np.float32).astype(float)
        magnitudes[0] = 0
        counts = self.counts.reshape(len(self.low), -1)
        shares = counts / counts.sum(axis=1, keepdims=True)
        return Distribution(
            self.low, self.high, shares, np.append(magnitudes, -magnitudes), np.ones(len(counts)), self.count
        )

    def _grow(self, top: int) -> None:
        """Slide the bins up until the last is `top`."""
        steps = min(top - self.top, _BINS - 1)
        if steps > 0:
            self.counts[..., steps] += self.counts[..., :steps].sum(axis=-1)
            self.counts = np.pad(self.counts[..., steps:], [(0, 0), (0, 0), (0, steps)])
            self.top = top


def along_channels(function: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """Reduce rows to one. NumPy is slow on short rows, so they are first joined into longer ones."""
    joined = np.gcd(len(rows), 16)
    return function.reduce(function.reduce(rows.reshape(len(rows) // joined, -1)).reshape(joined, -1))
