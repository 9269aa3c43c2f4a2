"""Dynamic-range ("hybrid") operators quantize their float input as they run, one batch row at a time."""

from __future__ import annotations

import numpy as np

from litejit.ops.dtypes import FLOAT32
from litejit.ops.fixed_point import round_away


def quantize_rows(x: np.ndarray, asymmetric: bool) -> tuple[np.ndarray, np.ndarray]:
    """int8 values less their zero point, and each row's scale. Both are float32, with the rank of `x`."""
    axes = tuple(range(1, x.ndim))
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    if not asymmetric:
        reach = np.maximum(-low, high)
        reach[reach == 0] = 127
        return np.clip(round_away(x * (np.float32(127) / reach)), -127, 127), reach / np.float32(127)

    low, high = low.astype(np.float64), high.astype(np.float64)
    step = np.where(low == high, 1, (high - low) / 255)
    from_low = 128 + np.abs(low / step) < 127 + np.abs(high / step)
    zero = round_away(np.clip(np.where(from_low, -128 - low / step, 127 - high / step), -128, 127)).astype(FLOAT32)
    scale = step.astype(FLOAT32)
    return np.clip(round_away(x * (np.float32(1) / scale)), -128 - zero, 127 - zero), scale
