"""Activation functions as operators of their own."""

from __future__ import annotations

import math
from typing import ClassVar

import numpy as np

from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.base import operator
from litejit.ops.checks import require
from litejit.ops.dtypes import BFLOAT16, BYTES, FLOATS, INT8, INT16, QUANTIZED, REALS
from litejit.ops.fixed_point import (
    Multiplier,
    exact_log2,
    high_multiply,
    narrow,
    rescale,
    rounding_shift,
    saturate,
    split,
    truncating_divide,
)
from litejit.ops.fused import RANGES, Activation, stored_bounds
from litejit.ops.lookup import Function, c_function
from litejit.ops.quantization import Bounds, centre, store
from litejit.ops.unary import Unary


@frozen
class Rescaling(Unary):
    """A piecewise linear function, which goes through a fixed-point multiplier when quantized."""

    types = REALS

    def multiplier(self, node: Node, slope: float = 1.0) -> Multiplier:
        return split(node.input().quant.scale * np.float32(slope) / node.output.quant.scale)


@frozen
class Clamp(Rescaling):
    """The RELU family: y = x held to `range`."""

    takes_integers = True
    range: ClassVar[Bounds]

    def bounds(self, node: Node) -> Bounds:
        return stored_bounds(self.range, node.output)

    def real(self, x: np.ndarray) -> np.ndarray:
        return np.clip(x, *self.range)

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        return store(rescale(centre(x, node.input()), *self.multiplier(node)), node.output, self.bounds(node))

    def as_fused(self) -> Activation | None:
        """The fused activation that clamps floats to the same range."""
        return next((activation for activation, bounds in RANGES.items() if bounds == self.range), None)


@operator("RELU")
class Relu(Clamp):
    range = RANGES[Activation.RELU]
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    homogeneous = True


@operator("RELU6")
class Relu6(Clamp):
    range = RANGES[Activation.RELU6]
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED


@operator("RELU_N1_TO_1")
class ReluN1To1(Clamp):
    types = (*FLOATS, *BYTES)
    range = RANGES[Activation.RELU_N1_TO_1]
    quantizes_to = BYTES


@operator("RELU_0_TO_1")
class Relu0To1(Clamp):
    types = (*FLOATS, *BYTES)
    range = (0.0, 1.0)


@operator("LEAKY_RELU")
class LeakyRelu(Rescaling):
    """y = x where x >= 0, otherwise alpha * x."""

    versions = {INT16: 2}
    quantizes_to = QUANTIZED
    homogeneous = True
    alpha: float = 0.0

    def check_scales(self, node: Node) -> None:
        self.multiplier(node, self.alpha)

    def real(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, x, x * np.float32(self.alpha))

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        x = centre(x, node.input())
        above, below = rescale(x, *self.multiplier(node)), rescale(x, *self.multiplier(node, self.alpha))
        return store(np.where(x >= 0, above, below), node.output)


@operator("HARD_SWISH")
class HardSwish(Unary):
    """y = x * clamp(x + 3, 0, 6) / 6. Quantized, it is 16-bit fixed point rather than the rounded real function."""

    types = (*FLOATS, *BYTES)
    quantizes_to = BYTES

    def multipliers(self, node: Node) -> tuple[Multiplier, Multiplier]:
        """From the input times 128 to the output's scale, and to the gate's, on which 3 is 2^15."""
        fine = node.input().quant.scale / np.float32(128)
        return split(fine / node.output.quant.scale), split(fine / np.float32(3 / 32768))

    def check_scales(self, node: Node) -> None:
        require(self.multipliers(node)[0].exponent <= 0, "its output scale must exceed 1/128 of its input scale")

    def real(self, x: np.ndarray) -> np.ndarray:
        return x * np.clip(x + np.float32(3), 0, 6) / np.float32(6)

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        output, (mantissa, exponent) = self.multipliers(node)
        fine = centre(x, node.input()) << 7
        if exponent > 0:
            gate = saturate(2 * high_multiply(saturate(fine << min(exponent - 1, 16), 16), narrow(mantissa), 15), 16)
        else:
            gate = rounding_shift(high_multiply(fine, narrow(mantissa), 15), -exponent)
        product = ((gate + 2**15) >> 1) * high_multiply(fine, narrow(output.mantissa), 15)
        return store(rounding_shift(truncating_divide(product, 2**15), -output.exponent), node.output)


@operator("ELU")
class Elu(Unary):
    types = (*FLOATS, INT8)
    quantizes_to = (INT8,)

    def real(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, np.expm1(x), x)

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, c_function("expm1f")(x), x)


@operator("GELU")
class Gelu(Unary):
    types = REALS
    versions = {INT8: 2, INT16: 3}
    quantizes_to = (INT8, INT16)
    only_in_litert = (INT16,)
    cost = 64
    approximate: bool = False

    def real(self, x: np.ndarray) -> np.ndarray:
        return self._by(x, np.tanh, np.vectorize(math.erfc, otypes=[x.dtype]))

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        return self._by(x, c_function("tanhf"), c_function("erfcf"))

    def _by(self, x: np.ndarray, tanh: Function, erfc: Function) -> np.ndarray:
        if self.approximate:
            inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
            return np.float32(0.5) * x * (np.float32(1) + tanh(inner))
        return np.float32(0.5) * x * erfc(x * np.float32(-math.sqrt(0.5)))


@frozen
class Sigmoid(Unary):
    """LOGISTIC and TANH. For int16, both interpolate one table of the logistic function at steps of 1/24."""

    types = (*REALS, BFLOAT16)
    table_bits: ClassVar[int]  # of the input that fall between two entries
    exact_powers: ClassVar[tuple[int, ...]]  # input scales of 2^(power - 12) need no rounding

    def from_table(self, level: np.ndarray, negative: np.ndarray, beyond: np.ndarray) -> np.ndarray:
        """The output for an interpolated `level`, which has 16 + `table_bits` fraction bits."""
        raise NotImplementedError

    def check_scales(self, node: Node) -> None:
        if node.input().dtype == INT16:
            require(exact_log2(node.output.quant.scale) == -15, "its int16 output must have scale 1/32768")

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        if x.dtype != INT16:
            return super().quantized(node, x)
        multiplier, shift = self._to_table_steps(float(node.input().quant.scale))
        scaled = (centre(x, node.input()) * multiplier + (1 << shift >> 1)) >> shift
        index, part = np.divmod(np.abs(scaled), 1 << self.table_bits)
        low, high = SIGMOID_TABLE[np.minimum(index, 254)], SIGMOID_TABLE[np.minimum(index, 254) + 1]
        level = (low << self.table_bits) + part * (high - low)
        return store(self.from_table(level, scaled < 0, index >= 255), node.output)

    def _to_table_steps(self, scale: float) -> tuple[int, int]:
        """A multiplier and right shift that bring the input to steps of 1 / (3 * 4096)."""
        power = exact_log2(scale * 4096)
        if power is not None and power in self.exact_powers:
            return 3 << power, 0
        multiplier, shift = min(scale * 3 * 4096, 2**24), 0  # from there on, every input but 0 is beyond the table
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = multiplier * 2, shift + 1
        return int(multiplier), shift


# TFLite's table is the rounded function, raised by one at its end and at each entry whose bit is set here.
_RAISED = 0x800011009020440005C0467BAEFA7BD110
SIGMOID_TABLE = np.array([round(2**16 / (1 + math.exp(-i / 24))) + (_RAISED >> i & 1) for i in range(255)] + [65535])


@operator("LOGISTIC")
class Logistic(Sigmoid):
    table_bits = 9
    exact_powers = (0,)
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    output_range = (0.0, 1.0)

    def real(self, x: np.ndarray) -> np.ndarray:
        return np.float32(1) / (np.float32(1) + np.exp(-x))

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        return 1 / (1 + c_function("expf")(-x))

    def from_table(self, level: np.ndarray, negative: np.ndarray, beyond: np.ndarray) -> np.ndarray:
        level = np.where(beyond, 0x7FFF << 10, level)
        return np.where(negative, 2**25 - level + 2**9 - 1, level + 2**9) >> 10


@operator("TANH")
class Tanh(Sigmoid):
    table_bits = 8
    exact_powers = (0, 1)
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    output_range = (-1.0, 1.0)

    def real(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        return c_function("tanhf")(x)

    def from_table(self, level: np.ndarray, negative: np.ndarray, beyond: np.ndarray) -> np.ndarray:
        level = np.where(beyond, 0xFFFF << 8, level)
        return np.where(negative, 2**23 - level + 2**7 - 1, level - 2**23 + 2**7) >> 8
