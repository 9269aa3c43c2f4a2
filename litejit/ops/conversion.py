"""Operators that change a tensor's type."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import Arrays, Elementwise, operator
from litejit.ops.checks import check_channel_quantized, check_dequantizable, check_one_scale, check_type, require
from litejit.ops.dtypes import (
    FIXED_SIZE,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INTEGERS,
    QUANTIZED,
    REALS,
    SHORT_FLOATS,
)
from litejit.ops.fixed_point import Multiplier, rescale, split
from litejit.ops.quantization import centre, dequantize, quantize, store
from litejit.ops.unary import Unary


@operator("QUANTIZE")
class Quantize(Unary):
    """From floats to a quantized type, per tensor or per channel, or from one quantization to another."""

    types = (*REALS, INT32)
    packs = True

    def multiplier(self, node: Node) -> Multiplier:
        return split(np.float64(node.input().quant.scale) / np.float64(node.output.quant.scale))

    def shapes(self, node: Node) -> list[Shape]:
        x, y = node.input(), node.output
        check_type(y, QUANTIZED if x.dtype in FLOATS else (*QUANTIZED, INT32))
        if x.dtype in FLOATS and y.quant.per_channel:
            check_channel_quantized(replace(y, shape=x.shape), y.quant.axis)
            require(y.quant.scales.all(), f"tensor {y.name!r} has a scale of 0")
        else:
            for tensor in (y,) if x.dtype in FLOATS else (x, y):
                check_one_scale(tensor)
        return [x.shape]

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        return store(rescale(centre(x, node.input()), *self.multiplier(node)), node.output)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        return quantize(x, node.output) if x.dtype in FLOATS else self.quantized(node, x)

    def version(self, node: Node) -> int:
        by_type = [{"int16": 2, "int4": 4, "uint4": 5}.get(y.type_name, 1) for y in node.outputs]
        return max(1, *by_type, 3 * any(y.quantization and y.quant.per_channel for y in node.outputs))


@operator("DEQUANTIZE")
class Dequantize(Unary):
    """From a quantized type, per tensor, channel or block, or from a short float, to floats."""

    types = (*REALS, *SHORT_FLOATS[1:])
    versions = {INT8: 2, INT16: 3, FLOAT16: 3}

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_type(node.output, FLOATS)
        if x.dtype in QUANTIZED:
            check_dequantizable(x)
        return [x.shape]

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        return dequantize(x, node.input())

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return dequantize(arrays[0], node.input())

    def version(self, node: Node) -> int:
        quant = node.input().quantization
        packed = {"int4": 6, "int2": 7, "uint4": 8}.get(node.input().type_name, 1)
        return max(packed, 5 if quant and quant.per_channel else super().version(node))


@operator("CAST")
class Cast(Elementwise):
    """Converts stored values as C does. Floats saturate, as does all that goes into 4 or 2 bits. NaN gives 0."""

    types = FIXED_SIZE
    packs = True

    def shapes(self, node: Node) -> list[Shape]:
        check_type(node.output, FIXED_SIZE)
        return [node.input().shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, dtype = arrays[0], node.output.dtype
        if x.dtype.kind == "c" != dtype.kind:
            x = x.real
        if x.dtype in SHORT_FLOATS or dtype in SHORT_FLOATS:
            x = x.astype(FLOAT32)
        if dtype in INTEGERS and (x.dtype.kind == "f" or node.output.bits):
            low, high = node.output.limits
            x = np.nan_to_num(x.astype(np.float64))
            return np.where(x >= high, dtype.type(high), np.maximum(x, low).astype(dtype))
        return x.astype(dtype)
