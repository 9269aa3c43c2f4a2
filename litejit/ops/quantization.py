"""Between real numbers and the integers that a quantized tensor stores."""

from __future__ import annotations

import numpy as np

from litejit.graph import Tensor
from litejit.ops.dtypes import FLOAT32, INTEGERS
from litejit.ops.fixed_point import round_away

Bounds = tuple[float, float]  # stored integers, or real numbers for a float tensor
Rows = slice | np.ndarray  # an index into a tensor's first axis
ALL = slice(None)


def centre(x: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Stored values less the zero point, as int64."""
    return x.astype(np.int64) - tensor.quant.zero_point


def store(centred: np.ndarray, tensor: Tensor, bounds: Bounds | None = None) -> np.ndarray:
    """Add the zero point, and clamp to `bounds` or else to the tensor's type."""
    quant = tensor.quant
    zero = _parameters(tensor, ALL)[1] if quant.per_channel else quant.zero_point
    return np.clip(centred + zero, *(bounds or tensor.limits)).astype(tensor.dtype)


def store_rounded(steps: np.ndarray, tensor: Tensor, bounds: Bounds | None = None) -> np.ndarray:
    """`store` for floats that count steps of the scale. Infinities saturate, and NaN gives the lowest value."""
    finite = np.fmin(np.fmax(steps, np.float32(-(2**24))), np.float32(2**24))
    return store(round_away(finite).astype(np.int64), tensor, bounds)


def quantize(real: np.ndarray, tensor: Tensor) -> np.ndarray:
    return store_rounded(np.asarray(real, FLOAT32) / _parameters(tensor, ALL)[0], tensor)


def dequantize(x: np.ndarray, tensor: Tensor, rows: Rows = ALL) -> np.ndarray:
    """The real values of `x`, which is `rows` of the tensor, in float32. The tensor may hold floats already."""
    real = x.astype(FLOAT32)
    if tensor.dtype in INTEGERS:
        scales, zero_points = _parameters(tensor, rows)
        if zero_points.any():
            real -= zero_points.astype(FLOAT32)
        real *= scales
    return real


def _parameters(tensor: Tensor, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The scales and zero points of these rows, in shapes that broadcast to theirs."""
    quant, rank = tensor.quant, len(tensor.shape)
    if not quant.per_channel:
        return quant.scales.reshape(()), quant.zero_points.reshape(())
    if quant.blocks:
        block, *grids = quant.blocks.layout(tensor.shape)
    else:
        block, shape = (1,) * rank, [-1 if axis == quant.axis else 1 for axis in range(rank)]
        grids = [quant.scales.reshape(shape), quant.zero_points.reshape(shape)]

    def spread(grid: np.ndarray) -> np.ndarray:
        if len(grid) != 1:
            grid = grid[np.arange(tensor.shape[0])[rows] // block[0]]
        grid = grid.astype(FLOAT32) if quant.blocks else grid
        for axis in range(1, rank):
            if grid.shape[axis] != 1:
                grid = grid.repeat(block[axis], axis)[(ALL,) * axis + (slice(tensor.shape[axis]),)]
        return grid

    return spread(grids[0]), spread(grids[1])
