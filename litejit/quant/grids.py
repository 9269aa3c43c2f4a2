"""The values that a matrix of weights may be rounded to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.graph import Quantization, Tensor
from litejit.graph.tensor import Blocks
from litejit.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8
from litejit.quant.scales import SMALLEST_SCALE, Range, covering

BLOCK = 32  # weights with one scale; XNNPACK takes multiples of this
_SHRINKS = np.linspace(1.1, 0.75, 15)  # the scales that are tried for a block, over the least that clips nothing
_BLOCK_SCALES = 2.0**-17, 2.0**15  # between these, float16 holds every bfloat16


@dataclass(frozen=True)
class WeightGrid:
    """For weights with one row per output channel."""

    quantization: Quantization
    dtype: np.dtype = INT8
    bits: int | None = None

    @property
    def limits(self) -> tuple[int, int]:
        """How many steps below and above zero a weight may be. The specification keeps int8 weights off -128."""
        if self.dtype == UINT8:
            return -self.quantization.zero_point, 255 - self.quantization.zero_point
        return (-8, 7) if self.bits else (-127, 127)

    @property
    def scales(self) -> np.ndarray:
        """They broadcast to the rows."""
        blocks = self.quantization.blocks
        return blocks.scales.value.astype(FLOAT32).repeat(BLOCK, 1) if blocks else self.quantization.scales[:, None]

    def steps(self, rows: np.ndarray) -> np.ndarray:
        return np.clip(np.rint(rows / self.scales), *self.limits)

    def stored(self, rows: np.ndarray) -> np.ndarray:
        return (self.steps(rows) + self.quantization.zero_point).astype(self.dtype)


def unsigned(rows: np.ndarray, least_scale: float) -> WeightGrid:
    return WeightGrid(covering(Range.of(rows), UINT8, least_scale), UINT8)


def symmetric(rows: np.ndarray, axis: int | None, least_scales: np.ndarray | float = 0) -> WeightGrid:
    """int8, with a scale for each row if the tensor's `axis` of rows is given."""
    scales, least_scales = np.abs(rows).max(axis=1) / 127, np.maximum(least_scales, SMALLEST_SCALE)
    if axis is None:
        return WeightGrid(Quantization.of(max(scales.max() or 1, np.max(least_scales))))
    # A row of zeros takes any scale, so it takes one that is like the others.
    scales = np.where(scales > 0, scales, scales.max() or 1)
    return WeightGrid(Quantization.of(np.maximum(scales, least_scales), 0, axis))


def blockwise(rows: np.ndarray, name: str) -> WeightGrid:
    """int4, with the scale that leaves each block the least error.

    The file holds the scales as float16 and XNNPACK as bfloat16, so they are values that both types have.
    """
    blocks = np.ascontiguousarray(rows.reshape(-1, BLOCK).T, FLOAT32)
    fitting = np.maximum(blocks.max(axis=0) / 7, blocks.min(axis=0) / -8)
    best, least = fitting, np.full(len(fitting), np.inf)
    for shrink in _SHRINKS:
        scales = np.clip(fitting * shrink, *_BLOCK_SCALES).astype(BFLOAT16).astype(FLOAT32)
        errors = np.clip(np.rint(blocks / scales), -8, 7) * scales - blocks
        error = np.einsum("ij,ij->j", errors, errors)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    data = best.astype(FLOAT16).reshape(len(rows), -1)
    scales_tensor = Tensor(f"{name}.scales", FLOAT16, data.shape, data=data)
    return WeightGrid(Quantization.in_blocks(Blocks(scales_tensor, size=BLOCK)), bits=4)


def for_floats(rows: np.ndarray, name: str, bits: int) -> WeightGrid:
    """For a matrix that meets float values: 4 bits if they are asked for and its rows are whole blocks, or else 8."""
    return blockwise(rows, name) if bits == 4 and rows.shape[1] % BLOCK == 0 else symmetric(rows, 0)
