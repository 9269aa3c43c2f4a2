"""Layers with int16 activations, on the dot product of 16-bit pairs. Results equal the reference's.

The dot's sums have 32 bits. Where the true ones may need more, `split_bytes` finds them in two parts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, i32, i64, u32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul import split_bytes
from litejit.delegate.cpu.kernels.matmul.dots import wide_dot
from litejit.delegate.cpu.kernels.matmul.guarded import GuardedDot
from litejit.delegate.cpu.kernels.matmul.inner_product import SPAN
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import SumFormula
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.steps import Step
from litejit.delegate.formulas.expression import Formula
from litejit.delegate.formulas.rescale import rescale
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Graph, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.ops.fixed_point import factor_and_shift
from litejit.passes.matching import is_reshape
from litejit.passes.row_functions import RowFunction

WIDE_NORM = 2**31 // 2**15  # the L1 norm of one channel's weights from which its sums could pass 32 bits
# The fewest, in and out, with which the inner product repays its staging.
GUARDED_CHANNELS, GUARDED_PIXELS = 128, 32


def _norms(weights: Weights) -> np.ndarray:
    return weights.remember("norms", lambda: weights.sums(lambda values: np.abs(values, dtype=np.int32)))


def _largest_norm(layer: Layer) -> int:
    weights = layer.weights
    if not weights.tensor.constant:
        return weights.columns * (2**15 if weights.tensor.dtype == np.int16 else 255)
    return int(_norms(weights).max())


def splits(layer: Layer) -> bool:
    """Whether its sums could pass 32 bits."""
    return not layer.node.op.wraps(layer.node) and _largest_norm(layer) >= WIDE_NORM


def _parts(layer: Layer) -> int | None:
    """That its inputs are split into. Only the rescale with one rounding takes the sums of more than two."""
    choices = split_bytes.PARTS if layer.node.op.wide(layer.node) else split_bytes.PARTS[:1]
    return next((parts for parts in choices if _largest_norm(layer) <= split_bytes.largest_norm(parts)), None)


def refusal(layer: Layer) -> str | None:
    if not splits(layer):
        return None
    if not (parts := _parts(layer)):
        return f"its sums could pass {44 if layer.node.op.wide(layer.node) else 38} bits"
    if 4 * parts * max(layer.input.size, layer.output.size) > MAX_TENSOR_BYTES:
        return "the parts of its input or of its sums would be too large a tensor"
    if not layer.node.op.wide(layer.node) and layer.multipliers().exponent.max() > 0:
        return "its sums could pass 32 bits, and it has no bias and a multiplier of 1 or more"
    return None


@frozen
class Requantize(Formula):
    """`fixed_point.rescale`, for sums of 32 bits."""

    cost = 20

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, mantissa, exponent = (value.view(i32) for value in values)
        return rescale(isa, sums, mantissa, exponent).clamp(low, high) + zero


@frozen
class RequantizeWide(Formula):
    """The two roundings of `fixed_point.rescale` on sums of up to 39 bits, for a multiplier below 1."""

    cost = 50

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        exact, low, high, zero, mantissa, exponent = (value.to(i64) for value in values)
        # (exact * mantissa + 2^30) >> 31, with the mantissa in two halves so that no product passes 64 bits
        product = (exact * (mantissa >> 16) + ((exact * (mantissa & 0xFFFF) + 2**30) >> 16)) >> 15
        magnitude = (abs(product) + ((product.like(1) << -exponent) >> 1)) >> -exponent
        return ((product < 0).select(-magnitude, magnitude).clamp(low, high) + zero).to(i32)


@frozen
class RequantizeInt64(Formula):
    """`fixed_point.rescale_int64`, with the bias and the rounding in one 64-bit offset."""

    cost = 30

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        low, high, zero, factor, shift, lower, upper = (value.view(i32) for value in values[1:])
        offset = upper.to(i64) << 32 | lower.to(u32).to(i64)
        scaled = (values[0].to(i64) * factor.to(i64) + offset) >> shift.to(i64)
        return scaled.clamp(low.to(i64), high.to(i64)).to(i32) + zero


@frozen
class RequantizeInOneProduct(Formula):
    """`fixed_point.rescale_int64`, where the sums fit in 32 bits with their bias, and the multiplier in 31."""

    cost = 10

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, multiplier = (value.view(i32) for value in values)
        return isa.high_multiply(sums, multiplier).clamp(low, high) + zero


def _takes_one_product(layer: Layer) -> bool:
    _, shift = factor_and_shift(*layer.multipliers())
    if not layer.weights.tensor.constant or shift.min() < 15 or shift.max() > 31:  # a factor has 15 bits
        return False
    return bool((_norms(layer.weights) * 2.0**15 + np.abs(layer.biases(np.float64)) < 2**31).all())


def _requantization(layer: Layer, context: Context) -> SumFormula:
    """From the sums to the output, as it is stored."""
    y, wide = layer.output, layer.node.op.wide(layer.node)
    stored_zero, one_product = zero_point(y, context.stored(y)), wide and _takes_one_product(layer)

    def parameters() -> list[np.ndarray]:
        bias = layer.biases(np.int64)
        limits = np.array([*(bound - y.quant.zero_point for bound in layer.bounds), stored_zero])
        if not wide:
            return [bias, *limits, *layer.multipliers()]
        factor, shift = factor_and_shift(*layer.multipliers())
        if one_product:
            return [bias, *limits, factor << (31 - shift)]
        offset = bias * factor + (np.int64(1) << (shift - 1))
        return [np.zeros_like(bias), *limits, factor, shift, offset, offset >> 32]

    key = layer.node.input(layer.node.op.data_input).quantization, y.quantization, layer.bounds, wide
    if one_product:
        return SumFormula(RequantizeInOneProduct(), 4, parameters, key)
    if wide:
        return SumFormula(RequantizeInt64(), 7, parameters, key)
    return SumFormula(RequantizeWide() if splits(layer) else Requantize(), 5, parameters, key)


def _spares_the_least(x: Tensor, graph: Graph) -> bool:
    """Whether it seldom saturates below, whatever the model's input: it comes from a rectifier or from a norm."""
    node = graph.producers.get(x)
    while node and (is_reshape(node) or isinstance(node.op, ops.Quantize)):
        node = graph.producers.get(node.input())
    if node is None:
        return False
    activation = getattr(node.op, "fused_activation_function", None)
    rectified = activation in (ops.Activation.RELU, ops.Activation.RELU6)
    return rectified or isinstance(node.op, ops.Relu | ops.Relu6 | ops.Gelu | ops.HardSwish | RowFunction)


def _dot(layer: Layer, context: Context) -> Dot:
    """A `GuardedDot` gains a fifth on a Zen 5, and loses as much where most tiles must take the plain one."""
    isa, dot, weights = context.isa, wide_dot(layer, context.isa), layer.weights.tensor
    trades = isa.spare_adders and isa.registers > 16 and isa.int16_dot.cycles < 1 and not dot.nibbles
    small = layer.constant and weights.dtype == np.int8 and not weights.quant.zero_points.any()
    plain = layer.pointwise and layer.groups == layer.matrices == 1 and layer.depth % (SPAN * dot.depth) == 0
    large = min(layer.depth, layer.channels) >= GUARDED_CHANNELS and layer.pixels >= GUARDED_PIXELS
    pays = trades and small and plain and large and _spares_the_least(layer.input, context.graph)
    return GuardedDot.of(dot, 2) if pays else dot


def prepare(layer: Layer, context: Context) -> tuple[list[Step], LayerPlan]:
    """For 16-bit inputs, which have no zero point, and an output of any integer type."""
    sums = _requantization(layer, context)
    if splits(layer) and (parts := _parts(layer)):
        return split_bytes.prepare(layer, sums, parts, context)
    return [], LayerPlan(layer, (), _dot(layer, context), sums)
