"""Operators that simulate or check a quantization in a float model."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import Arrays, Elementwise, operator
from litejit.ops.checks import check_quantized, check_shape, check_type, require
from litejit.ops.dtypes import FLOAT16, FLOAT32, QUANTIZED
from litejit.ops.fixed_point import round_away
from litejit.ops.outputs import check_outputs
from litejit.ops.quantization import dequantize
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

    def real(self, x: np.ndarray) -> np.ndarray:
        first, last = np.float32(self.narrow_range), np.float32(2**self.num_bits - 1)
        step = (np.float32(self.max) - np.float32(self.min)) / (last - first)
        zero = round_away(np.clip(first - np.float32(self.min) / step, first, last))
        low, high = (first - zero) * step, (last - zero) * step
        return round_away((np.fmin(np.fmax(x, low), high) - low) * (np.float32(1) / step)) * step + low


@operator("NumericVerify")
class NumericVerify(Elementwise):
    """The quantization debugger's custom operator: takes quantized values and float ones, and gives the errors."""

    types = (*QUANTIZED, FLOAT16)
    arity = (2, 2)
    tolerance: float = 0.0  # in steps of the scale; under 0.1 there is no check
    log_if_failed: bool = False  # whether an error past the tolerance stops the model

    def shapes(self, node: Node) -> list[Shape]:
        x, wanted = node.input(0), node.input(1)
        check_quantized(x)
        check_type(wanted, [FLOAT32])
        check_shape(wanted, x.shape)
        check_outputs(node, FLOAT32)
        return [x.shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = node.input()
        errors = dequantize(arrays[0], x) - arrays[1]
        if self.log_if_failed and self.tolerance >= 0.1:
            worst, allowed = np.abs(errors).max(initial=0), self.tolerance * (x.quant.scale if x.quantization else 0)
            require(not worst > allowed, f"an error of {worst:g} is out of range; the tolerance is {allowed:g}")
        return errors
