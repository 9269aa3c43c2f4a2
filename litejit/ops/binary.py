"""Elementwise operators of two inputs, which broadcast against each other."""

from __future__ import annotations

from functools import reduce
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import ABOVE_RANK_4, MANY, NUMPY_CALL, Arrays, Elementwise, operator
from litejit.ops.checks import broadcast, check_like_type, check_quantized, check_same_type, check_shape, require
from litejit.ops.dtypes import (
    BFLOAT16,
    BYTES,
    COMPLEX64,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INDICES,
    INT8,
    INT16,
    INT32,
    INT64,
    NUMBERS,
    QUANTIZED,
    REALS,
    UINT32,
    Types,
)
from litejit.ops.fixed_point import (
    FIXED_POINT_WORK,
    INT32_MAX,
    Multiplier,
    bit_length,
    exact_log2,
    high_multiply,
    rescale,
    rescale_int64,
    rounding_shift,
    saturate,
    split,
    truncating_divide,
)
from litejit.ops.fused import Fused, is_quantized
from litejit.ops.quantization import Bounds, centre, store
from litejit.ops.transcendental import reciprocal

Affine = tuple[np.ndarray, np.ndarray]  # the factor and the offset of x * factor + offset


@frozen
class Binary(Elementwise):
    """y = f(a, b) for each pair of elements. `compute` takes arrays of any shapes that broadcast."""

    arity = (2, 2)
    function: ClassVar[np.ufunc]
    rescales: ClassVar[bool] = True  # false if it works on stored values as they are
    litert_types: ClassVar[Types] = ()  # those that 2.14 lacks, for which LiteRT works in float64
    cost: ClassVar[int] = 4  # of `real`, in the units of `work` for each element
    fixed_point_cost: ClassVar[int] = 1  # of `quantized`, in units of `FIXED_POINT_WORK`

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The function on floats and plain integers."""
        return self.function(a, b)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """From inputs less their zero points to the output less its own."""
        raise NotImplementedError

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        """Those that `quantized` applies."""
        raise NotImplementedError

    def left_shift(self, node: Node) -> int:
        """Of both inputs, before their multipliers."""
        return 0

    def bounds(self, node: Node) -> Bounds | None:
        return None

    def scales(self, node: Node) -> tuple[np.floating, ...]:
        """Of the inputs and the output, in the precision in which TFLite derives the multipliers."""
        real = np.float64 if node.input().dtype in self.litert_types else np.float32
        return tuple(real(tensor.quant.scale) for tensor in (node.input(0), node.input(1), node.output))

    def is_quantized(self, node: Node) -> bool:
        """Whether it goes through `quantized`."""
        return self.rescales and node.input().dtype in QUANTIZED and is_quantized(*node.inputs, node.output)

    def products_fit_int32(self, node: Node) -> bool:
        """Of the two inputs less their zero points. Only int16 with a zero point can pass 32 bits."""
        a, b = node.input(0), node.input(1)
        return b.dtype != INT16 or a.quant.zero_point == b.quant.zero_point == 0

    def rescale_product(self, node: Node, product: np.ndarray, multiplier: Multiplier) -> np.ndarray:
        return (rescale if self.products_fit_int32(node) else rescale_int64)(product, *multiplier)

    def check_types(self, node: Node) -> None:
        check_like_type(node.input(0), node.input(1), node.output)

    def shapes(self, node: Node) -> list[Shape]:
        a, b = node.input(0), node.input(1)
        self.check_types(node)
        if self.is_quantized(node):
            check_quantized(a, b, node.output)
            self.multipliers(node)
        return [broadcast([a.shape, b.shape])]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        (a, b), bounds = arrays, self.bounds(node)
        if self.is_quantized(node):
            return store(self.quantized(node, centre(a, node.input(0)), centre(b, node.input(1))), node.output, bounds)
        return np.clip(self.real(a, b), *bounds) if bounds and a.dtype.kind != "c" else self.real(a, b)

    def work(self, node: Node) -> int:
        if self.is_quantized(node):
            return self.fixed_point_cost * FIXED_POINT_WORK * (node.output.size + NUMPY_CALL)
        return self.cost * super().work(node)


@frozen
class Arithmetic(Fused, Binary):
    """A binary operator with a fused activation."""

    types = NUMBERS
    ignores_other_activations = True

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        """If input `position` is x * factor + offset and the other is `constant`: the output's factor and offset."""
        return None


def _common_scale(scales: tuple[np.floating, ...]) -> tuple[Multiplier, Multiplier, float]:
    """The multipliers that bring both inputs to twice the larger scale, and that scale."""
    a, b = float(scales[0]), float(scales[1])
    common = 2 * max(a, b)
    return split(a / common), split(b / common), common


@frozen
class Additive(Arithmetic):
    """y = rescale(rescale(a << left_shift) +- rescale(b << left_shift)), by the three `multipliers` in that order."""

    pot_scale_int16: bool = True

    def left_shift(self, node: Node) -> int:
        return 0 if self._plain_shifts(node) else 15 if node.output.dtype == INT16 else 20

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        if shifts := self._plain_shifts(node):
            return tuple(Multiplier(INT32_MAX, -shift) for shift in (*shifts, 0))  # this mantissa changes no int16
        first, second, common = _common_scale(self.scales(node))
        return first, second, split(common / (2 ** self.left_shift(node) * float(node.output.quant.scale)))

    def _plain_shifts(self, node: Node) -> tuple[int, int] | None:
        """For int16 with scales that are powers of two, TFLite only shifts each input right, by these amounts."""
        if node.output.dtype != INT16 or not self.pot_scale_int16:
            return None
        a, b, y = map(exact_log2, self.scales(node))
        if a is None or b is None or y is None or max(a, b) != y:
            return None
        return min(y - a, 31), min(y - b, 31)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        (first, second, output), shift = self.multipliers(node), self.left_shift(node)
        total = self.function(rescale(a << shift, *first), rescale(b << shift, *second))
        if output.exponent > 0:  # the reference aborts here, so there is no wrapping of its to follow
            return high_multiply(total, output.mantissa, max(31 - output.exponent, 1))
        return rescale(total, *output)


@operator("ADD")
class Add(Additive):
    function = np.add
    versions = {INT8: 2, INT16: 3, INT64: 4}
    quantizes_to = QUANTIZED

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        return factor, offset + constant


@operator("SUB")
class Sub(Additive):
    function = np.subtract
    versions = {INT8: 2, INT64: 4, INT16: 5, ABOVE_RANK_4: 3}
    quantizes_to = QUANTIZED

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        return (-factor, constant - offset) if position else (factor, offset - constant)


@operator("MUL")
class Mul(Arithmetic):
    """Two int16 inputs may have an 8-bit output. As in TFLite, the scales then count as 2^-15 and 2^-7."""

    types = (*NUMBERS, UINT32, COMPLEX64)
    function = np.multiply
    versions = {INT8: 2, INT16: 4, INT64: 5}
    quantizes_to = QUANTIZED

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        a, b, y = self.scales(node)
        return (split(a * b / y),)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if node.output.dtype != node.input().dtype:
            return rounding_shift(saturate(high_multiply(a, b, 15), 16), 8)
        return self.rescale_product(node, a * b, self.multipliers(node)[0])

    def check_types(self, node: Node) -> None:
        a, b, y = node.input(0), node.input(1), node.output
        narrows = a.dtype == INT16 and y.dtype in BYTES and self.is_quantized(node)
        check_like_type(a, b, a if narrows else y)
        require(a.dtype != COMPLEX64 or not self.fused_activation_function, "complex numbers take no fused activation")

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        return factor * constant, offset * constant

    def version(self, node: Node) -> int:
        scales = [tensor.quant.scale for tensor in (*node.inputs, *node.outputs) if tensor and tensor.quantization]
        magnifies = len(scales) == 3 and scales[0] * scales[1] >= scales[2]
        return max(super().version(node), 3 if magnifies else 1)


def _check_divisor(b: np.ndarray) -> None:
    require(b.dtype.kind == "f" or b.all(), "division by zero")


@operator("DIV")
class Div(Arithmetic):
    """Plain integers divide toward zero. A quantized division by zero saturates, and 0 / 0 is 0."""

    types = (*REALS, INT32)
    versions = {ABOVE_RANK_4: 2}
    litert_types = (INT8, INT16)
    fixed_point_cost = 4

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        a, b, y = self.scales(node)
        return (split(a / (b * y)),)

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        _check_divisor(b)
        return a / b if a.dtype.kind == "f" else truncating_divide(a, b)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        ((mantissa, exponent),) = self.multipliers(node)
        inverse, length = reciprocal(np.maximum(np.abs(b), 1))
        a = np.where(b < 0, -a, a)
        headroom = np.where(a < 0, 32 - bit_length(np.maximum(-2 * a - 1, 1)), 31 - bit_length(a))
        quotient = high_multiply(high_multiply(a << headroom, inverse), mantissa)
        y = rounding_shift(quotient, np.clip(length - 1 + headroom - exponent, 0, 62))
        return np.where(b == 0, np.sign(a) * INT32_MAX, y)

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        return None if position else (factor / constant, offset / constant)


@operator("SQUARED_DIFFERENCE")
class SquaredDifference(Binary):
    """y = rescale((rescale(a << 7) - rescale(b << 7))^2), by the three `multipliers` in that order."""

    types = (*FLOATS, INT8, INT32)
    versions = {INT8: 2}
    quantizes_to = (INT8,)

    def left_shift(self, node: Node) -> int:
        return 7

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        first, second, common = _common_scale(self.scales(node))
        return first, second, split(common**2 / (4 ** self.left_shift(node) * float(node.output.quant.scale)))

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.square(a - b)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        (first, second, output), shift = self.multipliers(node), self.left_shift(node)
        return rescale(self.real(rescale(a << shift, *first), rescale(b << shift, *second)), *output)


@operator("PRELU")
class Prelu(Binary):
    """y = a where a >= 0, otherwise a * b; the two `multipliers` serve those two cases."""

    types = REALS
    litert_types = (INT16,)
    quantizes_to = BYTES
    homogeneous = True

    def check_types(self, node: Node) -> None:
        a, b = node.input(0), node.input(1)
        narrow_slopes = (a.dtype, b.dtype) == (INT16, INT8) and self.is_quantized(node)
        check_like_type(a, a if narrow_slopes else b, node.output)

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        a, b, y = self.scales(node)
        return split(a / y), split(a * b / y)

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a >= 0, a, a * b)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        above, below = self.multipliers(node)
        return np.where(a >= 0, rescale(a, *above), self.rescale_product(node, a * b, below))


@frozen
class Extremum(Binary):
    """As in the reference, the result is b if either is NaN."""

    types = (*NUMBERS, BFLOAT16)
    rescales = False
    options_table = "MaximumMinimumOptions"
    versions = {INT8: 2, INT16: 4, ABOVE_RANK_4: 3}
    quantizes_to = QUANTIZED
    shares_scale = True


@operator("MAXIMUM")
class Maximum(Extremum):
    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a > b, a, b)


@operator("MINIMUM")
class Minimum(Extremum):
    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a < b, a, b)


@operator("POW")
class Pow(Binary):
    types = (*FLOATS, INT32)
    function = np.power
    cost = 16

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        require(b.dtype.kind == "f" or (b >= 0).all(), "it cannot raise integers to negative integer powers")
        return super().real(a, b)


@operator("ATAN2")
class Atan2(Binary):
    types = (*FLOATS, BFLOAT16, FLOAT64)
    function = np.arctan2
    cost = 16


@frozen
class Flooring(Binary):
    """Division that rounds toward -infinity, or its remainder."""

    types = (*FLOATS, INT8, INT16, *INDICES)
    rescales = False
    cost = 64  # a float remainder takes time in proportion to the quotient's exponent

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        _check_divisor(b)
        return self.function(a, b)


@operator("FLOOR_DIV")
class FloorDiv(Flooring):
    function = np.floor_divide
    versions = {FLOAT32: 2, INT8: 3, INT16: 3}

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.floor(np.divide(a, b, dtype=np.float64)) if a.dtype.kind == "f" else super().real(a, b)


@operator("FLOOR_MOD")
class FloorMod(Flooring):
    function = np.mod
    versions = {INT8: 2, INT16: 2}


@operator("ADD_N")
class AddN(Elementwise):
    types = (*FLOATS, INT32)
    arity = (1, MANY)

    def shapes(self, node: Node) -> list[Shape]:
        check_same_type(node.input(), node.output)
        for position in range(len(node.inputs)):
            check_same_type(node.input(), node.input(position))
            check_shape(node.input(position), node.input().shape)
        return [node.input().shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return reduce(np.add, arrays)
