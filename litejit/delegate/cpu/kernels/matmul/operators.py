"""FULLY_CONNECTED and BATCH_MATMUL as layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Move, View
from litejit.delegate.cpu.kernels.matmul import methods
from litejit.delegate.cpu.kernels.matmul.layer import Layer, operands
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.ops.fused import stored_bounds
from litejit.passes.products import PermutedMatmul


def dense_layer(node: Node[ops.FullyConnected]) -> Layer:
    channels, depth = node.input(1).shape
    weights = Weights.of(node.input(1), channels, depth)
    return Layer(**operands(node, weights), height=node.input().size // depth, depth=depth, channels=channels)


@lowers(
    ops.FullyConnected,
    refusal=lambda node: methods.refusal(dense_layer(node)),
    absorbs=lambda group, node: methods.fuses(dense_layer(group[0]), group[1:], node),
    pitched=lambda group: methods.pitched(dense_layer(group[0]), group[1:]),
)
def _lower_dense(group: Sequence[Node], context: Context) -> list[Step]:
    return methods.lower(dense_layer(group[0]), group[1:], context)


def _batch_layer(node: Node[ops.BatchMatmul]) -> Layer:
    """The second operand is the weights. The first is copied if it is transposed or broadcast."""
    a, b, y, op = node.input(0), node.input(1), node.output, node.op
    channels, depth = y.shape[-1], b.shape[-1 if op.adj_y else -2]
    own = (1,) * (len(y.shape) - len(b.shape)) + b.shape[:-2]
    # Along the first axes the matrices repeat as a cycle, and along later ones each use has its own copy.
    lead = next((axis for axis, size in enumerate(own) if size > 1), len(own))
    weights = Weights.of(b, channels, depth, not op.adj_y).broadcast(own[lead:], y.shape[lead:-2])
    weights = replace(weights, strides=op.strides) if isinstance(op, PermutedMatmul) else weights
    batch, shape = math.prod(y.shape[:-2]) if lead < len(own) else 1, (*y.shape[:-1], depth)
    return Layer(
        node=node,
        input=Tensor(a.name, a.dtype, shape, a.quantization) if op.adj_x or a.shape != shape else a,
        weights=weights.for_input(a),
        output=y,
        bounds=stored_bounds((-np.inf, np.inf), y),
        batch=batch,
        height=y.size // channels // batch,
        depth=depth,
        channels=channels,
    )


def _batch_refusal(node: Node) -> str | None:
    layer, b = _batch_layer(node), node.input(1)
    if 4 * layer.input.size > MAX_TENSOR_BYTES or layer.weights.size > b.size + methods.MOST_SPARE_WEIGHTS:
        return "its operands are too large once they are broadcast"
    return methods.refusal(layer)


def _batch_absorbs(group: Sequence[Node], node: Node) -> bool:
    """JAX writes a dense layer as a product with one constant matrix."""
    layer = _batch_layer(group[0])
    return layer.matrices == 1 and methods.fuses(layer, group[1:], node)


@lowers(ops.BatchMatmul, PermutedMatmul, refusal=_batch_refusal, absorbs=_batch_absorbs)
def _lower_batch(group: Sequence[Node], context: Context) -> list[Step]:
    node, layer = group[0], _batch_layer(group[0])
    steps: list[Step] = []
    if layer.input is not node.input():
        *batch, rows, columns = range(len(node.input().shape))
        source = View.of(node.input()).transpose((*batch, columns, rows) if node.op.adj_x else (*batch, rows, columns))
        steps.append(MoveStep([node], [Move(source, View.of(layer.input))], context))
    return [*steps, *methods.lower(layer, group[1:], context)]
