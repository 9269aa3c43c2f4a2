"""Layers with int16 activations, on the dot product of 16-bit pairs. Results equal the reference's.

The dot's sums have 32 bits. Where the true ones may need more, a first pass sums the inputs' high bytes alone, which
is close enough to tell how often the second pass wrapped.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Vec, i16, i32, i64, u32
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.elementwise.expression import Formula
from litejit.delegate.cpu.kernels.matmul.dots import narrowed, pair_dot
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import FormulaInput, SumFormula
from litejit.delegate.cpu.kernels.rescale import rescale
from litejit.delegate.cpu.steps import Call, Kernel, Locator, Step
from litejit.delegate.cpu.storage import zero_point
from litejit.graph import Quantization, Tensor
from litejit.ops.fixed_point import factor_and_shift

# Limits on the L1 norm of one channel's weights.
ONE_PASS = 2**31 // 2**15  # the sums of whole inputs fit in 32 bits
TWO_PASSES = 2**31 // 2**8  # those of the inputs' high bytes do, and so do those of the low bytes


def _largest_norm(layer: Layer) -> int:
    weights = layer.weights
    return weights.remember("norm", lambda: int(weights.sums(lambda values: np.abs(values, dtype=np.int32)).max()))


def refusal(layer: Layer) -> str | None:
    return "its sums could pass 38 bits" if layer.int64_sums and _largest_norm(layer) >= TWO_PASSES else None


@dataclass(frozen=True)
class Requantize(Formula):
    """`fixed_point.rescale`, for sums of 32 bits."""

    cost = 20

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, mantissa, exponent = (value.view(i32) for value in values)
        return rescale(isa, sums, mantissa, exponent).clamp(low, high) + zero


@dataclass(frozen=True)
class RequantizeInt64(Formula):
    """`fixed_point.rescale_int64`, with the bias and the rounding in one 64-bit offset."""

    cost = 30

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, factor, shift, lower, upper, *coarse = (value.view(i32) for value in values)
        exact = (coarse[0].to(i64) << 8) + (sums - (coarse[0] << 8)).to(i64) if coarse else sums.to(i64)
        offset = upper.to(i64) << 32 | lower.to(u32).to(i64)
        scaled = (exact * factor.to(i64) + offset) >> shift.to(i64)
        return scaled.clamp(low.to(i64), high.to(i64)).to(i32) + zero


@dataclass(frozen=True)
class _Unchanged(Formula):
    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return values[0]


@dataclass(frozen=True)
class HighBytes(Kernel):
    def emit(self, k: Function, isa: Isa) -> None:
        source, target, size = k.pointer(), k.pointer(), k.integer()
        with k.loop(size, step=isa.vector_size) as offset:
            values = (source + offset).load(i16, isa.vector_size // 2, (size - offset) >> 1)
            (target + offset).store(values >> 8)  # the arena has room for a whole last vector


class _HighBytesStep(Step):
    label = "take the high bytes"

    def __init__(self, layer: Layer, target: Tensor) -> None:
        self._x = x = layer.input
        self.nodes, self.inputs, self.outputs = (layer.node,), () if x.constant else (x,), (target,)
        self.cycles = target.nbytes / 16

    def calls(self, rows: range, columns: range, at: Locator) -> list[Call]:
        return [Call(HighBytes(), (at(self._x), at(self.outputs[0]), self._x.nbytes))]


def _requantization(layer: Layer, context: Context) -> SumFormula:
    """From the sums of inputs that still have their zero point to the output, as it is stored."""
    y, input_zero = layer.output, layer.input.quant.zero_point
    stored_zero = zero_point(y, context.stored(y))

    def parameters() -> list[np.ndarray]:
        start = layer.biases(np.int64) - (input_zero * layer.weights.sums() if input_zero else 0)
        limits = np.array([*(bound - y.quant.zero_point for bound in layer.bounds), stored_zero])
        if not layer.int64_sums:
            return [start, *limits, *layer.multipliers()]
        factor, shift = factor_and_shift(*layer.multipliers())
        offset = start * factor + (np.int64(1) << (shift - 1))
        return [np.zeros_like(start), *limits, factor, shift, offset, offset >> 32]

    key = layer.input.quantization, y.quantization, layer.bounds, layer.int64_sums
    if layer.int64_sums:
        return SumFormula(RequantizeInt64(), 7, parameters, key)
    return SumFormula(Requantize(), 5, parameters, key)


def prepare(layer: Layer, context: Context) -> tuple[list[Step], list[LayerPlan]]:
    """For 16-bit inputs, and an output of any integer type."""
    x, dot, sums = layer.input, narrowed(pair_dot(context.isa), layer, context.isa), _requantization(layer, context)
    if not layer.int64_sums or (layer.constant and _largest_norm(layer) < ONE_PASS):
        return [], [LayerPlan(layer, (), dot, sums)]
    high = Tensor(x.name, x.dtype, x.shape, Quantization.of(1, x.quant.zero_point >> 8))
    coarse = Tensor(layer.output.name, i32.dtype, layer.output.shape)
    # The first pass has the parameters of the second, and ignores them, so that both read the same packed weights.
    unchanged = sums._replace(formula=_Unchanged(), length=sums.length + 1)
    return [_HighBytesStep(layer, high)], [
        LayerPlan(replace(layer, input=high, output=coarse), (), dot, unchanged),
        LayerPlan(layer, (), dot, sums._replace(input=FormulaInput(coarse))),
    ]
