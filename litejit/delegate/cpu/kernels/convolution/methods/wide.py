"""Layers with int16 activations, on the dot product of 16-bit pairs. Results equal the reference's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Vec, i16, i32, i64, u32
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution import lowering
from litejit.delegate.cpu.kernels.convolution.dots import pair_dot
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.lowering import Part
from litejit.delegate.cpu.kernels.convolution.methods.scaled import IntegerLayer, Operand, Scaling
from litejit.delegate.cpu.kernels.elementwise.expression import Formula
from litejit.delegate.cpu.kernels.rescale import rescale
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.delegate.cpu.storage import zero_point
from litejit.graph import Node, Quantization, Tensor
from litejit.graph.memo import remember
from litejit.ops.fixed_point import narrow

# Limits on the sum of the magnitudes of one channel's weights.
ONE_PASS = 2**31 // 2**15  # the sums of whole inputs fit in 32 bits
TWO_PASSES = 2**31 // 2**8  # those of the inputs' high bytes do, and so does what they miss


class WideLayer(IntegerLayer):
    def weights(self) -> np.ndarray:
        return super().weights().astype(np.int16) - np.int16(self.node.input(1).quant.zero_point)


def _mass(node: Node) -> int:
    def largest() -> int:
        return int(np.abs(WideLayer.of(node).weights(), dtype=np.int32).sum((1, 2, 3), dtype=np.int64).max())

    return remember(node.input(1), ("mass", node.op.channel_axis), largest)


def refusal(node: Node) -> str | None:
    return "its sums could pass 38 bits" if node.op.wide(node) and _mass(node) >= TWO_PASSES else None


@dataclass(frozen=True)
class Requantize(Formula):
    """`fixed_point.rescale`, for sums of 32 bits."""

    cost = 20

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, mantissa, exponent = (value.view(i32) for value in values)
        return rescale(isa, sums, mantissa, exponent).clamp(low, high) + zero


@dataclass(frozen=True)
class RequantizeWide(Formula):
    """`fixed_point.rescale_wide`, with the bias and the rounding in one 64-bit offset.

    Sums that wrap come with the sums of the inputs' high bytes, which are close enough to tell how often they did.
    """

    cost = 30

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, low, high, zero, mantissa, bits, lower, upper, *coarse = (value.view(i32) for value in values)
        exact = (coarse[0].to(i64) << 8) + (sums - (coarse[0] << 8)).to(i64) if coarse else sums.to(i64)
        offset = upper.to(i64) << 32 | lower.to(u32).to(i64)
        scaled = (exact * mantissa.to(i64) + offset) >> bits.to(i64)
        return scaled.clamp(low.to(i64), high.to(i64)).to(i32) + zero


@dataclass(frozen=True)
class _Unchanged(Formula):
    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return values[0]


_SUMS = Scaling(_Unchanged(), 0, lambda weights: [])


def requantization(node: Node, input_zero: int, context: Context, coarse: Tensor | None = None) -> Scaling:
    """From the sums of inputs that still have `input_zero` in them to the node's output, as it is stored."""
    wide, y = node.op.wide(node), node.output
    stored_zero = zero_point(y, context.stored(y))

    def rows(weights: np.ndarray) -> list[np.ndarray]:
        bias = node.op.bias(node)
        start = bias.value.ravel().astype(np.int64) if bias and bias.constant else np.zeros(1, np.int64)
        start = start - input_zero * weights.sum(1, dtype=np.int64)
        limits = np.array([*(bound - y.quant.zero_point for bound in node.op.bounds(node)), stored_zero])
        mantissa, exponent = node.op.multipliers(node)
        if not wide:
            return [start, *limits, mantissa, exponent]
        mantissa, bits = narrow(mantissa), 15 - exponent
        offset = start * mantissa + (np.int64(1) << (bits - 1))
        return [np.zeros_like(start), *limits, mantissa, bits, offset, offset >> 32]

    if wide:
        return Scaling(RequantizeWide(), 7, rows, Operand(coarse) if coarse else None)
    return Scaling(Requantize(), 5, rows)


@dataclass(frozen=True)
class HighBytes(Kernel):
    def emit(self, k: Function, isa: Isa) -> None:
        source, target, size = k.pointer(), k.pointer(), k.integer()
        with k.loop(size, step=isa.vector_size) as offset:
            values = (source + offset).load(i16, isa.vector_size // 2, (size - offset) >> 1)
            (target + offset).store(values >> 8)  # the arena has room for a whole last vector


class _HighBytesStep(NodeStep):
    def __init__(self, node: Node, target: Tensor) -> None:
        super().__init__(node)
        self.outputs = (target,)
        self.label, self.cycles = "take the high bytes", target.nbytes / 16

    def calls(self, rows: range, columns: range, at: Locator) -> list[Call]:
        return [Call(HighBytes(), (at(self.node.input()), at(self.outputs[0]), self.outputs[0].nbytes))]


def coarse_pass(layer: Layer, context: Context) -> tuple[Step, Part]:
    """The step that takes the high bytes of a layer's input, and the layer that gives their sums."""
    node, x = layer.node, layer.input
    high = Tensor(x.name, x.dtype, x.shape, Quantization.of(1, x.quant.zero_point >> 8))
    sums = Tensor(node.output.name, i32.dtype, node.output.shape)
    coarse = replace(layer, node=replace(node, inputs=(high, node.input(1)), outputs=(sums,)))
    return _HighBytesStep(node, high), Part(coarse, (), pair_dot(context.isa), _SUMS.output)


def prepare(node: Node, context: Context) -> tuple[list[Step], Part]:
    layer, coarse = WideLayer.of(node), None
    steps: list[Step] = []
    if node.op.wide(node) and _mass(node) >= ONE_PASS:
        high, part = coarse_pass(layer, context)
        steps, coarse = [high, *lowering.lower([part], context)], part.layer.node.output
    scaling = requantization(node, node.input().quant.zero_point, context, coarse)
    return steps, Part(layer, (), pair_dot(context.isa), scaling.output)
