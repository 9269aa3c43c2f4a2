"""FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field, replace
from enum import IntEnum

import numpy as np

from litejit.graph import Node, Quantization, Shape
from litejit.graph.limits import MAX_RANK
from litejit.graph.sizes import first_long_axis
from litejit.ops import checks
from litejit.ops.base import Arrays, AxisMap, Runner, broadcast_axes, elements, operator, same_axes
from litejit.ops.dtypes import FLOAT32, FLOAT64, FLOATS, INT8, INT16, INT32, INT64, QUANTIZED, UINT8, Types
from litejit.ops.fitting import Fit, Masking, open_axes
from litejit.ops.hybrid import as_read, quantize_rows
from litejit.ops.quantization import ALL, dequantize, store_rounded
from litejit.ops.weighted import WEIGHTS_AT_ONCE, Finish, Product, Weighted


class WeightsFormat(IntEnum):
    DEFAULT = 0
    SHUFFLED4x16INT8 = 1  # in tiles of 4 channels by a depth of 16, as int8; the zero points of uint8 are then 128


@operator("FULLY_CONNECTED")
class FullyConnected(Weighted):
    """Weights are [output channels, depth]; the input is read as rows of that depth."""

    versions = {INT8: 4, INT16: 7, "weights_format": 2, "keep_num_dims": 5, "asymmetric_quantize_inputs": 9}
    hybrid_versions = (3, 12)
    packed_versions = {4: 10, 2: 14}
    quantizes_to = QUANTIZED
    keep_num_dims: bool = False
    asymmetric_quantize_inputs: bool = False
    weights_format: WeightsFormat = WeightsFormat.DEFAULT
    quantized_bias_type: np.dtype = field(default=FLOAT32, kw_only=True)

    def input_rows(self, node: Node) -> int:
        return math.prod(node.output.shape[:-1])

    def quantizes_input(self, node: Node) -> bool:
        """With blocks, only the usual ones: runs along the depth of constant weights, with no zero point."""
        weights, bias = node.input(1), self.bias(node)
        if not (self.hybrid(node) and (blocks := weights.quant.blocks)):
            return super().quantizes_input(node)
        if blocks.zero_points or weights.dtype != INT8 or len(weights.shape) != 2:
            return False
        (rows, run), _, _ = blocks.layout(weights.shape)
        return rows == 1 and weights.shape[1] % run == 0 and weights.constant and (bias is None or bias.constant)

    def multiplies_scales_in_float32(self, node: Node) -> bool:
        return not node.input(1).quant.per_channel and node.input(1).dtype != INT16

    def static_types(self, x: np.dtype) -> tuple[Types, Types]:
        if x == UINT8:
            return (UINT8,), (UINT8, INT16)
        return (INT8, x), (x,)

    def output_shape(self, node: Node) -> Shape:
        x, weights = node.input(0), node.input(1)
        checks.check_rank(weights, 2)
        channels, depth = weights.shape
        fits = x.shape[-1:] == (depth,) if self.keep_num_dims or not depth else x.size % depth == 0
        checks.check_fit(fits, weights, x)
        if self.keep_num_dims:
            return (*x.shape[:-1], channels)
        return x.size // depth if depth else math.prod(x.shape[:-1]), channels

    def shapes(self, node: Node) -> list[Shape]:
        """With shuffled weights there is a second output, where TFLite keeps the input as int8."""
        shapes, weights = super().shapes(node), node.input(1)
        if self.weights_format == WeightsFormat.DEFAULT:
            return shapes
        for tensor in node.input(), weights, *node.outputs[1:]:
            checks.check_type(tensor, [UINT8])
            checks.check_unpacked(tensor)
        checks.check_type(node.output, [INT16])  # TFLite writes int16, whatever the file declares
        whole = weights.shape[0] % 4 == weights.shape[1] % 16 == 0 and not weights.quant.per_channel
        checks.require(whole, f"shuffled weights {weights!r} must be whole tiles of 4 by 16, with one scale")
        return [*shapes, node.input().shape]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        if self.weights_format == WeightsFormat.DEFAULT:
            return super().run(node, arrays, runner)
        x, shuffled, *bias = arrays
        centred = [replace(t, quantization=Quantization.of(t.quant.scale, 128)) for t in map(node.input, (0, 1))]
        plain = replace(node, inputs=(*centred, *node.inputs[2:]))
        return [*super().run(plain, [x, unshuffled(shuffled), *bias], runner), x ^ 128]

    def apply(self, node: Node, x: np.ndarray, weights: np.ndarray, finish: Finish) -> np.ndarray:
        sums = x.reshape(self.input_rows(node), weights.shape[1]) @ weights.T
        return finish(sums.reshape(*node.output.shape[:-1], len(weights)), ALL)

    def axis_map(self, node: Node) -> AxisMap:
        shape = node.input().shape
        if len(node.outputs) > 1 or not node.input().size:
            return {}
        if self.keep_num_dims:
            return same_axes(range(len(shape) - 1))
        axis = first_long_axis(shape)
        return {(0, axis): 0} if shape and node.output.shape[0] % shape[axis] == 0 else {}  # no row may be cut in two

    def work(self, node: Node) -> int:
        return elements((*node.inputs, *node.outputs)) + node.input().size * self.channels(node)

    def version(self, node: Node) -> int:
        return max(super().version(node), 6 if len(node.inputs) == 2 else 1)


def unshuffled(weights: np.ndarray) -> np.ndarray:
    channels, depth = weights.shape
    return weights.reshape(channels // 4, depth // 16, 4, 16).swapaxes(1, 2).reshape(channels, depth) ^ 128


@operator("BATCH_MATMUL")
class BatchMatmul(Product):
    """Matrix products over the last two axes, either operand transposed; the other axes broadcast."""

    types = (*FLOATS, INT8, INT16)
    arity = (2, 2)
    versions = {INT8: 2, INT16: 3, "asymmetric_quantize_inputs": 4}
    quantizes_to = (INT8, INT16)
    adj_x: bool = False
    adj_y: bool = False
    asymmetric_quantize_inputs: bool = False

    def weights_axis(self, node: Node) -> int:
        return len(node.input(1).shape) - (2 if self.adj_y else 1)

    def depth(self, node: Node) -> int:
        return node.input().shape[-2 if self.adj_x else -1]

    def input_rows(self, node: Node) -> int:
        return math.prod(node.input().shape[:-2]) * node.output.shape[-2]

    def quantizes_input(self, node: Node) -> bool:
        """Only as a dense layer, with one constant matrix."""
        b = node.input(1)
        return super().quantizes_input(node) and b.constant and math.prod(b.shape[:-2]) == 1

    def wide(self, node: Node) -> bool:
        return node.input().dtype == INT16

    def multiplies_scales_in_float32(self, node: Node) -> bool:
        return node.input().dtype == node.input(1).dtype and not node.input(1).quant.per_channel

    def shapes(self, node: Node) -> list[Shape]:
        a, b, y = node.input(0), node.input(1), node.output
        checks.check_rank(a, 2, MAX_RANK)
        checks.check_rank(b, 2, MAX_RANK)
        checks.check_type(y, FLOATS if a.dtype in FLOATS else (INT8, INT32) if a.dtype == INT8 else [INT16])
        if y.dtype == INT32:
            checks.check_type(b, [INT8])
        else:
            self.check_weights(node, (INT8, a.dtype))
        if b.dtype == INT16 and not b.quant.blocks:
            checks.check_symmetric(b)
        checks.require(self.depth(node) == b.shape[-1 if self.adj_y else -2], f"matrices {a!r} and {b!r} do not fit")
        return [
            (*checks.broadcast([a.shape[:-2], b.shape[:-2]]), a.shape[-1 if self.adj_x else -2], self.channels(node))
        ]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        (a, b), source, weights, y = arrays, node.input(0), node.input(1), node.output
        a = a.swapaxes(-1, -2) if self.adj_x else a
        if not y.size:
            return np.empty(y.shape, y.dtype)
        if self.quantizes_input(node):
            values, scales = quantize_rows(a.reshape(self.input_rows(node), a.shape[-1]), asymmetric=True)
            sums = self._integer_sums(node, values.reshape(a.shape), b.view(INT8), 0, 0)
            return sums.astype(FLOAT32) * (scales.reshape(*a.shape[:-1], 1) * weights.quant.scales)
        if y.dtype == INT32:  # the products of the stored values
            return self._integer_sums(node, a, b, 0, 0)
        if a.dtype != FLOAT32 and not weights.quant.blocks:
            sums = self._integer_sums(node, a, b, source.quant.zero_point, weights.quant.zero_point)
            return self.requantize(node, sums, self.multipliers(node), None)

        if b.dtype != FLOAT32:
            weights = as_read(weights)
            b = dequantize(b.view(weights.dtype), weights)
        b = b.swapaxes(-1, -2) if self.adj_y else b
        if a.dtype == FLOAT32:
            return a @ b
        return store_rounded((a.astype(FLOAT64) - source.quant.zero_point) @ b * source.quant.scale / y.quant.scale, y)

    def _integer_sums(self, node: Node, a: np.ndarray, b: np.ndarray, a_zero: int, b_zero: int) -> np.ndarray:
        exact, b = self.exact_type(node, self.depth(node)), b.swapaxes(-1, -2) if self.adj_y else b
        rows, bands = a.astype(exact) - a_zero, np.array_split(b, min(b.size // WEIGHTS_AT_ONCE + 1, b.shape[-1]), -1)
        return np.concatenate([rows @ np.subtract(band, b_zero, dtype=exact) for band in bands], -1).astype(INT64)

    def axis_map(self, node: Node) -> AxisMap:
        a, b, y = node.input(0).shape, node.input(1), node.output.shape
        rows = {(0, len(a) - (1 if self.adj_x else 2)): len(y) - 2}
        if b.quantization and b.quant.blocks:  # whose scales would have to be cut too
            return rows
        return broadcast_axes({0: a[:-2], 1: b.shape[:-2]}, y[:-2]) | rows

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        """Past an open depth both operands are zero. Their product is -0.0, which changes no sum, not even -0.0."""
        a, b = node.input(0), node.input(1)
        if self.hybrid(node) or node.output.dtype == INT32 or (b.quantization and b.quant.per_channel):
            return None
        depths = len(a.shape) - (2 if self.adj_x else 1), len(b.shape) - (1 if self.adj_y else 2)
        zeros = (-0.0, 0.0) if a.dtype in FLOATS else (a.quant.zero_point, b.quant.zero_point)
        is_open = depths[0] in open_axes(a) or depths[1] in open_axes(b)
        return Fit(self.shapes(node)[0], {(at, depths[at]): Masking(zeros[at]) for at in (0, 1) if is_open})

    def work(self, node: Node) -> int:
        return elements((*node.inputs, *node.outputs)) + node.output.size * self.depth(node)
