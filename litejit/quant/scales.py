"""From real values to scales, zero points and stored integers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from litejit.graph import Quantization
from litejit.ops.dtypes import INT16

SMALLEST_SCALE = 1e-12  # the product of two scales stays a normal float32


class Range(NamedTuple):
    """The real values that a tensor must be able to hold."""

    low: float
    high: float

    @classmethod
    def of(cls, values: np.ndarray) -> Range:
        return cls(float(values.min(initial=0)), float(values.max(initial=0)))


def covering(span: Range, dtype: np.dtype, least_scale: float = 0) -> Quantization:
    """The finest quantization that holds `span` and zero. TFLite's 16-bit tensors are symmetric."""
    low, high = min(span.low, 0), max(span.high, 0)
    if low == high:
        high = 1
    limits, least_scale = np.iinfo(dtype), max(least_scale, SMALLEST_SCALE)
    if dtype == INT16:
        return Quantization.of(max(max(-low, high) / limits.max, least_scale))
    scale = max((high - low) / 255, least_scale)
    return Quantization.of(scale, limits.min + round(-low / scale))


def same(a: Quantization, b: Quantization) -> bool:
    return a.scale == b.scale and a.zero_point == b.zero_point
