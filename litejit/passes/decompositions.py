"""Operators with no kernel of their own, written in those that have one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from litejit import ops
from litejit.graph import Node, Quantization, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.audio import AudioSpectrogram, Mfcc
from litejit.ops.dtypes import FLOAT32, INT8, INT16, INT32, QUANTIZED, UINT8
from litejit.ops.genai import ScaledDotProductAttention
from litejit.ops.matmul import WeightsFormat, unshuffled
from litejit.ops.quantization import Bounds, dequantize
from litejit.ops.quantizer_tools import NumericVerify
from litejit.passes import spectra
from litejit.passes.nodes import LARGEST, Parts, constant

_DEEPEST_PRODUCT = 2**18  # in float64, whose channels are padded to whole vectors


def decompose(node: Node) -> list[Node]:
    """Nodes that give the same outputs; the node itself if it needs no others or they cannot be found."""
    tensors = [*filter(None, node.inputs), *node.outputs]
    if not all(x.size for x in tensors):
        parts = _without_empty_tensors(node)
    elif (rule := _RULES.get(type(node.op))) and not node.op.late(node) and max(x.size for x in tensors) <= LARGEST:
        try:
            parts = rule(node, Parts()) if node.operands else None
        except ValueError:  # a constant holds a bad index, which is for a call to report
            parts = None
    else:
        parts = _attention(node, Parts()) if isinstance(node.op, ScaledDotProductAttention) else None
    return [node] if parts is None else [replace(part, index=node.index) for part in parts]


def _without_empty_tensors(node: Node[ops.Operator]) -> list[Node] | None:
    """An empty tensor is neither written nor read. What is computed from nothing else is a constant."""
    op, parts = node.op, Parts()
    if op.stateful(node) or op.late(node) or isinstance(op, ops.ControlFlow):
        return None
    if not any(y.size for y in node.outputs):
        return []
    if any(x.size for x in node.operands):
        joins = isinstance(op, ops.Concatenation)
        return [replace(node, inputs=tuple(x for x in node.inputs if x and x.size))] if joins else None
    if not node.operands or max(y.size for y in node.outputs) > LARGEST or op.work(node) > 16 * LARGEST:
        return None
    arrays = [x and (x.value if x.constant else np.empty(x.shape, x.dtype)) for x in node.inputs]
    try:
        results = ops.evaluate(node, arrays)
    except ValueError:  # which is for a call to report
        return None
    for y, result in zip(node.outputs, results, strict=True):
        if y.size:
            one = result.reshape(-1)[:1]
            data = one.reshape(()).copy() if result.tobytes() == one.tobytes() * y.size else result
            parts.add(ops.BroadcastTo(), [Tensor("", y.dtype, data.shape, y.quantization, data), y.shape or [1]], y)
    return parts


def _select(node: Node[ops.Select], parts: Parts) -> list[Node] | None:
    condition, shape = node.input(), node.op.condition_shape(node)
    if condition.size in (1, node.output.size):
        return None
    parts.add(ops.SelectV2(), [parts.reshape(condition, *shape), *node.inputs[1:]], node.output)
    return parts


def _verify(node: Node[NumericVerify], parts: Parts) -> list[Node] | None:
    if node.op.checks:
        return None
    parts.add(ops.Sub(), [parts.apply(ops.Dequantize(), node.input(), dtype=FLOAT32), node.input(1)], node.output)
    return parts


def _by_channel(tensor: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """Its scales and zero points in a shape that broadcasts, if it has one of each for each channel."""
    quant = tensor.quantization
    if quant is None or not quant.per_channel or quant.blocks or np.abs(quant.scales).min() < 2.0**-120:
        return None
    shape = [-1 if axis == quant.axis else 1 for axis in range(len(tensor.shape))]
    return quant.scales.reshape(shape), quant.zero_points.reshape(shape)


def _dequantize(node: Node, parts: Parts) -> list[Node] | None:
    if node.input().dtype.kind not in "iu" or node.output.dtype != FLOAT32 or not (line := _by_channel(node.input())):
        return None
    real = parts.apply(ops.Cast(), node.input(), dtype=FLOAT32)
    parts.add(ops.Mul(), [parts.apply(ops.Sub(), real, line[1].astype(FLOAT32)), line[0]], node.output)
    return parts


def _quantize(node: Node, parts: Parts) -> list[Node] | None:
    y = node.output
    if node.input().dtype != FLOAT32 or not (line := _by_channel(y)):
        return None
    steps = Tensor("", INT32, y.shape, Quantization.of(1), bits=24)  # whose bounds are floats, and pass any of `y`
    parts.add(ops.Quantize(), [parts.apply(ops.Div(), node.input(), line[0])], steps)
    stored = parts.add(ops.Add(), [steps, line[1]], Tensor("", INT32, y.shape))
    low, high = y.limits
    parts.add(ops.Cast(), [parts.apply(ops.Minimum(), parts.apply(ops.Maximum(), stored, low), high)], y)
    return parts


def _attention(node: Node[ScaledDotProductAttention], parts: Parts) -> list[Node]:
    """In the operators that newer language models use."""
    logits, (_, _, groups, depth) = node.op.logits_shape(node), node.input(1).shape
    batch, heads, tokens, keys = logits

    def by_group(x: Tensor) -> Tensor:
        _, rows, own, _ = x.shape
        return parts.reshape(parts.apply(ops.Transpose(), x, [0, 2, 1, 3]), batch, groups, own // groups, rows, depth)

    q, k, v = (by_group(node.input(position)) for position in range(3))
    q = parts.apply(ops.Mul(), q, float(node.op.scale or 1 / math.sqrt(depth)))
    y = parts.reshape(parts.apply(ops.BatchMatmul(adj_y=True), q, k), *logits)
    if cap := float(node.op.logit_cap):
        y = parts.apply(ops.Mul(), parts.apply(ops.Tanh(), parts.apply(ops.Div(), y, cap)), cap)
    if mask := node.optional(3):
        y = parts.apply(ops.Add(), y, mask)
    y = parts.reshape(parts.apply(ops.Softmax(beta=1), y), *q.shape[:-1], keys)
    y = parts.reshape(parts.apply(ops.BatchMatmul(), y, v), batch, heads, tokens, depth)
    parts.add(ops.Transpose(), [y, [0, 2, 1, 3]], node.output)
    return parts


def _sparse_lookup(node: Node[ops.EmbeddingLookupSparse], parts: Parts) -> list[Node] | None:
    (ids, coordinates, _, weights, table), y = map(node.input, range(5)), node.output
    groups, width = y.shape[: coordinates.shape[1] - 1], table.size // table.shape[0]
    if not groups or ids.size * width > LARGEST:
        return None
    places, weights = parts.crop(coordinates, 1, range(len(groups))), parts.reshape(weights, ids.size, 1)

    def total(values: Tensor) -> Tensor:
        return parts.apply(ops.ScatterNd(), places, values, [*groups, values.shape[1]], dtype=FLOAT32)

    rows = parts.apply(ops.Gather(), parts.reshape(table, table.shape[0], width), ids)
    sums = total(parts.apply(ops.Mul(), rows, weights))
    if node.op.combiner != ops.Combiner.SUM:
        squares = node.op.combiner == ops.Combiner.SQRTN
        norms = parts.apply(ops.Sqrt(), total(parts.apply(ops.Square(), weights))) if squares else total(weights)
        used = parts.apply(ops.Greater(), total(constant(np.ones(weights.shape))), 0.0, dtype=bool)
        sums = parts.apply(ops.Div(), sums, parts.apply(ops.SelectV2(), used, norms, 1.0, dtype=FLOAT32))
    parts.add(ops.Reshape(new_shape=y.shape), [sums], y)
    return parts


@frozen
class RealProduct(ops.Operator):
    """Takes quantized rows, and real weights and biases as a FULLY_CONNECTED's. Only its result is rounded."""

    stands_for: str
    bounds: Bounds

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.stands_for


def _in_blocks(node: Node, parts: Parts, bias: Tensor | None, bounds: Bounds, transposed: bool) -> list[Node] | None:
    x, weights = node.input(0), node.input(1)
    if x.dtype not in QUANTIZED or not (weights.constant and weights.quant.blocks) or len(weights.shape) != 2:
        return None
    if (bias and not bias.constant) or max(weights.shape) > _DEEPEST_PRODUCT:
        return None
    real = dequantize(weights.value, weights)
    real = real.T if transposed else real
    biases = dequantize(bias.value, bias).ravel() if bias else np.zeros(len(real))
    parts.add(RealProduct(node.op.name, bounds), [x, real, biases], node.output)
    return parts


def _batch_product(node: Node[ops.BatchMatmul], parts: Parts) -> list[Node] | None:
    if node.op.adj_x or node.input().dtype not in QUANTIZED or node.output.dtype not in QUANTIZED:
        return None
    return _in_blocks(node, parts, None, node.output.limits, not node.op.adj_y)


def _dense(node: Node[ops.FullyConnected], parts: Parts) -> list[Node] | None:
    """From uint8 to int16, it is a layer of int16 by int8 whose sums have 32 bits."""
    (x, weights), bias, y = map(node.input, (0, 1)), node.op.bias(node), node.output
    if x.dtype not in QUANTIZED or not weights.constant:
        return None
    shuffled = node.op.weights_format != WeightsFormat.DEFAULT
    if weights.quant.blocks:
        return None if shuffled else _in_blocks(node, parts, bias, node.op.bounds(node), transposed=False)
    if (x.dtype, y.dtype) != (UINT8, INT16) or y.quant.zero_point or weights.quant.per_channel or weights.bits:
        return None
    zero, weights_zero = (128, 128) if shuffled else (x.quant.zero_point, weights.quant.zero_point)
    centred = parts.apply(ops.Sub(), parts.apply(ops.Cast(), x, dtype=INT32), zero)
    wide = parts.add(ops.Cast(), [centred], Tensor("", INT16, x.shape, Quantization.of(x.quant.scale)))
    values = ((unshuffled(weights.value) if shuffled else weights.value) ^ 128).view(INT8)
    signed = Tensor(weights.name, INT8, values.shape, Quantization.of(weights.quant.scale, weights_zero - 128), values)
    op = replace(node.op, weights_format=WeightsFormat.DEFAULT)
    parts.add(op, [wide, signed, bias or np.zeros(len(values), INT32)], y)
    if shuffled:
        parts.add(ops.BitwiseXor(), [x, np.uint8(128)], node.outputs[1])
    return parts


_RULES: dict[type, Callable[[Any, Parts], list[Node] | None]] = {
    ops.Select: _select,
    NumericVerify: _verify,
    ops.Dequantize: _dequantize,
    ops.Quantize: _quantize,
    ops.Mul: spectra.complex_product,
    ops.Rfft2D: spectra.fourier,
    AudioSpectrogram: spectra.spectrogram,
    Mfcc: spectra.cepstrum,
    ops.FullyConnected: _dense,
    ops.BatchMatmul: _batch_product,
    ops.EmbeddingLookupSparse: _sparse_lookup,
}
