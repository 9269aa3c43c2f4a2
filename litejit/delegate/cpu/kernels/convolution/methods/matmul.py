"""BATCH_MATMUL: FULLY_CONNECTED where the second operand is one constant matrix, and else packed at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import single
from litejit.delegate.cpu.kernels.convolution.methods import choice, late
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.kernels.movement.views import Move, View
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Quantization, Tensor
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.graph.memo import remember

MOST_MATRICES = 2**14  # each is a call


def _matrices(tensor: Tensor, transposed: bool) -> View:
    *batch, rows, columns = range(len(tensor.shape))
    return View.of(tensor).transpose((*batch, columns, rows) if transposed else (*batch, rows, columns))


def _batch(node: Node) -> tuple[int, ...]:
    """The axes along which the second operand changes, or none if it is a single matrix."""
    return node.output.shape[:-2] if math.prod(node.input(1).shape[:-2]) > 1 else ()


def _dense(node: Node) -> Node:
    """The product of all rows with one matrix. Its weights are a constant only if the second operand is just that."""
    a, b, op = node.input(0), node.input(1), node.op
    channels, depth = _matrices(b, not op.adj_y).shape[-2:]

    def operands() -> tuple[Tensor, Tensor | None]:
        values = None
        if b.constant and not _batch(node):
            values = b.value.reshape(channels, depth) if op.adj_y else b.value.reshape(depth, channels).T.copy()
        zero = b.quant.zero_point if a.dtype.kind != "f" else 0
        quantization = b.quantization and Quantization.of(b.quant.scale, zero)
        # A bias of 64 bits is what gives FULLY_CONNECTED sums as wide as this operator's.
        bias = Tensor("", np.dtype(np.int64), (channels,), data=np.zeros(channels, np.int64))
        return Tensor(b.name, b.dtype, (channels, depth), quantization, values), bias if a.dtype == np.int16 else None

    shape = (*node.output.shape[:-1], depth)
    rows = Tensor(a.name, a.dtype, shape, a.quantization) if op.adj_x or a.shape != shape else a
    dense = ops.FullyConnected(asymmetric_quantize_inputs=op.asymmetric_quantize_inputs)
    return replace(node, op=dense, inputs=(rows, *remember(b, ("dense", op, a.dtype), operands)))


def _refusal(node: Node) -> str | None:
    dense = _dense(node)
    x, weights, matrices = dense.input(0), dense.input(1), math.prod(_batch(node))
    if node.output.dtype == np.int32:
        return "it gives its sums unscaled"
    if weights.dtype == np.int16 and weights.quant.zero_point:
        return "its int16 operand has a zero point"
    # At worst, packing adds a block of spare channels, and a few rows of parameters and of spare depth.
    packed = matrices * (weights.shape[0] + 128) * (weights.shape[1] + 8)
    if matrices > MOST_MATRICES or 4 * max(x.size, packed) > MAX_TENSOR_BYTES:
        return "it has too many matrices"
    return choice.refusal(dense)


@lowers(ops.BatchMatmul, refusal=_refusal)
def _lower(group: Sequence[Node], context: Context) -> list[Step]:
    (node,), dense = group, _dense(group[0])
    rows = dense.input(0)
    steps: list[Step] = []
    if rows is not node.input(0):
        steps.append(MoveStep(group, [Move(_matrices(node.input(0), node.op.adj_x), View.of(rows))], context))
    steps += choice.lower([dense], context) if dense.input(1).constant else _multiply_late(node, dense, context)
    for step in steps:
        step.nodes = (node,)
    return steps


def _multiply_late(node: Node, dense: Node, context: Context) -> list[Step]:
    (first, x), (second, b) = (late.widen(tensor, node, context) for tensor in (dense.input(0), node.input(1)))
    layer, batch = late.LateLayer.of(dense), _batch(node)
    layer = replace(layer, batch=math.prod(batch), vertical=single(layer.pixels // math.prod(batch)))
    weights = _matrices(b, not node.op.adj_y)
    weights = weights.broadcast((*batch, *weights.shape[-2:]))
    return [*first, *second, *late.multiply(layer, x, weights, context)]
