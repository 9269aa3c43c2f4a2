"""Elementwise operators of two inputs, which broadcast against each other."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import (
    ABOVE_RANK_4,
    MANY,
    Arrays,
    Elementwise,
    operator,
)
from litejit.ops.checks import (
    broadcast,
    check_like_type,
    check_quantized,
    check_same_type,
    check_shape,
    require,
)
from litejit.ops.dtypes import BYTES, FLOAT32, FLOATS, INDICES, INT8, INT16, INT32, INT64, NUMBERS, QUANTIZED
from litejit.ops.fixed_point import (
    INT32_MAX,
    Multiplier,
    bit_length,
    exact_log2,
    high_multiply,
    rescale,
    rounding_shift,
    split,
    truncating_divide,
)
from litejit.ops.fused import Fused
from litejit.ops.quantization import Bounds, centre, store
from litejit.ops.transcendental import reciprocal

Affine = tuple[np.ndarray, np.ndarray]  # the factor and the offset of x * factor + offset


@dataclass(frozen=True)
class Binary(Elementwise):
    """y = f(a, b) for each pair of elements. `compute` takes arrays of any shapes that broadcast."""

    arity = (2, 2)
    function: ClassVar[np.ufunc]
    rescales: ClassVar[bool] = True  # false if it works on stored values as they are

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The function on floats and plain integers."""
        return self.function(a, b)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """From inputs less their zero points to the output less its own."""
        raise NotImplementedError

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        """Those that `quantized` applies."""
        raise NotImplementedError

    def bounds(self, node: Node) -> Bounds | None:
        return None

    def scales(self, node: Node) -> tuple[np.float32, np.float32, np.float32]:
        return node.input(0).quant.scale, node.input(1).quant.scale, node.output.quant.scale

    def shapes(self, node: Node) -> list[Shape]:
        a, b = node.input(0), node.input(1)
        check_like_type(a, b, node.output)
        if self.rescales and a.dtype in QUANTIZED:
            check_quantized(a, b, node.output)
            self.multipliers(node)
        return [broadcast([a.shape, b.shape])]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        (a, b), bounds = arrays, self.bounds(node)
        if self.rescales and a.dtype in QUANTIZED:
            return store(self.quantized(node, centre(a, node.input(0)), centre(b, node.input(1))), node.output, bounds)
        return np.clip(self.real(a, b), *bounds) if bounds else self.real(a, b)


@dataclass(frozen=True)
class Arithmetic(Fused, Binary):
    """A binary operator with a fused activation."""

    types = NUMBERS

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        """If input `position` is x * factor + offset and the other is `constant`: the output's factor and offset."""
        return None


def _common_scale(scales: tuple[np.float32, ...]) -> tuple[Multiplier, Multiplier, float]:
    """The multipliers that bring both inputs to twice the larger scale, and that scale."""
    a, b = float(scales[0]), float(scales[1])
    common = 2 * max(a, b)
    return split(a / common), split(b / common), common


@dataclass(frozen=True)
class Additive(Arithmetic):
    """y = rescale(rescale(a << left_shift) +- rescale(b << left_shift)), by the three `multipliers` in that order."""

    pot_scale_int16: bool = True

    def left_shift(self, node: Node) -> int:
        return 15 if node.output.dtype == INT16 else 20

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        first, second, common = _common_scale(self.scales(node))
        return first, second, split(common / (2 ** self.left_shift(node) * float(node.output.quant.scale)))

    def plain_shifts(self, node: Node) -> tuple[int, int] | None:
        """The right shifts that replace the multipliers for int16 with scales that are powers of two."""
        if node.output.dtype != INT16 or not self.pot_scale_int16:
            return None
        a, b, y = map(exact_log2, self.scales(node))
        if a is None or b is None or y is None or max(a, b) != y:
            return None
        return min(y - a, 31), min(y - b, 31)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if shifts := self.plain_shifts(node):
            return self.function(rounding_shift(a, shifts[0]), rounding_shift(b, shifts[1]))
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
    quantizes_to = BYTES

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        return (-factor, constant - offset) if position else (factor, offset - constant)


@operator("MUL")
class Mul(Arithmetic):
    function = np.multiply
    versions = {INT8: 2, INT16: 4, INT64: 5}
    quantizes_to = QUANTIZED

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        a, b, y = self.scales(node)
        return (split(a * b / y),)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return rescale(a * b, *self.multipliers(node)[0])

    def then(self, factor: np.ndarray, offset: np.ndarray, constant: np.ndarray, position: int) -> Affine | None:
        return factor * constant, offset * constant

    def version(self, node: Node) -> int:
        magnifies = all(tensor and tensor.quantization for tensor in (*node.inputs, *node.outputs)) and (
            node.input(0).quant.scale * node.input(1).quant.scale >= node.output.quant.scale
        )
        return max(super().version(node), 3 if magnifies else 1)


def _check_divisor(b: np.ndarray) -> None:
    require(b.dtype.kind == "f" or b.all(), "division by zero")


@operator("DIV")
class Div(Arithmetic):
    """Plain integers divide toward zero. A quantized division by zero saturates, and 0 / 0 is 0."""

    types = (*FLOATS, *BYTES, INT32)
    versions = {ABOVE_RANK_4: 2}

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

    types = (*FLOATS, *BYTES)
    quantizes_to = BYTES
    homogeneous = True

    def multipliers(self, node: Node) -> tuple[Multiplier, ...]:
        a, b, y = self.scales(node)
        return split(a / y), split(a * b / y)

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a >= 0, a, a * b)

    def quantized(self, node: Node, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        above, below = self.multipliers(node)
        return np.where(a >= 0, rescale(a, *above), rescale(a * b, *below))


@operator("MAXIMUM")
class Maximum(Binary):
    """As in the reference, the result is b if either is NaN."""

    types = NUMBERS
    rescales = False
    options_table = "MaximumMinimumOptions"
    versions = {INT8: 2, INT16: 4, ABOVE_RANK_4: 3}
    quantizes_to = BYTES
    shares_scale = True

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a > b, a, b)


@operator("MINIMUM")
class Minimum(Binary):
    """As in the reference, the result is b if either is NaN."""

    types = NUMBERS
    rescales = False
    options_table = "MaximumMinimumOptions"
    versions = {INT8: 2, INT16: 4, ABOVE_RANK_4: 3}
    quantizes_to = BYTES
    shares_scale = True

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a < b, a, b)


@operator("POW")
class Pow(Binary):
    types = (*FLOATS, INT32)
    function = np.power


@operator("ATAN2")
class Atan2(Binary):
    types = FLOATS
    function = np.arctan2


@dataclass(frozen=True)
class Flooring(Binary):
    """Division that rounds toward -infinity, or its remainder."""

    types = (*FLOATS, *INDICES)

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
