"""Weights and biases that are known only at run time. A step packs them on each call, for the same `Gemm`.

Quantized operands have their zero points taken off first, which makes them 16 bits wide and saves summing the weights.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from litejit import ops
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution import lowering
from litejit.delegate.cpu.kernels.convolution.blocks import ENTRY
from litejit.delegate.cpu.kernels.convolution.dots import pair_dot
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.lowering import Part
from litejit.delegate.cpu.kernels.convolution.methods import wide
from litejit.delegate.cpu.kernels.convolution.methods.scaled import WHOLE
from litejit.delegate.cpu.kernels.convolution.output import Output
from litejit.delegate.cpu.kernels.convolution.rows import Rows
from litejit.delegate.cpu.kernels.convolution.steps import GemmStep
from litejit.delegate.cpu.kernels.elementwise.step import ElementwiseStep
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.kernels.movement.views import Move, View
from litejit.delegate.cpu.steps import Address, Call, Locator, Step
from litejit.graph import Node, Tensor
from litejit.graph.sizes import round_up


def refusal(node: Node) -> str | None:
    x, weights, layer = node.input(), node.input(1), Layer.of(node)
    if node.op.hybrid(node) or (x.dtype == np.int16 and weights.dtype != np.int16):
        return f"its input is {x.dtype}, and its {weights.dtype} weights are not a single constant"
    if x.dtype == np.int16 and (x.quant.zero_point or layer.depth * 2**15 > wide.TWO_PASSES):
        return "its int16 operands have a zero point, or their sums could pass 38 bits"
    if layer.groups > 1 or node.op.channel_axis:
        return "it has groups, and its weights or bias are known only at run time"
    if layer.padded and not layer.quantized:
        return "its weights or bias are known only at run time, so padding with zeros could change the result"
    return None


class LateLayer(Layer):
    """Each image has weights of its own. It is packed as if they were all zero."""

    @property
    def quantized(self) -> bool:
        return False

    def stacked(self) -> LateLayer:
        return self

    def weights(self) -> np.ndarray:
        return np.zeros((self.channels, self.vertical.kernel, self.horizontal.kernel, self.depth), self.input.dtype)

    def bias(self) -> np.ndarray:
        tensor = self.node.op.bias(self.node)
        return super().bias() if tensor and tensor.constant else np.zeros(self.channels, np.float32)


class _LateGemmStep(GemmStep):
    def __init__(self, count: int, source: Rows, output: Output, target: Rows, dot: Dot, isa: Isa) -> None:
        """It reads `count` sets of weights: one for all images, or one for each."""
        super().__init__(source, output, target, dot, isa)
        self._kernel, self._dot = replace(self._kernel, prefetches=0), dot
        self._width = len(self._kernel.counts) * isa.lanes  # of a block, in channels
        self.weights = Tensor("packed", dot.weights.dtype, (count, self.packed.size // dot.weights.size))
        self.inputs += (self.weights,)

    def reads(self, tensor: Tensor, first: tuple[int, int], last: tuple[int, int]) -> range:
        if tensor is self.weights:
            return range(self._start(first[0]), self._start(last[0]) + self.packed.size)
        return super().reads(tensor, first, last)

    def _start(self, image: int) -> int:
        return image % self.weights.shape[0] * self.packed.size

    def _operands(self, image: int, row: int, columns: range, at: Locator) -> tuple[Address, Address, int]:
        x, entry, count = super()._operands(image, row, columns, at)
        return x, at(self.weights) + self._start(image) + entry.offset, count

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        return (Call(call.kernel, call.arguments) for call in super().compute(image, rows, offset, columns, at))

    def moves(self, weights: View, bias: Tensor | None) -> Iterator[Move]:
        """What packs `weights`, which are [..., channels, the rest], and a bias."""
        target, dot, walk = self.weights, self._dot, self._kernel.walk
        *batch, channels, size = weights.shape
        lead, width, step = len(batch), min(self._width, channels), dot.step_size(self._width)
        runs, steps = math.prod(count for count, _ in walk[:-1]), walk[-1][0]
        whole, rest = divmod(size // runs, dot.depth)

        table = round_up(self.columns * ENTRY.itemsize, LINE)
        stride = (self.packed.size - table) // self.columns
        head = stride - runs * steps * step  # the bytes of a block's parameters
        # Lanes that no weight is moved to must be zero, as they are in the template.
        yield from self._template(table, stride, stride if rest or width < self._width else head)

        weights, matrices = weights.unfold(lead + 1, runs, size // runs), View.of(target, (*batch, target.shape[1]))
        outer, regular = (*matrices.strides[:-1], stride), channels // width
        for block, first, count in (0, 0, regular), (regular, channels - width, self.columns - regular):
            start = table + block * stride + head
            source = weights.along(lead, range(first, first + count * width)).unfold(lead, count, width)
            for done, dots, depth in (0, whole, dot.depth), (whole, 1, rest):
                part = source.along(lead + 3, range(done * dot.depth, done * dot.depth + dots * depth))
                part = part.unfold(lead + 3, dots, depth)
                strides = *outer, dot.group_size, steps * step, step, dot.weights.size
                yield Move(part, View(target, part.shape, strides, start + done * step))
            if bias:  # its row lies just before the weights
                part = View(bias, (count, width, dot.depth), (4 * width, 4, dot.weights.size), 4 * first)
                yield Move(part, View(target, (*batch, *part.shape), (*outer, 4, dot.weights.size), start - step))

    def _template(self, table: int, stride: int, length: int) -> Iterator[Move]:
        """What copies the table, and the first `length` bytes of each block, from the packed zeros."""
        data, target, size = self.packed.address.buffer.data, self.weights, self._dot.weights.size
        assert data is not None
        for offset, part in (0, data[None, :table]), (table, data[table:].reshape(-1, stride)[:, :length]):
            values = np.ascontiguousarray(part).view(target.dtype)
            source = View.of(Tensor("template", target.dtype, values.shape, data=values))
            yield Move(source, View(target, (target.shape[0], *values.shape), (self.packed.size, stride, size), offset))


def widen(tensor: Tensor, node: Node, context: Context) -> tuple[list[Step], Tensor]:
    """An operand as float32, or as int16 without its zero point."""
    if tensor.dtype in (np.float32, np.int16):
        return [], tensor
    if tensor.dtype == np.float16:
        result = Tensor(tensor.name, np.dtype(np.float32), tensor.shape)
        chain: list[Node] = [Node(ops.Cast(), (tensor,), (result,))]
    else:
        result = Tensor(tensor.name, np.dtype(np.int16), tensor.shape, WHOLE)
        whole, centred = (Tensor(tensor.name, np.dtype(np.int32), tensor.shape) for _ in range(2))
        zero = Tensor(tensor.name, whole.dtype, (), data=np.array(tensor.quant.zero_point, whole.dtype))
        chain = [
            Node(ops.Cast(), (tensor,), (whole,)),
            Node(ops.Sub(), (whole, zero), (centred,)),
            Node(ops.Cast(), (centred,), (result,)),
        ]
    step = ElementwiseStep(chain, context)
    step.nodes = (node,)
    return [step], result


def multiply(layer: Layer, x: Tensor, weights: View, context: Context) -> list[Step]:
    """The steps of a `LateLayer` whose operands are widened, with `weights` as [..., channels, the rest]."""
    node, coarse = layer.node, None
    steps: list[Step] = []
    bias = node.op.bias(node)
    bias = None if bias is None or bias.constant else bias
    if x.dtype == np.float32:
        steps, bias = widen(bias, node, context) if bias else (steps, bias)
        return [*steps, *_product(Part(layer.reading(x), (), context.isa.float_dot), weights, bias, context)]
    if node.op.wide(node):
        high, part = wide.coarse_pass(layer, context)
        steps, coarse = [high, *_product(part, weights, None, context)], part.layer.node.output
    part = Part(layer.reading(x), (), pair_dot(context.isa), wide.requantization(node, 0, context, coarse).output)
    return [*steps, *_product(part, weights, bias, context)]


def _product(part: Part, weights: View, bias: Tensor | None, context: Context) -> list[Step]:
    gemm = partial(_LateGemmStep, math.prod(weights.shape[:-2]))
    *staging, product = lowering.lower([part._replace(gemm=gemm)], context)
    assert isinstance(product, _LateGemmStep)
    return [MoveStep([part.layer.node], list(product.moves(weights, bias)), context), *staging, product]


def lower(node: Node, context: Context) -> list[Step]:
    layer = LateLayer.of(node)
    (first, x), (second, weights) = (widen(node.input(position), node, context) for position in (0, 1))
    view = View.of(weights, (layer.channels, weights.size // layer.channels))
    return [*first, *second, *multiply(layer, x, view, context)]
