"""Operators with no kernel of their own, written in those that have one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from litejit import ops
from litejit.graph import Node, Quantization, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.audio import ENERGY_FLOOR, AudioSpectrogram, Mfcc
from litejit.ops.base import with_shapes
from litejit.ops.checks import integers
from litejit.ops.dtypes import COMPLEX64, FLOAT32, INT8, INT16, INT32, QUANTIZED, UINT8
from litejit.ops.matmul import WeightsFormat, unshuffled
from litejit.ops.quantization import Bounds, dequantize
from litejit.ops.quantizer_tools import NumericVerify
from litejit.passes.spelling import spell_out_attention

_LARGEST = 2**23  # elements of a tensor of the node, which bounds the constants and the intermediates that are made
_LONGEST_FRAME = 2**16
_DEEPEST_PRODUCT = 2**18  # in float64, whose channels are padded to whole vectors
_TALLEST_TRANSFORM = 256  # rows, past which a product with the Fourier matrix is slower than NumPy's transform


class _Parts(list[Node]):
    """The nodes that stand for one."""

    def add(self, op: ops.Operator, inputs: list[Any], like: Tensor) -> Tensor:
        """An input that is no tensor becomes a constant."""
        tensors = (x if isinstance(x, Tensor | None) else _constant(x) for x in inputs)
        self.append(Node(op, tuple(tensors), (like,)))
        return like

    def apply(self, op: ops.Operator, *inputs: Any, dtype: DTypeLike = None, shape: Shape | None = None) -> Tensor:
        """The result has the first input's type, and is a constant if all the inputs are."""
        self.add(op, list(inputs), Tensor("", np.dtype(inputs[0].dtype if dtype is None else dtype), ()))
        node = self.pop()
        node = with_shapes(node, [shape] if shape else op.shapes(node))
        if not node.operands:
            return replace(node.output, data=ops.evaluate(node, [x and x.value for x in node.inputs])[0])
        self.append(node)
        return node.output

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self.apply(ops.Reshape(new_shape=shape), x)

    def crop(self, x: Tensor, axis: int, indices: range) -> Tensor:
        if len(indices) == x.shape[axis]:
            return x
        begin, size = np.zeros(len(x.shape), INT32), np.array(x.shape, INT32)
        begin[axis], size[axis] = indices.start, len(indices)
        return self.apply(ops.Slice(), x, begin, size)


def _constant(value: Any) -> Tensor:
    data = np.array(value, order="C")
    data = data.astype({"f": FLOAT32, "i": INT32}.get(data.dtype.kind, data.dtype))
    return Tensor("", data.dtype, data.shape, data=data)


def decompose(node: Node) -> list[Node]:
    """Nodes that give the same outputs; the node itself if it needs no others or they cannot be found."""
    tensors = [*filter(None, node.inputs), *node.outputs]
    if not all(x.size for x in tensors):
        parts = _without_empty_tensors(node)
    elif (rule := _RULES.get(type(node.op))) and not node.op.late(node) and max(x.size for x in tensors) <= _LARGEST:
        try:
            parts = rule(node, _Parts()) if node.operands else None
        except ValueError:  # a constant holds a bad index, which is for a call to report
            parts = None
    else:
        return spell_out_attention(node)
    return [node] if parts is None else [replace(part, index=node.index) for part in parts]


def _without_empty_tensors(node: Node[ops.Operator]) -> list[Node] | None:
    """An empty tensor is neither written nor read. What is computed from nothing else is a constant."""
    op, parts = node.op, _Parts()
    if op.stateful(node) or op.late(node) or isinstance(op, ops.ControlFlow):
        return None
    if not any(y.size for y in node.outputs):
        return []
    if any(x.size for x in node.operands):
        joins = isinstance(op, ops.Concatenation)
        return [replace(node, inputs=tuple(x for x in node.inputs if x and x.size))] if joins else None
    if not node.operands or max(y.size for y in node.outputs) > _LARGEST or op.work(node) > 16 * _LARGEST:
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


def _select(node: Node[ops.Select], parts: _Parts) -> list[Node] | None:
    condition, shape = node.input(), node.op.condition_shape(node)
    if condition.size in (1, node.output.size):
        return None
    parts.add(ops.SelectV2(), [parts.reshape(condition, *shape), *node.inputs[1:]], node.output)
    return parts


def _verify(node: Node[NumericVerify], parts: _Parts) -> list[Node] | None:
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


def _dequantize(node: Node, parts: _Parts) -> list[Node] | None:
    if node.input().dtype.kind not in "iu" or node.output.dtype != FLOAT32 or not (line := _by_channel(node.input())):
        return None
    real = parts.apply(ops.Cast(), node.input(), dtype=FLOAT32)
    parts.add(ops.Mul(), [parts.apply(ops.Sub(), real, line[1].astype(FLOAT32)), line[0]], node.output)
    return parts


def _quantize(node: Node, parts: _Parts) -> list[Node] | None:
    y = node.output
    if node.input().dtype != FLOAT32 or not (line := _by_channel(y)):
        return None
    steps = Tensor("", INT32, y.shape, Quantization.of(1), bits=24)  # whose bounds are floats, and pass any of `y`
    parts.add(ops.Quantize(), [parts.apply(ops.Div(), node.input(), line[0])], steps)
    stored = parts.add(ops.Add(), [steps, line[1]], Tensor("", INT32, y.shape))
    low, high = y.limits
    parts.add(ops.Cast(), [parts.apply(ops.Minimum(), parts.apply(ops.Maximum(), stored, low), high)], y)
    return parts


def _pairs(parts: _Parts, x: Tensor) -> Tensor:
    """Complex numbers as floats, with one more axis."""
    return parts.apply(ops.Bitcast(), x, dtype=FLOAT32, shape=(*x.shape, 2))


def _swapped(parts: _Parts, pairs: Tensor) -> Tensor:
    return parts.apply(ops.ReverseV2(), pairs, [len(pairs.shape) - 1])


def _complex_product(node: Node, parts: _Parts) -> list[Node] | None:
    """a * b = a * real(b) + (i * a) * imag(b)."""
    if node.output.dtype != COMPLEX64:
        return None
    a, b = sorted(map(node.input, (0, 1)), key=lambda x: x.constant)
    pairs, shape = _pairs(parts, a), (*b.shape, 1)
    real, imaginary = (parts.reshape(parts.apply(op, b, dtype=FLOAT32), *shape) for op in (ops.Real(), ops.Imag()))
    turned = parts.apply(ops.Mul(), parts.apply(ops.Mul(), _swapped(parts, pairs), [-1.0, 1.0]), imaginary)
    total = parts.apply(ops.Add(), turned, parts.apply(ops.Mul(), pairs, real))
    parts.add(ops.Bitcast(), [total], node.output)
    return parts


def _fourier(node: Node, parts: _Parts) -> list[Node] | None:
    """The rows' transforms, and then those of the columns as a product with the Fourier matrix."""
    x, (height, width) = node.input(), integers(node.input(1))
    if not 1 < height <= _TALLEST_TRANSFORM:
        return None
    x = parts.crop(x, len(x.shape) - 2, range(min(height, x.shape[-2])))
    count, rows = math.prod(x.shape[:-2]), x.shape[-2]
    spectra = parts.apply(ops.Rfft2D(), parts.reshape(x, count, rows, 1, x.shape[-1]), [1, width], dtype=COMPLEX64)
    pairs = _pairs(parts, spectra)
    both = parts.apply(ops.Concatenation(1), pairs, parts.apply(ops.Mul(), _swapped(parts, pairs), [1.0, -1.0]))
    angles = np.outer(np.arange(height), np.arange(rows)) * (2 * math.pi / height)
    matrix = _constant(np.hstack([np.cos(angles), np.sin(angles)]))
    product = parts.apply(ops.BatchMatmul(), matrix, parts.reshape(both, count, 2 * rows, 2 * spectra.shape[-1]))
    parts.add(ops.Bitcast(), [product], node.output)
    return parts


def _spectrogram(node: Node[AudioSpectrogram], parts: _Parts) -> list[Node] | None:
    op, (samples, channels), frames = node.op, node.input().shape, node.output.shape[1]
    if op.fft_length > _LONGEST_FRAME:
        return None
    run = math.gcd(op.window_size, op.stride)  # frames are gathered in runs of this many samples
    x = parts.apply(ops.Transpose(), parts.crop(node.input(), 0, range(samples - samples % run)), [1, 0])
    picks = np.arange(frames)[:, None] * (op.stride // run) + np.arange(op.window_size // run)
    x = parts.apply(ops.Gather(axis=1), parts.reshape(x, channels, samples // run, run), picks)
    x = parts.apply(ops.Mul(), parts.reshape(x, channels, frames, 1, op.window_size), op.window)
    x = parts.apply(ops.ComplexAbs(), parts.apply(ops.Rfft2D(), x, [1, op.fft_length], dtype=COMPLEX64), dtype=FLOAT32)
    x = parts.apply(ops.Square(), x) if op.magnitude_squared else x
    parts.add(ops.Reshape(new_shape=node.output.shape), [x], node.output)
    return parts


def _cepstrum(node: Node[Mfcc], parts: _Parts) -> list[Node] | None:
    x, rate, y, bands = node.input(0), node.input(1), node.output, node.op.filterbank_channel_count
    largest = bands * max(x.shape[2], y.shape[2], math.prod(y.shape[:2]))
    if not rate.constant or rate.value.item() <= 0 or largest > _LARGEST:
        return None
    bins = node.op.bins(node, rate.value.item())
    if bins is None:
        parts.add(ops.BroadcastTo(), [0.0, y.shape], y)
    if not bins:
        return parts or None
    dense, bank = ops.FullyConnected(keep_num_dims=True), node.op.filter_bank(node, rate.value.item(), bins)
    energies = parts.apply(dense, parts.apply(ops.Sqrt(), parts.crop(x, 2, bins)), bank.T, None)
    logarithms = parts.apply(ops.Log(), parts.apply(ops.Maximum(), _constant(ENERGY_FLOOR), energies))
    parts.add(dense, [logarithms, node.op.cosines.T, None], y)
    return parts


def _sparse_lookup(node: Node[ops.EmbeddingLookupSparse], parts: _Parts) -> list[Node] | None:
    (ids, coordinates, _, weights, table), y = map(node.input, range(5)), node.output
    groups, width = y.shape[: coordinates.shape[1] - 1], table.size // table.shape[0]
    if not groups or ids.size * width > _LARGEST:
        return None
    places, weights = parts.crop(coordinates, 1, range(len(groups))), parts.reshape(weights, ids.size, 1)

    def total(values: Tensor) -> Tensor:
        return parts.apply(ops.ScatterNd(), places, values, [*groups, values.shape[1]], dtype=FLOAT32)

    rows = parts.apply(ops.Gather(), parts.reshape(table, table.shape[0], width), ids)
    sums = total(parts.apply(ops.Mul(), rows, weights))
    if node.op.combiner != ops.Combiner.SUM:
        squares = node.op.combiner == ops.Combiner.SQRTN
        norms = parts.apply(ops.Sqrt(), total(parts.apply(ops.Square(), weights))) if squares else total(weights)
        used = parts.apply(ops.Greater(), total(_constant(np.ones(weights.shape))), 0.0, dtype=bool)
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


def _in_blocks(node: Node, parts: _Parts, bias: Tensor | None, bounds: Bounds, transposed: bool) -> list[Node] | None:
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


def _batch_product(node: Node[ops.BatchMatmul], parts: _Parts) -> list[Node] | None:
    if node.op.adj_x or node.input().dtype not in QUANTIZED or node.output.dtype not in QUANTIZED:
        return None
    return _in_blocks(node, parts, None, node.output.limits, not node.op.adj_y)


def _dense(node: Node[ops.FullyConnected], parts: _Parts) -> list[Node] | None:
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


_RULES: dict[type, Callable[[Any, _Parts], list[Node] | None]] = {
    ops.Select: _select,
    NumericVerify: _verify,
    ops.Dequantize: _dequantize,
    ops.Quantize: _quantize,
    ops.Mul: _complex_product,
    ops.Rfft2D: _fourier,
    AudioSpectrogram: _spectrogram,
    Mfcc: _cepstrum,
    ops.FullyConnected: _dense,
    ops.BatchMatmul: _batch_product,
    ops.EmbeddingLookupSparse: _sparse_lookup,
}
