"""Operators that normalize along the last axis."""

from __future__ import annotations

from functools import cache

import numpy as np

from litejit.graph import Node, Quantization, Shape
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_RANK
from litejit.ops import checks, lookup
from litejit.ops.base import NUMPY_CALL, Arrays, AxisMap, OnePass, operator, same_axes
from litejit.ops.dtypes import BYTES, FLOAT32, FLOATS, INT8, INT16, INT64, QUANTIZED, REALS, UINT8, Types, limits
from litejit.ops.fitting import Fit
from litejit.ops.fixed_point import (
    FIXED_POINT_WORK,
    INT32_MAX,
    INT32_MIN,
    Multiplier,
    bit_length,
    high_multiply,
    rescale,
    rounding_shift,
    saturate,
    split,
)
from litejit.ops.fused import Activation
from litejit.ops.quantization import centre
from litejit.ops.transcendental import exp_negative, inverse_sqrt, logarithm, reciprocal

_NEGLIGIBLE = INT32_MIN  # its exponential is 0, and as a logarithm it is below the range of any output


@frozen
class Normalization(OnePass):
    """A quantized result has a scale and zero point that the operator fixes."""

    def output_types(self, dtype: np.dtype) -> Types:
        return (dtype,)

    def output_quantization(self, source: np.dtype, result: np.dtype) -> Quantization:
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        x, y = node.input(), node.output
        checks.check_rank(x, 1, MAX_RANK)
        checks.check_type(y, FLOATS if x.dtype in FLOATS else self.output_types(x.dtype))
        checks.check_quantized(x)
        # TFLite lets a softmax with any other types declare anything, and files rely on that.
        if x.dtype == y.dtype in (INT8, INT16):
            fixed = self.output_quantization(x.dtype, y.dtype)
            if y.quant.zero_point != fixed.zero_point or not abs(y.quant.scale / fixed.scale - 1) < 1e-3:
                raise ValueError(f"output {y!r} must have scale {fixed.scale} and zero point {fixed.zero_point}")
        return [x.shape]

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.output.shape) - 1))

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        return Fit(node.input().shape, counted=node.input().shape[-1:])

    def work(self, node: Node) -> int:
        """A row of one value takes a reciprocal, a logarithm or a root to itself."""
        return (1 if node.input().dtype in FLOATS else 8) * FIXED_POINT_WORK * (node.output.size + NUMPY_CALL)


def _exponents(node: Node, beta: float) -> np.ndarray:
    """For 8-bit inputs, beta * scale * -d with 26 fraction bits, for each distance d below a row's maximum.

    Those that TFLite leaves out, as too far below, are `_NEGLIGIBLE`.
    """
    real = min(float(np.float32(beta)) * float(node.input().quant.scale) * 2**26, INT32_MAX)
    (mantissa, exponent), distance = split(real), np.arange(256, dtype=INT64)
    reach = (31 << 26) >> max(exponent, 0)
    return np.where(distance <= reach, rescale(-np.minimum(distance, reach), mantissa, exponent), _NEGLIGIBLE)


@operator("SOFTMAX")
class Softmax(Normalization):
    types = REALS
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    output_range = (0.0, 1.0)
    decides = True
    beta: float = 1.0

    def output_types(self, dtype: np.dtype) -> Types:
        return dtype, INT16

    def output_quantization(self, source: np.dtype, result: np.dtype) -> Quantization:
        low, high = (0, 32767) if source == INT16 else limits(result)
        return Quantization.of(1 / (high - low + 1), low)

    def exponentials(self, node: Node) -> np.ndarray:
        """For 8-bit inputs, exp(beta * scale * -d) with 31 fraction bits, for each distance d below a row's maximum."""
        return exp_negative(_exponents(node, self.beta), 5)

    def multiplier(self, node: Node) -> Multiplier:
        """For int16 inputs, from a distance below the maximum to the steps of a table that spans [-10, 0]."""
        return split(float(node.input().quant.scale * np.float32(self.beta)) / (10 / 65535))

    def shapes(self, node: Node) -> list[Shape]:
        shapes = super().shapes(node)
        if node.input().dtype not in FLOATS:
            checks.require(0 <= self.beta < np.inf, f"its beta is {self.beta}, but must be finite and not negative")
        if node.input().dtype == INT16:
            self.multiplier(node)
        return shapes

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        if x.dtype == FLOAT32:
            powers = np.exp((x - x.max(-1, keepdims=True)) * np.float32(self.beta))
            return powers / powers.sum(-1, keepdims=True)
        distance = x.max(-1, keepdims=True).astype(INT64) - x
        if x.dtype == INT16:
            return self._compute_int16(node, distance)
        powers = self.exponentials(node)[distance]
        inverse, length = reciprocal(rounding_shift(powers, 12).sum(-1, keepdims=True))
        low, high = limits(node.output.dtype)
        shift = length + 11 - 8 * node.output.dtype.itemsize
        return np.minimum(rounding_shift(high_multiply(inverse, powers), shift) + low, high)

    def _compute_int16(self, node: Node, distance: np.ndarray) -> np.ndarray:
        exp, one_over_one_plus = int16_tables()
        powers = lookup.interpolate(exp, saturate(rescale(-distance, *self.multiplier(node)) + 32767, 16))
        total = powers.sum(-1, keepdims=True)
        length = bit_length(total)
        normal = high_multiply(total, 2**17, length)  # in [2^16, 2^17]
        inverse = lookup.interpolate(one_over_one_plus, saturate(normal - 3 * 2**15, 16))
        return np.clip(high_multiply(powers, inverse, length - 1), 0, 32767)


@cache
def int16_tables() -> tuple[np.ndarray, np.ndarray]:
    """exp(x) on [-10, 0], and 1 / (1 + x) on [0, 1]."""
    result = np.float64(2 / 65535), 0
    return (
        lookup.sample(np.exp, (np.float64(10 / 65535), 32767), result),
        lookup.sample(lambda x: 1 / (1 + x), (np.float64(1 / 65535), -32768), result),
    )


@operator("LOG_SOFTMAX")
class LogSoftmax(Normalization):
    types = (*FLOATS, *BYTES)
    versions = {INT8: 2}

    def output_quantization(self, source: np.dtype, result: np.dtype) -> Quantization:
        return Quantization.of(1 / 16, limits(result)[1])

    def exponents(self, node: Node) -> np.ndarray:
        return _exponents(node, 1)

    def exponentials(self, node: Node) -> np.ndarray:
        return exp_negative(self.exponents(node), 5)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        if x.dtype == FLOAT32:
            x = x - x.max(-1, keepdims=True)
            return x - np.log(np.exp(x).sum(-1, keepdims=True))
        distance, (low, high) = x.max(-1, keepdims=True).astype(INT64) - x, limits(x.dtype)
        total = rounding_shift(self.exponentials(node), 12)[distance].sum(-1, keepdims=True)
        return np.clip(rounding_shift(self.exponents(node)[distance] - logarithm(total), 22) + high, low, high)


@operator("L2_NORMALIZATION")
class L2Normalization(Normalization):
    options_table = "L2NormOptions"
    types = (*FLOATS, *BYTES)
    versions = {INT8: 2}
    quantizes_to = BYTES
    output_range = (-1.0, 1.0)
    fused_activation_function: Activation = Activation.NONE

    def output_quantization(self, source: np.dtype, result: np.dtype) -> Quantization:
        return Quantization.of(1 / 128, limits(result)[0] + 128)

    def shapes(self, node: Node) -> list[Shape]:
        checks.require(self.fused_activation_function == Activation.NONE, "it cannot have a fused activation")
        return super().shapes(node)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        if x.dtype == FLOAT32:
            return x / np.maximum(np.sqrt(np.square(x).sum(-1, keepdims=True)), np.float32(1e-6))
        centred = centre(x, node.input())
        mantissa, exponent = inverse_sqrt(np.square(centred).sum(-1, keepdims=True))
        if x.dtype == UINT8:
            return saturate(rescale(centred << 7, mantissa, exponent), 8) + 128
        return saturate(rescale(centred, mantissa, exponent + 7), 8)
