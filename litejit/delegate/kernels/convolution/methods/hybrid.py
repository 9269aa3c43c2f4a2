"""Dynamic-range layers: each row of the float input is quantized as in `ops.hybrid`, and the sums are integers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit import ops
from litejit.delegate.context import Context
from litejit.delegate.dsl import Function, Ptr, Type, Var, Vec, f32, f64, fma, i16, i32, maximum, minimum
from litejit.delegate.isa import Isa
from litejit.delegate.kernels import maths
from litejit.delegate.kernels.convolution.layer import Layer
from litejit.delegate.kernels.convolution.layouts import Plain
from litejit.delegate.kernels.convolution.lowering import Part
from litejit.delegate.kernels.convolution.methods.scaled import WHOLE, IntegerLayer, Operand, Scaling, pair_dot
from litejit.delegate.kernels.convolution.rows import Rows, StageStep
from litejit.delegate.kernels.elementwise.expression import Formula
from litejit.delegate.kernels.loops import vectors
from litejit.delegate.plan import Call, Kernel, Locator, NodeStep, Step
from litejit.graph import Node, Tensor
from litejit.ops.stored import Bounds

DEEPEST = 2**31 // (255 * 128)  # products that a 32-bit sum holds
STREAMS = 4  # vectors whose extremes are sought side by side, to cover the latency


def refusal(node: Node) -> str | None:
    deep = node.input(1).size // node.op.channels(node) > DEEPEST
    return "its sums could pass 32 bits" if deep else None


@dataclass(frozen=True)
class QuantizeRows(Kernel):
    """Also writes each row's scale, and the stored value that stands for zero, which in 16 bits is 0."""

    source: Type
    target: Type
    asymmetric: bool

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, ranges, rows, length = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        with k.loop(rows) as row:
            x, y = source + row * length * self.source.size, target + row * length * self.target.size
            self.row(isa, x, y, ranges + row * 8, length)

    def row(self, isa: Isa, x: Ptr, y: Ptr, stored_range: Ptr, length: Vec) -> None:
        low, high, poison = self._extremes(isa, x, length)
        scale, inverse, zero = _asymmetric(low, high) if self.asymmetric else _symmetric(low, high)
        stored_zero = zero.like(0) if self.target is i16 else zero + (0 if self.target.signed else 128)
        stored_range.store(scale + poison)
        (stored_range + 4).store(stored_zero)
        least, most = ((bound - zero).to(f32).splat(isa.lanes) for bound in (-127 - self.asymmetric, 127))
        for start, count in vectors(x.k, length, isa.lanes):
            steps = minimum(maximum(least, self._load(isa, x, start, count) * inverse), most)
            (y + start * self.target.size).store((maths.round_away(steps) + stored_zero).to(self.target), count)

    def _load(self, isa: Isa, row: Ptr, start: Vec, count: int | Vec | None) -> Vec:
        return isa.convert((row + start * self.source.size).load(self.source, isa.lanes, count), f32)

    def _extremes(self, isa: Isa, row: Ptr, length: Vec) -> tuple[Vec, Vec, Vec]:
        """The least and the greatest value, with zero among them; then NaN if any is not finite, or else zero."""
        k, zeros = row.k, row.k.constant(f32, 0, isa.lanes)
        found = Var(zeros), Var(zeros), Var(zeros)

        def include(values: list[Vec]) -> None:
            for extreme, combine in zip(found, _COMBINERS, strict=True):
                partial = values[0]
                for value in values[1:]:
                    partial = combine(partial, value)
                extreme.value = combine(extreme.value, partial)

        whole = length & -(STREAMS * isa.lanes)
        with k.loop(whole, step=STREAMS * isa.lanes) as start:
            include([self._load(isa, row, start + vector * isa.lanes, None) for vector in range(STREAMS)])
        with k.loop(length, whole, isa.lanes) as start:
            include([self._load(isa, row, start, length - start)])
        low, high, poison = (extreme.value.reduce(combine) for extreme, combine in zip(found, _COMBINERS, strict=True))
        return low, high, poison * 0


_COMBINERS = minimum, maximum, lambda a, b: fma(b, 0, a)


def _symmetric(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    """The scale, its inverse and the zero point."""
    reach = maximum(-low, high)
    reach = reach.differs(0).select(reach, 127)
    return reach / 127, 127 / reach, low.k.constant(i32, 0)


def _asymmetric(low: Vec, high: Vec) -> tuple[Vec, Vec, Vec]:
    low, high = low.to(f64), high.to(f64)
    step = low.differs(high).select((high - low) / 255, 1)
    below, above = low / step, high / step
    zero = (128 + abs(below) < 127 + abs(above)).select(-128 - below, 127 - above)
    zero = minimum(maximum(zero.like(-128), zero), 127)
    scale = step.to(f32)
    return scale, 1 / scale, maths.round_away(zero)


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
    layout = Plain(f32, layer.depth, layer.horizontal.size, layer.horizontal.before, layer.horizontal.after)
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
