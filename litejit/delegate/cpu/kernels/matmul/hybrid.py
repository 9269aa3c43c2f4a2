"""Dynamic-range layers: the float input is quantized as it arrives, and the sums are integers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import Ptr, Type, Vec, f32, i16, i32
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.hybrid import DEEPEST
from litejit.delegate.cpu.kernels.matmul.dots import integer_dot
from litejit.delegate.cpu.kernels.matmul.half_vectors import halved
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.quantizing import quantize
from litejit.delegate.cpu.kernels.matmul.sum_formula import SumFormula
from litejit.delegate.cpu.steps import Step
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.expression import Formula
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.quantization import Bounds


def refusal(layer: Layer) -> str | None:
    tensor = layer.weights.tensor
    run = tensor.quant.blocks.layout(tensor.shape)[0][1] if tensor.quant.blocks else layer.weights.columns
    return "its sums could pass 32 bits" if run > DEEPEST else None


@frozen
class Dequantize(Formula):
    """It rounds where the reference does, so the results are equal."""

    centred: bool  # whether the inputs come with their zero point taken off
    bounds: Bounds

    cost = 8

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, scales, bias, totals, scale, zero = values
        if not self.centred:
            sums -= totals.view(i32) * zero.view(i32)
        return maths.clamp(sums.to(f32) * (scales * scale) + bias, *self.bounds)


def quantized(layer: Layer, type: Type, context: Context) -> tuple[list[Step], Layer]:
    """The steps that quantize the input, and the layer that reads their integers."""
    parts = layer.node.op.input_rows(layer.node)
    layer = layer.stacked() if parts == layer.pixels else layer  # otherwise each image has a scale of its own
    steps, (values, ranges) = quantize(layer, parts, type, context)
    return steps, replace(layer, input=values, ranges=ranges)


def prepare(
    layer: Layer, post_ops: Sequence[Node], context: Context, type: Type | None = None
) -> tuple[list[Step], LayerPlan]:
    """The input is quantized to `type`, or else to what the layer's dot takes."""
    dot, weights = halved(integer_dot(layer, context.isa), layer, context.isa.lanes), layer.weights
    steps, layer = quantized(layer, type := type or dot.inputs, context)

    def parameters() -> list[np.ndarray]:
        scales = layer.by_row(weights.tensor.quant.scales)
        return [np.zeros(1, np.int32), scales, layer.biases(np.float32), weights.sums()]

    sums = SumFormula(Dequantize(type is i16, layer.bounds), 3, parameters, "hybrid", ranged=True)
    return steps, LayerPlan(layer, post_ops, dot, sums)
