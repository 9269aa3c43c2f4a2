"""Layers with int16 activations, on the dot product of 16-bit pairs. Results equal the reference's.

The dot's sums have 32 bits. Where the true ones may need more, a first pass sums the inputs' high bytes alone, which
is close enough to tell how often the second pass wrapped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Vec, i16, i32, i64, u32
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.matmul.dots import wide_dot
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import UNSCALED, FormulaInput, SumFormula
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.steps import Call, Kernel, Locator, Step
from litejit.delegate.formulas.expression import Formula
from litejit.delegate.formulas.rescale import rescale
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import factor_and_shift

# Limits on the L1 norm of one channel's weights.
ONE_PASS = 2**31 // 2**15  # the sums of whole inputs fit in 32 bits
TWO_PASSES = 2**31 // 2**8  # those of the inputs' high bytes do, and so do those of the low bytes


def _norms(weights: Weights) -> np.ndarray:
    return weights.remember("norms", lambda: weights.sums(lambda values: np.abs(values, dtype=np.int32)))


def _largest_norm(layer: Layer) -> int:
    weights = layer.weights
    if not weights.tensor.constant:
        return weights.columns * (2**15 if weights.tensor.dtype == np.int16 else 255)
    return int(_norms(weights).max())


def _takes_two_passes(layer: Layer) -> bool:
    return not layer.node.op.wraps(layer.node) and _largest_norm(layer) >= ONE_PASS


def refusal(layer: Layer) -> str | None:
    if not _takes_two_passes(layer):
        return None
    if _largest_norm(layer) > TWO_PASSES:
        return "its sums could pass 38 bits"
    if not layer.node.op.wide(layer.node) and layer.multipliers().exponent.max() > 0:
        return "its sums could pass 32 bits, and it has no bias and a multiplier of 1 or more"
    return None


def _true_sums(wrapped: Vec, coarse: Vec) -> Vec:
    return (coarse.to(i64) << 8) + (wrapped - (coarse << 8)).to(i64)


@frozen
class Requantize(Formula):
    """`fixed_point.rescale`, for sums of 32 bits."""

    cost = 20

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, mantissa, exponent = (value.view(i32) for value in values)
        return rescale(isa, sums, mantissa, exponent).clamp(low, high) + zero


@frozen
class RequantizeUnwrapped(Formula):
    """The two roundings of `fixed_point.rescale` on sums of up to 39 bits, for a multiplier below 1."""

    cost = 50

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, *parameters, coarse = (value.view(i32) for value in values)
        low, high, zero, mantissa, exponent = (parameter.to(i64) for parameter in parameters)
        exact = _true_sums(sums, coarse)
        # (exact * mantissa + 2^30) >> 31, with the mantissa in two halves so that no product passes 64 bits
        product = (exact * (mantissa >> 16) + ((exact * (mantissa & 0xFFFF) + 2**30) >> 16)) >> 15
        magnitude = (abs(product) + ((product.like(1) << -exponent) >> 1)) >> -exponent
        return ((product < 0).select(-magnitude, magnitude).clamp(low, high) + zero).to(i32)


@frozen
class RequantizeInt64(Formula):
    """`fixed_point.rescale_int64`, with the bias and the rounding in one 64-bit offset."""

    cost = 30

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, factor, shift, lower, upper, *coarse = (value.view(i32) for value in values)
        exact = _true_sums(sums, *coarse) if coarse else sums.to(i64)
        offset = upper.to(i64) << 32 | lower.to(u32).to(i64)
        scaled = (exact * factor.to(i64) + offset) >> shift.to(i64)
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


@frozen
class _Unchanged(Formula):
    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return values[0]


@frozen
class HighBytes(Kernel):
    def emit(self, k: Function, isa: Isa) -> None:
        source, target, length, lanes = k.pointer(), k.pointer(), k.integer(), isa.vector_size // 2
        for start, count in vectors(k, length, lanes):
            (target + 2 * start).store((source + 2 * start).load(i16, lanes, count) >> 8, count)


class _HighBytesStep(Step):
    label = "take the high bytes"

    def __init__(self, layer: Layer, target: Tensor) -> None:
        self._x = x = layer.input
        self.nodes, self.inputs, self.outputs = (layer.node,), () if x.constant else (x,), (target,)
        self.cycles = target.nbytes / 16

    def calls(self, rows: range, columns: range, at: Locator) -> list[Call]:
        return [Call(HighBytes(), (at(self._x), at(self.outputs[0]), self._x.size))]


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
    return SumFormula(RequantizeUnwrapped() if _takes_two_passes(layer) else Requantize(), 5, parameters, key)


def prepare(layer: Layer, context: Context) -> tuple[list[Step], list[LayerPlan]]:
    """For 16-bit inputs, which have no zero point, and an output of any integer type."""
    x, dot, sums = layer.input, wide_dot(layer, context.isa), _requantization(layer, context)
    if not _takes_two_passes(layer):
        return [], [LayerPlan(layer, (), dot, sums)]
    high = Tensor(x.name, x.dtype, x.shape, UNSCALED)
    coarse = Tensor(layer.output.name, i32.dtype, layer.output.shape)
    # The first pass has the parameters of the second, and ignores them, so that both read the same packed weights.
    unchanged = sums._replace(formula=_Unchanged(), length=sums.length + 1)
    return [_HighBytesStep(layer, high)], [
        LayerPlan(replace(layer, input=high, output=coarse), (), dot, unchanged),
        LayerPlan(layer, (), dot, sums._replace(input=FormulaInput(coarse))),
    ]
