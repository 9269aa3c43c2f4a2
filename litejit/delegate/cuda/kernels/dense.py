"""CONV_2D, the transposed convolutions, FULLY_CONNECTED and BATCH_MATMUL as calls of `Gemm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Type, f16, f32, type_of
from litejit.codegen.isa.ptx import MatrixUnit
from litejit.delegate.common.broadcast import strides
from litejit.delegate.common.buffers import constant
from litejit.delegate.common.views import Move, View
from litejit.delegate.cuda.kernels import movement, output_stage
from litejit.delegate.cuda.kernels.epilogue import Epilogue, absorbs
from litejit.delegate.cuda.kernels.gemm import Gemm, Matrices
from litejit.delegate.cuda.kernels.indexing import ROWS, Walk, walk
from litejit.delegate.cuda.kernels.output_stage import OutputStage, zero_of
from litejit.delegate.cuda.kernels.patches import Patches, TransposedPatches
from litejit.delegate.cuda.kernels.product import TILE_CHANNELS, Pack, Product
from litejit.delegate.cuda.steps import Argument, Call, Context, Step, lowers
from litejit.graph import Node, Tensor
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.convolution import Transposed
from litejit.ops.dtypes import FLOAT32, UINT8
from litejit.passes.padding import PaddedConv2D

_STEP = 64  # bytes of the depth; a shallow layer takes half as many if that spares it padding
_SHALLOW = 3 * _STEP
_TRANSPOSED = ops.TransposeConv, ops.Convolution2DTransposeBias
_MOST_PHASES = 16  # of a transposed convolution, each of which multiplies all of the weights


class Dense(NamedTuple):
    """A layer whose tile is yet to be chosen."""

    kernel: Gemm
    source: Tensor
    arguments: list[Argument]  # those between the source and the target
    before: list[Call]  # which prepare the operands


def _shape(node: Node) -> tuple[int, int, int]:
    """The weights as matrices, channels and depth."""
    weights, channels = node.input(1), node.op.channels(node)
    if isinstance(node.op, ops.BatchMatmul):
        return math.prod(weights.shape[:-2]), channels, node.op.depth(node)
    groups = node.op.groups(node) if isinstance(node.op, ops.Conv2D) else 1
    return groups, channels // groups, weights.size // channels


def _refusal(node: Node) -> str | None:
    if reason := output_stage.refusal(node):
        return reason
    x, weights, (matrices, channels, depth) = node.input(node.op.data_input), node.input(1), _shape(node)
    if weights.dtype != x.dtype and not weights.constant:
        return f"its weights are {weights.type_name}, and known only at run time"
    if matrices * round_up(channels, 32) * round_up(depth * x.dtype.itemsize, _STEP) > MAX_TENSOR_BYTES:
        return "its packed weights would pass the limit for a tensor"
    if isinstance(node.op, Transposed) and node.op.stride_h * node.op.stride_w > _MOST_PHASES:
        return "most of its products would be with padding"
    if isinstance(node.op, ops.Conv2D):
        columns = node.op.windows(node)[1]
        if (columns.extent + columns.size) * x.shape[3] > MAX_TENSOR_BYTES:
            return "its padded rows would pass the limit for a tensor"
        if matrices > 1 and not weights.constant:
            return "it has groups, and weights that are known only at run time"
    return None


def centred(weights: Tensor) -> tuple[np.ndarray, int]:
    """A constant's values, and the zero point that remains once they are int8 if they can be."""
    values, zero = weights.value, zero_of(weights)
    if values.dtype.kind != "i" and values.dtype != UINT8:
        return values.astype(FLOAT32), 0
    fits = int(values.min()) - zero >= -128 and int(values.max()) - zero <= 127
    return ((values.astype(np.int16) - zero).astype(np.int8), 0) if fits else (values, zero)


def _unit(x: Tensor, weights: np.dtype, context: Context) -> MatrixUnit:
    if x.dtype != FLOAT32:
        return MatrixUnit(type_of(x.dtype), type_of(weights))
    return MatrixUnit(f16, f16) if context.precision == "half" else MatrixUnit(f32, f32)


def _product(unit: MatrixUnit, channels: int, depth: int, chunk: int) -> Product:
    size, tiles = round_up(depth, chunk or 1) * unit.inputs.size, 1 if channels <= TILE_CHANNELS else 2
    turns = 1 if chunk or (size < _SHALLOW and 0 < size % _STEP <= _STEP // 2) else 2
    return Product(unit, turns, ceil_div(size, turns * _STEP // 2), tiles, ceil_div(channels, tiles * TILE_CHANNELS))


def plan(nodes: Sequence[Node], context: Context, chunk: int = 0) -> Dense:
    """With a `chunk`, the depth is padded to a multiple of it, and taken in short steps."""
    node, op, x, weights = nodes[0], nodes[0].op, nodes[0].input(nodes[0].op.data_input), nodes[0].input(1)
    (matrices, channels, depth), is_matmul = _shape(node), isinstance(op, ops.BatchMatmul)
    transposed, layer_groups = is_matmul and not op.adj_y, 1 if is_matmul else matrices
    values, zero = centred(weights) if weights.constant else (None, zero_of(weights))
    # The bias has a term for each channel only, so it cannot hold the sums of several matrices that share theirs.
    known = values is not None and matrices == layer_groups
    product = _product(_unit(x, weights.dtype if values is None else values.dtype, context), channels, depth, chunk)
    product = replace(product, input_sums=bool(zero), weight_sums=bool(zero_of(x)) and not known)

    weight_sums = np.array(-product.depth * zero)
    if values is not None:
        values = (values.swapaxes(-1, -2) if transposed else values).reshape(matrices, channels, depth)
        if known and x.dtype != FLOAT32:
            weight_sums = values.sum(2, np.int64).ravel() - depth * zero
    stage, constants = OutputStage.of(node, weight_sums, zero, layer_groups, product.channels)

    before: list[Call] = []
    packed: Argument
    if values is None:
        packed = Tensor("packed weights", UINT8, (matrices * product.size,))
        pack = Pack(product, context.stored(weights), matrices, channels, depth, transposed)
        before.append(Call(pack, [weights, constants, packed]))
    else:
        packed = constant(product.pack(values, zero))

    patches = _patches(node, context.stored(x), depth)
    if is_matmul and op.adj_x:
        view = View.of(x).transpose([*range(len(x.shape) - 2), -1, -2])
        x = Tensor("transposed", x.dtype, view.shape)
        before.append(movement.call(Move(view, View.of(x))))

    height, independent = node.output.size // op.channels(node), None
    if not known and is_matmul:
        batch, height = node.output.shape[:-2], node.output.shape[-2]
        independent = Matrices(math.prod(batch), _batch_walk(x, batch, height), _batch_walk(weights, batch, 1))
    elif not known:
        independent = Matrices(1, ((ROWS, height),), ((ROWS, 1),))
    epilogue, arguments = Epilogue.after(nodes, context, stage.type)
    kernel = Gemm(patches, product, stage, epilogue, height, channels, layer_groups, independent)
    return Dense(kernel, x, [packed, constants, *arguments], before)


def _patches(node: Node, type: Type, depth: int) -> Patches:
    if isinstance(node.op, ops.Conv2D):
        return Patches.of(type, node.input().shape[3], node.input(1).shape[3], node.op.windows(node))
    if isinstance(node.op, Transposed):
        return TransposedPatches(type, node.input(1).shape[3], node.input(1).shape[3], *node.op.windows(node))
    return Patches(type, depth, depth)


def _batch_walk(operand: Tensor, batch: Sequence[int], unit: int) -> Walk:
    """From the number of a product to `unit` times that of the operand's matrix."""
    own = (1,) * (len(batch) + 2 - len(operand.shape)) + operand.shape[:-2]
    steps = [0 if operand.constant else math.prod(own), *strides(batch, tuple(size > 1 for size in own))]
    return walk((ROWS, *batch), (step * unit for step in steps))


def macs(node: Node) -> int:
    x, weights = node.input(node.op.data_input), node.input(1)
    return (
        x.size // x.shape[3] * weights.size if isinstance(node.op, Transposed) else node.output.size * _shape(node)[2]
    )


@lowers(ops.Conv2D, PaddedConv2D, ops.FullyConnected, ops.BatchMatmul, *_TRANSPOSED, refusal=_refusal, absorbs=absorbs)
def _lower(nodes: Sequence[Node], context: Context) -> Step:
    layer = plan(nodes, context)

    def calls(rows: int) -> list[Call]:
        return [*layer.before, Call(layer.kernel.tiled(rows), [layer.source, *layer.arguments, nodes[-1].output])]

    return Step(nodes, f"matrix product of {layer.kernel.product.unit.inputs}", calls, macs(nodes[0]))
