"""Elementwise mathematical functions of one input."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.activations import Rescaling
from litejit.ops.base import Arrays, Elementwise, operator
from litejit.ops.checks import check_type
from litejit.ops.dtypes import (
    BFLOAT16,
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT64,
    FLOATS,
    INDICES,
    INT8,
    INT16,
    INT32,
    UINT8,
)
from litejit.ops.fixed_point import INT32_MAX, INT32_MIN, Multiplier, rescale, split
from litejit.ops.lookup import c_function
from litejit.ops.quantization import centre, dequantize, store, store_rounded
from litejit.ops.transcendental import inverse_sqrt
from litejit.ops.unary import Unary


@frozen
class Ufunc(Unary):
    """A function that NumPy has as it is."""

    function: ClassVar[np.ufunc]

    def real(self, x: np.ndarray) -> np.ndarray:
        return self.function(x)


@operator("NEG")
class Neg(Ufunc):
    types = (*FLOATS, BFLOAT16, INT8, INT16, *INDICES)
    rescales = False
    function = np.negative


@operator("SIGN")
class Sign(Ufunc):
    types = (*FLOATS, FLOAT64, INT32)
    function = np.sign


@operator("FLOOR")
class Floor(Ufunc):
    types = (*FLOATS, BFLOAT16)
    function = np.floor


@operator("CEIL")
class Ceil(Ufunc):
    function = np.ceil


@operator("ROUND")
class Round(Ufunc):
    types = (*FLOATS, BFLOAT16)
    function = np.rint


@operator("SQRT")
class Sqrt(Ufunc):
    types = (*FLOATS, INT8, INT16)
    function = np.sqrt

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        """The reference rounds this one down."""
        return store_rounded(np.floor(np.sqrt(dequantize(x, node.input())) / node.output.quant.scale), node.output)


@operator("SQUARE")
class Square(Ufunc):
    function = np.square


@operator("SIN")
class Sin(Ufunc):
    function = np.sin


@operator("COS")
class Cos(Ufunc):
    function = np.cos


@operator("LOGICAL_NOT")
class LogicalNot(Ufunc):
    types = (BOOL,)
    function = np.logical_not


@operator("LOG")
class Log(Ufunc):
    types = (*FLOATS, INT8, INT16)
    function = np.log

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        quant = node.output.quant
        return np.where(x > 0, c_function("logf")(x), np.float32(-32768 - quant.zero_point) * quant.scale)


@operator("EXP")
class Exp(Ufunc):
    types = (*FLOATS, INT8, INT16)
    function = np.exp
    versions = {INT8: 2, INT16: 2}

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        return c_function("expf")(x)


@operator("ABS")
class Abs(Rescaling):
    types = (*FLOATS, INT8, INT16, INT32)
    versions = {INT8: 2, UINT8: 2, INT16: 3, INT32: 5}
    takes_integers = True
    quantizes_to = (INT8, INT16)

    def real(self, x: np.ndarray) -> np.ndarray:
        return np.abs(x)

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        return store(rescale(np.abs(centre(x, node.input())), *self.multiplier(node)), node.output)


@operator("RSQRT")
class Rsqrt(Unary):
    types = (*FLOATS, INT8, INT16)
    versions = {INT8: 2}
    quantizes_to = (INT8,)

    def multiplier(self, node: Node) -> Multiplier:
        return split(1 / np.float64(np.sqrt(node.input().quant.scale) * node.output.quant.scale))

    def real(self, x: np.ndarray) -> np.ndarray:
        return np.float32(1) / np.sqrt(x)

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        return self.real(np.maximum(x, 0))

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        if x.dtype == INT16:
            return super().quantized(node, x)
        x = centre(x, node.input())
        root, output = inverse_sqrt(np.abs(x)), self.multiplier(node)
        y = rescale(rescale(1, root.mantissa, root.exponent + 20), output.mantissa, output.exponent - 20)
        return store(np.select([x > 0, x == 0], [y, INT32_MAX], INT32_MIN), node.output)


@frozen
class ComplexPart(Elementwise):
    """A real number from each complex one."""

    types = (COMPLEX64, COMPLEX128)

    def shapes(self, node: Node) -> list[Shape]:
        check_type(node.output, [np.finfo(node.input().dtype).dtype])
        return [node.input().shape]


@operator("COMPLEX_ABS")
class ComplexAbs(ComplexPart):
    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.abs(arrays[0].astype(COMPLEX128))


@operator("REAL")
class Real(ComplexPart):
    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return arrays[0].real


@operator("IMAG")
class Imag(ComplexPart):
    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return arrays[0].imag
