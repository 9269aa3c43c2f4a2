"""Weights or biases that are known only at run time. Packing is then a step, and the same `Gemm` reads its result.

Quantized operands have their zero points taken off first, which makes them 16 bits wide and saves summing the weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Move, View
from litejit.delegate.cpu.kernels.elementwise.step import ElementwiseStep
from litejit.delegate.cpu.kernels.matmul import int16
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpiloguePlan
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.packed import PackedWeights
from litejit.delegate.cpu.kernels.matmul.packing import Frame, Packing
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import UNSCALED
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor
from litejit.graph.limits import MAX_TENSOR_BYTES


def refusal(layer: Layer) -> str | None:
    if layer.hybrid:
        return "its input is float, and its integer weights or its bias are known only at run time"
    if layer.input.dtype == np.int16 and layer.bias and not layer.bias.constant:
        return "its input is int16, and its bias is known only at run time"
    if layer.groups > 1 or layer.weights.strides is None:
        return "it has groups or phases, and its weights or bias are known only at run time"
    if layer.padded and layer.input.dtype.kind == "f":
        return "its weights or bias are known only at run time, so padding with zeros could change the result"
    # At worst, packing adds a block of spare channels, and a few rows of parameters and of spare depth.
    if 4 * layer.matrices * (layer.channels + 128) * (layer.weights.columns + 8) > MAX_TENSOR_BYTES:
        return "its packed weights would be too large a tensor"
    return None


def prepare(layer: Layer, context: Context) -> tuple[list[Step], LayerPlan]:
    steps: list[Step] = []

    def widened(tensor: Tensor) -> Tensor:
        if chain := _widening(tensor):
            steps.append(ElementwiseStep(chain, context))
            steps[-1].nodes = (layer.node,)
        return chain[-1].output if chain else tensor

    layer, weights = replace(layer, input=widened(layer.input)), widened(layer.weights.tensor)
    bias = layer.bias if layer.bias and not layer.bias.constant else None
    if weights.dtype == np.float32:
        plan, bias = LayerPlan(layer, (), context.isa.float_dot), bias and widened(bias)
    else:
        splitting, plan = int16.prepare(layer, context)
        steps += splitting
    assert layer.weights.strides
    shape, strides = zip(*layer.weights.strides, strict=True)
    view = View(weights, shape, tuple(stride * weights.dtype.itemsize for stride in strides))
    return steps, plan._replace(pack=partial(_pack, view, bias, context))


def _widening(tensor: Tensor) -> list[Node]:
    """The nodes, if any are needed, that make an operand float32, or int16 without its zero point."""
    if tensor.dtype in (np.float32, np.int16):
        return []
    if tensor.dtype == np.float16:
        return [Node(ops.Cast(), (tensor,), (Tensor(tensor.name, np.dtype(np.float32), tensor.shape),))]
    whole, centred = (Tensor(tensor.name, np.dtype(np.int32), tensor.shape) for _ in range(2))
    zero = Tensor.of(np.array(tensor.quant.zero_point, whole.dtype))
    return [
        Node(ops.Cast(), (tensor,), (whole,)),
        Node(ops.Sub(), (whole, zero), (centred,)),
        Node(ops.Cast(), (centred,), (Tensor(tensor.name, np.dtype(np.int16), tensor.shape, UNSCALED),)),
    ]


def _pack(
    weights: View, bias: Tensor | None, context: Context, epilogue: EpiloguePlan, packing: Packing
) -> PackedWeights:
    """The step that packs `weights`, which are [..., channels, columns], and the tensor that it fills."""
    layer, type = epilogue.layer, packing.dot.weights
    channels, inputs, outputs = packing.blocks()
    parameters = epilogue.parameters(channels)
    frame = Frame(packing, inputs, outputs, parameters, np.zeros_like(inputs))
    packed = Tensor("packed", type.dtype, (layer.matrices, frame.size // type.size))
    stride = (frame.size - frame.table_size) // len(channels)  # from block to block

    def into_every_matrix(values: np.ndarray, offset: int) -> Move:
        source = View.of(Tensor.of(np.ascontiguousarray(values).reshape(len(values), -1).view(type.dtype)))
        return Move(source, View(packed, (layer.matrices, *source.shape), (frame.size, stride, type.size), offset))

    moves = [
        into_every_matrix(frame.table[None], 0),
        into_every_matrix(parameters.rows[::-1].swapaxes(0, 1), frame.table_size),
    ]
    first = int(frame.starts[0])
    if layer.weights.columns // packing.runs % packing.dot.depth or layer.channels < packing.width:
        # Some lanes get no weight, and must be zero.
        shape = layer.matrices, len(channels), frame.steps_size // type.size
        zero = View.of(Tensor.of(np.zeros(1, type.dtype)))
        moves.append(Move(zero, View(packed, shape, (frame.size, stride, type.size), first)))
    moves += _moves(packing, weights, bias, packed, first, stride)
    step = MoveStep([layer.node], moves, context)
    return PackedWeights(packed, frame.format, frame.modes, len(channels), frame.size, layer.matrices, (step,))


def _moves(
    packing: Packing, weights: View, bias: Tensor | None, packed: Tensor, first: int, stride: int
) -> Iterator[Move]:
    """Of the weights and the bias, into blocks whose steps start at `first` and then every `stride` bytes."""
    dot, runs, step = packing.dot, packing.runs, packing.step_size
    *batch, channels, columns = weights.shape
    lead, width = len(batch), min(packing.width, channels)
    whole, rest = divmod(columns // runs, dot.depth)
    weights = weights.unfold(lead + 1, runs, columns // runs)
    outer = *View.of(packed, (*batch, packed.shape[1])).strides[:-1], stride

    # The last block overlaps the others if the channels do not fill it, and so may the last step lack some depth.
    regular = channels // width
    for block, channel, count in (0, 0, regular), (regular, channels - width, int(channels % width > 0)):
        start = first + block * stride
        source = weights.along(lead, range(channel, channel + count * width)).unfold(lead, count, width)
        for done, dots, depth in (0, whole, dot.depth), (whole, 1, rest):
            part = source.along(lead + 3, range(done * dot.depth, done * dot.depth + dots * depth))
            part = part.unfold(lead + 3, dots, depth)
            strides = *outer, dot.group_size, packing.run_steps * step, step, dot.weights.size
            yield Move(part, View(packed, part.shape, strides, start + done * step))
        if bias:  # it is where the sums start, which is the row just before the steps
            part = View(bias, (count, width, dot.depth), (4 * width, 4, dot.weights.size), 4 * channel)
            yield Move(part, View(packed, (*batch, *part.shape), (*outer, 4, dot.weights.size), start - step))
