"""FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.limits import MAX_RANK
from litejit.graph.sizes import first_long_axis
from litejit.ops import checks
from litejit.ops.base import (
    Arrays,
    AxisMap,
    Operator,
    broadcast_axes,
    operator,
    same_axes,
)
from litejit.ops.dtypes import FLOAT32, FLOAT64, FLOATS, INT8, INT16, INT32, INT64, QUANTIZED
from litejit.ops.fixed_point import Multiplier, rescale, rescale_wide, split
from litejit.ops.hybrid import quantize_rows
from litejit.ops.quantization import centre, store
from litejit.ops.weighted import Finish, Weighted


@operator("FULLY_CONNECTED")
class FullyConnected(Weighted):
    """Weights are [output channels, depth]; the input is read as rows of that depth."""

    versions = {INT8: 4, INT16: 7, "keep_num_dims": 5, "asymmetric_quantize_inputs": 9}
    hybrid_versions = (3, 12)
    quantizes_to = QUANTIZED
    keep_num_dims: bool = False
    asymmetric_quantize_inputs: bool = False
    weights_format: int = 0

    def asymmetric(self, node: Node) -> bool:
        return self.asymmetric_quantize_inputs

    def multiplies_scales_in_float32(self, node: Node) -> bool:
        return not node.input(1).quant.per_channel

    def output_shape(self, node: Node) -> Shape:
        x, weights = node.input(0), node.input(1)
        checks.require(self.weights_format == 0, "shuffled weights are not supported")
        checks.check_rank(weights, 2)
        channels, depth = weights.shape
        fits = x.shape[-1:] == (depth,) if self.keep_num_dims else x.size % depth == 0
        checks.check_fit(fits, weights, x)
        return (*x.shape[:-1], channels) if self.keep_num_dims else (x.size // depth, channels)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, weights, *rest = arrays
        return super().compute(node, [x.reshape(-1, weights.shape[1]), weights, *rest])

    def apply(self, node: Node, x: np.ndarray, weights: np.ndarray, finish: Finish) -> np.ndarray:
        return finish(x @ weights.T, slice(None)).reshape(node.output.shape)

    def axis_map(self, node: Node) -> AxisMap:
        shape = node.input().shape
        return same_axes(range(len(shape) - 1)) if self.keep_num_dims else {(0, first_long_axis(shape)): 0}

    def work(self, node: Node) -> int:
        return node.input().size * self.channels(node)

    def version(self, node: Node) -> int:
        return max(super().version(node), 6 if len(node.inputs) == 2 else 1)


@operator("BATCH_MATMUL")
class BatchMatmul(Operator):
    """Matrix products over the last two axes, either operand transposed; the other axes broadcast."""

    types = (*FLOATS, INT8, INT16)
    arity = (2, 2)
    versions = {INT8: 2, INT16: 3, "asymmetric_quantize_inputs": 4}
    quantizes_to = (INT8,)
    adj_x: bool = False
    adj_y: bool = False
    asymmetric_quantize_inputs: bool = False

    def hybrid(self, node: Node) -> bool:
        return node.input(0).dtype in FLOATS and node.input(1).dtype == INT8

    def multiplier(self, node: Node) -> Multiplier:
        return split(float(node.input(0).quant.scale * node.input(1).quant.scale) / float(node.output.quant.scale))

    def shapes(self, node: Node) -> list[Shape]:
        a, b, y = node.input(0), node.input(1), node.output
        checks.check_filled(a, b)
        checks.check_rank(a, 2, MAX_RANK)
        checks.check_rank(b, 2, MAX_RANK)
        checks.check_type(b, (*FLOATS, INT8) if a.dtype in FLOATS else [a.dtype])
        checks.check_type(y, FLOATS if a.dtype in FLOATS else (INT8, INT32) if a.dtype == INT8 else [INT16])
        checks.check_quantized(a, b, y)
        if y.dtype in (INT8, INT16):
            checks.require(self.multiplier(node).exponent < 15, "its output scale is too small for its other scales")
        rows, depth = a.shape[:-3:-1] if self.adj_x else a.shape[-2:]
        other_depth, columns = b.shape[:-3:-1] if self.adj_y else b.shape[-2:]
        checks.require(depth == other_depth, f"matrices {a!r} and {b!r} do not fit")
        return [(*checks.broadcast([a.shape[:-2], b.shape[:-2]]), rows, columns)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        a = arrays[0].swapaxes(-1, -2) if self.adj_x else arrays[0]
        b = arrays[1].swapaxes(-1, -2) if self.adj_y else arrays[1]
        if self.hybrid(node):
            values, scales = quantize_rows(a.reshape(-1, a.shape[-1]), self.asymmetric_quantize_inputs)
            sums = values.reshape(a.shape).astype(FLOAT64) @ b.astype(FLOAT64)
            return sums.astype(FLOAT32) * (scales.reshape(*a.shape[:-1], 1) * node.input(1).quant.scale)
        if a.dtype == FLOAT32:
            return a @ b
        sums = (centre(a, node.input(0)).astype(FLOAT64) @ centre(b, node.input(1)).astype(FLOAT64)).astype(INT64)
        if node.output.dtype == INT32:
            return sums
        return store((rescale_wide if a.dtype == INT16 else rescale)(sums, *self.multiplier(node)), node.output)

    def axis_map(self, node: Node) -> AxisMap:
        a, b, y = node.input(0).shape, node.input(1).shape, node.output.shape
        rows = {(0, len(a) - (1 if self.adj_x else 2)): len(y) - 2}
        return broadcast_axes({0: a[:-2], 1: b[:-2]}, y[:-2]) | rows

    def work(self, node: Node) -> int:
        return node.output.size * node.input().shape[-2 if self.adj_x else -1]
