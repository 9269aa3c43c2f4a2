"""FAKE_QUANT, which simulates a quantization in a float model."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import operator
from litejit.ops.checks import require
from litejit.ops.fixed_point import round_away
from litejit.ops.unary import Unary


@operator("FAKE_QUANT")
class FakeQuant(Unary):
    """Rounds to evenly spaced values from `min` to `max`, which are shifted so that 0 is one of them."""

    versions = {"narrow_range": 2}
    min: float = -6.0
    max: float = 6.0
    num_bits: int = 8
    narrow_range: bool = False  # there is one value fewer than the bits can hold

    def shapes(self, node: Node) -> list[Shape]:
        require(1 + self.narrow_range <= self.num_bits <= 16, f"it cannot quantize to {self.num_bits} bits")
        require(self.min < self.max, f"its range from {self.min} to {self.max} is empty")
        return super().shapes(node)

    def grid(self) -> tuple[np.float32, np.float32, np.float32]:
        """The least value, the greatest, and the step."""
        first, last = np.float32(self.narrow_range), np.float32(2**self.num_bits - 1)
        step = (np.float32(self.max) - np.float32(self.min)) / (last - first)
        zero = round_away(np.clip(first - np.float32(self.min) / step, first, last))
        return (first - zero) * step, (last - zero) * step, step

    def real(self, x: np.ndarray) -> np.ndarray:
        low, high, step = self.grid()
        return round_away((np.fmin(np.fmax(x, low), high) - low) * (np.float32(1) / step)) * step + low
