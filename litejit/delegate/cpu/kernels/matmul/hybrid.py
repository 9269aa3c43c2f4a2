"""Dynamic-range layers: the float input is quantized as it arrives, and the sums are integers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit.codegen.dsl import Ptr, Vec, f32, i16, i32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.hybrid import DEEPEST, QuantizeRows
from litejit.delegate.cpu.kernels.matmul.dots import integer_dot, narrowed, pair_dot
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import UNSCALED, FormulaInput, SumFormula
from litejit.delegate.cpu.steps import Call, Locator, Step
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.expression import Formula
from litejit.graph import Node, Tensor
from litejit.ops.quantization import Bounds


def refusal(layer: Layer) -> str | None:
    tensor = layer.weights.tensor
    run = tensor.quant.blocks.layout(tensor.shape)[0][1] if tensor.quant.blocks else layer.weights.columns
    return "its sums could pass 32 bits" if run > DEEPEST else None


class QuantizeStep(Step):
    """Gives the integers, and a scale and a zero point for each of the input's equal parts."""

    label = "quantize the input"

    def __init__(self, layer: Layer, values: Tensor, ranges: Tensor, context: Context) -> None:
        self._x = x = layer.input
        self.nodes, self.inputs, self.outputs = (layer.node,), () if x.constant else (x,), (values, ranges)
        self.rows, self.cycles = ranges.shape[0], 3 * x.size / context.isa.lanes
        self._kernel = QuantizeRows(context.stored(x), context.stored(values), asymmetric=True)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self._x, *self.outputs), rows, at)
        yield Call(self._kernel, (*places, len(rows), self._x.size // self.rows))


@dataclass(frozen=True)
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


def quantized(layer: Layer, dot: Dot, context: Context) -> tuple[list[Step], Layer, FormulaInput]:
    """The steps that quantize the input, the layer that reads their integers, and the scales and zero points."""
    x, parts = layer.input, layer.node.op.input_rows(layer.node)
    layer = layer.stacked() if parts == layer.pixels else layer  # otherwise each image has a scale of its own
    values, ranges = Tensor(x.name, dot.inputs.dtype, x.shape, UNSCALED), Tensor(x.name, f32.dtype, (parts, 2))
    return [QuantizeStep(layer, values, ranges, context)], replace(layer, input=values), FormulaInput(ranges, 2)


def prepare(layer: Layer, post_ops: Sequence[Node], context: Context) -> tuple[list[Step], list[LayerPlan]]:
    # Padding is a constant, whereas the byte that stands for zero is known only at run time. So the inputs of a padded
    # layer have their zero point taken off, which makes them 16 bits wide.
    isa, weights = context.isa, layer.weights
    dot = narrowed(pair_dot(isa), layer, isa) if layer.padded else integer_dot(layer, isa)
    steps, layer, ranges = quantized(layer, dot, context)

    def parameters() -> list[np.ndarray]:
        scales = layer.by_row(weights.tensor.quant.scales)
        return [np.zeros(1, np.int32), scales, layer.biases(np.float32), weights.sums()]

    sums = SumFormula(Dequantize(dot.inputs is i16, layer.bounds), 3, parameters, "hybrid", ranges)
    return steps, [LayerPlan(layer, post_ops, dot, sums)]
