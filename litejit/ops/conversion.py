"""Operators that change a tensor's type."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import (
    Arrays,
    Elementwise,
    operator,
)
from litejit.ops.checks import check_channel_quantized, check_quantized, check_type
from litejit.ops.dtypes import ANY, FLOAT16, FLOATS, INT8, INT16, INT32, QUANTIZED, REALS, limits
from litejit.ops.fixed_point import Multiplier, rescale, split
from litejit.ops.quantization import centre, dequantize, quantize, store
from litejit.ops.unary import Unary


@operator("QUANTIZE")
class Quantize(Unary):
    """From floats to a quantized type, or from one quantization to another."""

    types = (*REALS, INT32)

    def multiplier(self, node: Node) -> Multiplier:
        return split(np.float64(node.input().quant.scale) / np.float64(node.output.quant.scale))

    def shapes(self, node: Node) -> list[Shape]:
        x, y = node.input(), node.output
        check_type(y, QUANTIZED if x.dtype in FLOATS else (*QUANTIZED, INT32))
        check_quantized(x, y)
        if x.dtype not in FLOATS:
            self.multiplier(node)
        return [x.shape]

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        return store(rescale(centre(x, node.input()), *self.multiplier(node)), node.output)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        return quantize(x, node.output) if x.dtype in FLOATS else self.quantized(node, x)

    def version(self, node: Node) -> int:
        quant = node.output.quantization
        return 3 if quant and quant.per_channel else 2 if quant and node.output.dtype == INT16 else 1


@operator("DEQUANTIZE")
class Dequantize(Unary):
    """From a quantized type, per tensor or per channel, or from float16, to floats."""

    types = REALS
    versions = {INT8: 2, INT16: 3, FLOAT16: 3}

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_type(node.output, FLOATS)
        if x.dtype in QUANTIZED:
            check_channel_quantized(x, x.quant.axis)
        return [x.shape]

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        return dequantize(x, node.input())

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return dequantize(arrays[0], node.input())

    def version(self, node: Node) -> int:
        quant = node.input().quantization
        return 5 if quant and quant.per_channel else super().version(node)


@operator("CAST")
class Cast(Elementwise):
    """Converts stored values as C does. A float beyond an integer type's range saturates, and NaN gives 0."""

    def shapes(self, node: Node) -> list[Shape]:
        check_type(node.output, ANY)
        return [node.input().shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, dtype = arrays[0], node.output.dtype
        if x.dtype.kind == "c" != dtype.kind:
            x = x.real
        if x.dtype.kind == "f" and dtype.kind in "iu":
            low, high = limits(dtype)
            x = np.nan_to_num(x.astype(np.float64))
            return np.where(x >= high, dtype.type(high), np.maximum(x, low).astype(dtype))
        return x.astype(dtype)
