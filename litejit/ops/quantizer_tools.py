"""The custom operators that Google's quantization tools put into a model."""

from __future__ import annotations

import math

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import Arrays, AxisMap, OnePass, operator, same_axes
from litejit.ops.checks import check_quantized, check_same_type, check_shape, check_type, require
from litejit.ops.dtypes import FLOAT16, FLOAT32, QUANTIZED
from litejit.ops.quantization import dequantize


@operator("aeq.hadamard_rotation")
class HadamardRotation(OnePass):
    """The orthonormal Walsh-Hadamard transform of each block of the last axis, which spreads outliers."""

    types = (FLOAT32,)
    hadamard_size: int = 0

    def shapes(self, node: Node) -> list[Shape]:
        x, size = node.input(), self.hadamard_size
        check_same_type(x, node.output)
        require(size > 0 and size.bit_count() == 1, f"its hadamard_size is {size}, which is not a power of 2")
        require(x.shape and x.shape[-1] and x.shape[-1] % size == 0, f"the rows of {x!r} are not blocks of {size}")
        return [x.shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        y = arrays[0]
        for level in range(self.hadamard_size.bit_length() - 1):
            a, b = y.reshape(-1, 2, 1 << level).swapaxes(0, 1)
            y = np.stack([a + b, a - b], 1)
        return y.reshape(node.output.shape) * np.float32(1 / math.sqrt(self.hadamard_size))

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.input().shape) - 1))

    def work(self, node: Node) -> int:
        return super().work(node) * self.hadamard_size.bit_length()


@operator("NumericVerify")
class NumericVerify(OnePass):
    """Takes a quantized tensor and the floats that it stands for, and gives its error."""

    types = (*QUANTIZED, FLOAT16)
    arity = (2, 2)
    tolerance: float = 0.0  # in steps of the scale; under 0.1 nothing is checked
    log_if_failed: bool = False  # an error past the tolerance fails the call

    @property
    def checks(self) -> bool:
        return self.log_if_failed and self.tolerance >= 0.1

    def shapes(self, node: Node) -> list[Shape]:
        check_quantized(node.input())
        check_type(node.input(1), [FLOAT32])
        check_type(node.output, [FLOAT32])
        check_shape(node.input(1), node.input().shape)
        return [node.input().shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = node.input()
        errors = (arrays[0] if x.dtype == FLOAT16 else dequantize(arrays[0], x)) - arrays[1]
        if self.checks:
            largest, allowed = np.abs(errors).max(initial=0), self.tolerance * (x.quant.scale if x.quantization else 0)
            require(not largest > allowed, f"{x!r} is off by {largest:g}, where the tolerance allows {allowed:g}")
        return errors
