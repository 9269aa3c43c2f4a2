"""Between real numbers and the integers that a quantized tensor stores."""

from __future__ import annotations

import numpy as np

from litejit.graph import Tensor
from litejit.ops.dtypes import FLOAT32, limits
from litejit.ops.fixed_point import round_away

Bounds = tuple[float, float]  # stored integers, or real numbers for a float tensor


def centre(x: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Stored values less the zero point, as int64."""
    return x.astype(np.int64) - tensor.quant.zero_point


def store(centred: np.ndarray, tensor: Tensor, bounds: Bounds | None = None) -> np.ndarray:
    """Add the zero point, and clamp to `bounds` or else to the tensor's type."""
    return np.clip(centred + tensor.quant.zero_point, *(bounds or limits(tensor.dtype))).astype(tensor.dtype)


def store_rounded(steps: np.ndarray, tensor: Tensor) -> np.ndarray:
    """`store` for floats that count steps of the scale. Infinities saturate, and NaN gives the lowest value."""
    finite = np.fmin(np.fmax(steps, np.float32(-(2**24))), np.float32(2**24))
    return store(round_away(finite).astype(np.int64), tensor)


def quantize(real: np.ndarray, tensor: Tensor) -> np.ndarray:
    return store_rounded(np.asarray(real, FLOAT32) / tensor.quant.scale, tensor)


def dequantize(x: np.ndarray, tensor: Tensor) -> np.ndarray:
    """The real values of `x`, in float32. The tensor may be quantized per channel, or hold floats already."""
    if tensor.dtype.kind == "f":
        return x.astype(FLOAT32)
    quant = tensor.quant
    shape = [-1 if axis == quant.axis else 1 for axis in range(x.ndim)] if quant.per_channel else []
    return (x.astype(FLOAT32) - quant.zero_points.astype(FLOAT32).reshape(shape)) * quant.scales.reshape(shape)
