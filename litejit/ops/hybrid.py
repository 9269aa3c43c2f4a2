"""Dynamic-range ("hybrid") operators have integer weights and a float input, which most quantize as they run."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit.graph import Quantization, Tensor
from litejit.ops.dtypes import FLOAT32, INT8, UINT8
from litejit.ops.fixed_point import round_away


def is_symmetric(weights: Tensor) -> bool:
    """Whether TFLite reads them as signed, with zero point 0, whatever the file says: early converters said uint8."""
    return not weights.quant.blocks and (weights.dtype == INT8 or (weights.dtype == UINT8 and not weights.bits))


def as_read(weights: Tensor) -> Tensor:
    """The weights of a dynamic-range operator, with the type and the zero points that they really have."""
    quant = weights.quant
    if not is_symmetric(weights) or (weights.dtype == INT8 and not quant.zero_points.any()):
        return weights
    data = None if weights.data is None else weights.data.view(INT8)
    return replace(weights, dtype=INT8, quantization=Quantization.of(quant.scales, 0, quant.axis), data=data)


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
