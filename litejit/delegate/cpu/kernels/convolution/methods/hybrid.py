"""Dynamic-range layers: each row of the float input is quantized, and the sums are integers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, f32, i16, i32
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels import maths
from litejit.delegate.cpu.kernels.convolution.dots import pair_dot
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.layouts import Plain
from litejit.delegate.cpu.kernels.convolution.lowering import Part
from litejit.delegate.cpu.kernels.convolution.methods.scaled import WHOLE, IntegerLayer, Operand, Scaling
from litejit.delegate.cpu.kernels.convolution.rows import Rows, StageStep
from litejit.delegate.cpu.kernels.elementwise.expression import Formula
from litejit.delegate.cpu.kernels.hybrid import DEEPEST, QuantizeRows
from litejit.delegate.cpu.steps import Call, Locator, NodeStep, Step
from litejit.graph import Node, Tensor
from litejit.ops.quantization import Bounds


def refusal(node: Node) -> str | None:
    deep = node.input(1).size // node.op.channels(node) > DEEPEST
    return "its sums could pass 32 bits" if deep else None


class QuantizeStep(NodeStep):
    def __init__(self, node: Node, values: Tensor, ranges: Tensor, context: Context) -> None:
        super().__init__(node)
        x = node.input()
        self.inputs, self.outputs = () if x.constant else (x,), (values, ranges)
        self.label, self.rows, self.cycles = "quantize the input", ranges.shape[0], 6 * x.size / context.isa.lanes
        self._kernel = QuantizeRows(context.stored(x), context.stored(values), node.op.asymmetric(node))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        x = self.node.input()
        places = self.starts((x, *self.outputs), rows, at)
        yield Call(self._kernel, (*places, len(rows), x.size // self.rows))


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


class _HybridLayer(IntegerLayer):
    def stacked(self) -> _HybridLayer:
        return self  # each image has its own scale

    def weights(self) -> np.ndarray:
        return super().weights().astype(np.int16).astype(np.int8).astype(np.int16)  # uint8 is a mislabelled int8


def _pad(layer: Layer, context: Context) -> tuple[Step, Layer]:
    """The step that pads a layer's input while it is still float, and the layer that then needs no padding."""
    vertical, horizontal = (
        window._replace(size=window.before + window.size + window.after, before=0)
        for window in (layer.vertical, layer.horizontal)
    )
    padded = Tensor(layer.input.name, f32.dtype, (layer.batch, vertical.size, horizontal.size, layer.depth))
    layout = Plain.under(layer.horizontal, f32, layer.depth)
    step = StageStep(layer, Rows(padded, layout, vertical.size, layer.vertical.before), context)
    return step, replace(layer.reading(padded), vertical=vertical, horizontal=horizontal)


def prepare(node: Node, tail: Sequence[Node], context: Context) -> tuple[list[Step], Part]:
    layer, dot = _HybridLayer.of(node), context.isa.dot
    steps: list[Step] = []
    # The byte that stands for zero is known only at run time, whereas staging pads with a constant. A layer with
    # little arithmetic takes its inputs centred instead, in 16 bits; the others are worth a pass that pads the floats.
    if layer.padded and (layer.groups > 1 or dot.inputs is i16):
        dot = pair_dot(context.isa)
    elif layer.padded:
        padding, layer = _pad(layer, context)
        steps.append(padding)
    x, rows = layer.input, layer.pixels if isinstance(node.op, ops.FullyConnected) else layer.batch
    values, ranges = Tensor(x.name, dot.inputs.dtype, x.shape, WHOLE), Tensor(x.name, f32.dtype, (rows, 2))
    steps.append(QuantizeStep(layer.node, values, ranges, context))

    def parameters(weights: np.ndarray) -> list[np.ndarray]:
        return [np.zeros(1, np.int32), node.input(1).quant.scales, layer.bias(), weights.sum(1)]

    scaling = Scaling(Dequantize(dot.inputs is i16, node.op.bounds(node)), 3, parameters, Operand(ranges, 2))
    return steps, Part(layer.reading(values), tail, dot, scaling.output)
