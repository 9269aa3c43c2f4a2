"""The weights and bias of a convolution or fully connected layer, as a matrix with one row per output channel."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from litejit import ops
from litejit.graph import Node, Quantization, Tensor
from litejit.ops.dtypes import FLOAT32, INT8, INT16, INT32, INT64, UINT8
from litejit.quant.scales import for_weights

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

    def weight_quantization(self, x: Tensor) -> Quantization:
        """The quantization of the weights for the integer input `x`, coarse enough for the bias to fit."""
        least = np.abs(self.bias) / float(x.quant.scale) / _BIAS_STEPS
        return for_weights(self.rows, x.dtype, least, self.node.op.channel_axis if self.per_channel(x.dtype) else None)

    def float_node(self) -> Node:
        """The float node with these weights."""
        return self._with(self.source, self._weights(self.rows.astype(FLOAT32)), self._bias(self.bias.astype(FLOAT32)))

    def integer_node(self, x: Tensor, quantization: Quantization) -> Node:
        """The node on the integer input `x`, with its weights rounded. Its output is still the float one."""
        steps = np.clip(np.rint(self.rows / quantization.scales[:, None]), *step_limits(x.dtype, quantization))
        stored = steps + quantization.zero_point
        weights = self._weights(stored.astype(UINT8 if x.dtype == UINT8 else INT8), quantization)
        scales = quantization.scales * x.quant.scale
        steps = np.clip(np.rint(self.bias.astype(float) / scales), -2 * _BIAS_STEPS, 2 * _BIAS_STEPS)
        bias = self._bias(steps.astype(INT64 if x.dtype == INT16 else INT32), Quantization.of(scales))
        return self._with(x, weights, bias)

    def _weights(self, rows: np.ndarray, quantization: Quantization | None = None) -> Tensor:
        tensor, axis = self.node.input(1), self.node.op.channel_axis
        data = np.moveaxis(rows.reshape(np.moveaxis(tensor.value, axis, 0).shape), 0, axis)
        return Tensor(tensor.name, rows.dtype, tensor.shape, quantization, np.ascontiguousarray(data))

    def _bias(self, values: np.ndarray, quantization: Quantization | None = None) -> Tensor:
        given = self.node.optional(self.node.op.bias_input)
        name = given.name if given else f"{self.node.output.name}.bias"
        return Tensor(name, values.dtype, values.shape, quantization, values)

    def _with(self, x: Tensor, weights: Tensor, bias: Tensor) -> Node:
        op = self.node.op
        inputs = dict(enumerate(self.node.inputs)) | {op.data_input: x, 1: weights, op.bias_input: bias}
        return replace(self.node, inputs=tuple(inputs.values()))


def step_limits(dtype: np.dtype, quantization: Quantization) -> tuple[int, int]:
    """How many steps below and above zero a weight may be. The specification keeps int8 weights off -128."""
    return (-quantization.zero_point, 255 - quantization.zero_point) if dtype == UINT8 else (-127, 127)
