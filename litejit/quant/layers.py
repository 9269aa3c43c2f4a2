"""The weights and bias of a convolution or fully connected layer, as a matrix with one row per output channel."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import xxhash

from litejit import ops
from litejit.graph import Node, Quantization, Shape, Tensor
from litejit.ops.dtypes import FLOAT32, INT16, INT32, INT64, UINT8
from litejit.quant import grids
from litejit.quant.editing import constant
from litejit.quant.grids import WeightGrid

Digest = tuple[Shape, int]  # equal for the same weights, which a file holds once

_ADDED = ".basis"
_BIAS_STEPS = 2**29  # leaves the rest of an int32 accumulator to the sum and to bias correction


@dataclass(frozen=True)
class Layer:
    """y[c] = sum over d of rows[c, d] * patch[d], plus bias[c]. A patch is ordered by tap, then by input channel."""

    node: Node
    rows: np.ndarray
    bias: np.ndarray

    @staticmethod
    def fits(node: Node) -> bool:
        """Whether the node is a layer whose weights and bias are float constants."""
        if not isinstance(node.op, ops.Weighted):
            return False
        parameters = filter(None, (node.input(1), node.optional(node.op.bias_input)))
        return all(tensor.constant and tensor.dtype == FLOAT32 for tensor in parameters)

    @classmethod
    def of(cls, node: Node) -> Layer:
        weights, bias = np.moveaxis(node.input(1).value, node.op.channel_axis, 0), node.optional(node.op.bias_input)
        rows = weights.reshape(len(weights), -1)
        return cls(node, rows, np.zeros(len(rows), FLOAT32) if bias is None else bias.value.ravel())

    @property
    def source(self) -> Tensor:
        return self.node.input(self.node.op.data_input)

    @property
    def depth(self) -> int:
        """The number of input channels."""
        return self.rows.shape[1] if isinstance(self.node.op, ops.FullyConnected) else self.source.shape[-1]

    def grouped(self, rows: np.ndarray) -> np.ndarray:
        """Values shaped as `rows`, by group, output channel in the group, tap, and input channel in the group."""
        inputs = 1 if isinstance(self.node.op, ops.DepthwiseConv2D) else self.node.input(1).shape[-1]
        groups = self.depth // inputs
        return rows.reshape(groups, len(rows) // groups, -1, inputs)

    def per_channel(self, dtype: np.dtype) -> bool:
        """Whether each row has its own scale. tflite-runtime's results are then wrong if they keep a rank above 2."""
        keeps_rank = isinstance(self.node.op, ops.FullyConnected) and len(self.node.output.shape) > 2
        return dtype != UINT8 and not keeps_rank

    @property
    def digest(self) -> Digest:
        return digest(self.rows)

    def least_scales(self, x: Tensor) -> np.ndarray:
        """For each row, the finest step of the weights at which the bias still fits, on the input `x`."""
        return np.abs(self.bias) / (float(x.quant.scale) * _BIAS_STEPS if x.quantization else np.inf)

    def grid(self, x: Tensor, bits: int = 8, portable: bool = True) -> WeightGrid:
        """The grid of the weights for the input `x`. One that is `portable` is read rightly by tflite-runtime too."""
        least, axis = self.least_scales(x), self.node.op.channel_axis
        if x.dtype == UINT8:
            return grids.unsigned(self.rows, least.max())
        if x.dtype == FLOAT32 and isinstance(self.node.op, ops.FullyConnected):
            bits = 8 if self.name.endswith(_ADDED) else bits
            return grids.symmetric(self.rows, None) if portable else grids.for_floats(self.rows, self.name, bits)
        return grids.symmetric(self.rows, axis if self.per_channel(x.dtype) else None, least)

    @property
    def name(self) -> str:
        return self.node.input(1).name

    def float_node(self) -> Node:
        """The float node with these weights."""
        return self._with(self.source, self._weights(self.rows.astype(FLOAT32)), self._bias(self.bias.astype(FLOAT32)))

    def integer_node(self, x: Tensor, grid: WeightGrid) -> Node:
        """The node on the input `x`, with its weights rounded. Its output is still the float one."""
        weights = replace(self._weights(grid.stored(self.rows)), quantization=grid.quantization, bits=grid.bits)
        if x.dtype == FLOAT32:
            return self._with(x, weights, self._bias(self.bias.astype(FLOAT32)))
        scales = grid.quantization.scales * x.quant.scale
        steps = np.clip(np.rint(self.bias.astype(float) / scales), -2 * _BIAS_STEPS, 2 * _BIAS_STEPS)
        bias = self._bias(steps.astype(INT64 if x.dtype == INT16 else INT32), Quantization.of(scales))
        return self._with(x, weights, bias)

    def _weights(self, rows: np.ndarray) -> Tensor:
        tensor, axis = self.node.input(1), self.node.op.channel_axis
        data = np.moveaxis(rows.reshape(np.moveaxis(tensor.value, axis, 0).shape), 0, axis)
        return Tensor(tensor.name, rows.dtype, tensor.shape, data=np.ascontiguousarray(data))

    def _bias(self, values: np.ndarray, quantization: Quantization | None = None) -> Tensor:
        given = self.node.optional(self.node.op.bias_input)
        name = given.name if given else f"{self.node.output.name}.bias"
        return Tensor(name, values.dtype, values.shape, quantization, values)

    def _with(self, x: Tensor, weights: Tensor, bias: Tensor) -> Node:
        op = self.node.op
        inputs = dict(enumerate(self.node.inputs)) | {op.data_input: x, 1: weights, op.bias_input: bias}
        return replace(self.node, inputs=tuple(inputs.values()))


@dataclass(frozen=True)
class Rounded:
    """A layer whose rows lie on a grid."""

    layer: Layer
    grid: WeightGrid
    target: Layer  # the float layer that it approximates, which fitting adjusts to make up for earlier errors

    @classmethod
    def nearest(cls, layer: Layer, grid: WeightGrid) -> Rounded:
        return cls(replace(layer, rows=grid.steps(layer.rows) * grid.scales), grid, layer)


def added_layer(x: Tensor, rows: np.ndarray, bias: np.ndarray, y: Tensor) -> Node:
    """A dense layer that the float file does not have. All of a signal passes through it, so it never takes 4 bits."""
    constants = constant(f"{y.name}{_ADDED}", rows), constant(f"{y.name}.bias", bias)
    return Node(ops.FullyConnected(keep_num_dims=True), (x, *constants), (y,))


def digest(rows: np.ndarray) -> Digest:
    return rows.shape, xxhash.xxh3_128_intdigest(np.ascontiguousarray(rows).tobytes())


def embedding_table(node: Node) -> Tensor | None:
    """The constant float matrix whose rows the node looks up, if it does."""
    gathers = isinstance(node.op, ops.Gather) and node.op.axis == node.op.batch_dims == 0
    table = node.input(node.op.data_input) if gathers or isinstance(node.op, ops.EmbeddingLookup) else None
    return table if table and table.constant and table.dtype == FLOAT32 and len(table.shape) == 2 else None
