"""CONCATENATION and PACK."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

import numpy as np

from litejit.graph import Node, Quantization, Shape, Tensor, scale_of
from litejit.graph.frozen import frozen
from litejit.graph.sizes import with_size
from litejit.ops.base import MANY, Arrays, AxisMap, Order, Reordered, operator
from litejit.ops.checks import check_quantized, check_same_type, check_shape, positive_axis, require
from litejit.ops.dtypes import BYTES, FLOAT32, INT8, INT16, QUANTIZED, UINT8, VALUES
from litejit.ops.fitting import Fit, Gathering, open_axes
from litejit.ops.fused import Activation, is_quantized
from litejit.ops.quantization import store_rounded
from litejit.ops.reshaping import Movement


@frozen
class Joining(Movement):
    """Lays its inputs one after another along an axis of the output."""

    types = VALUES
    arity = (1, MANY)
    axis: int = 0

    def parts(self, node: Node) -> list[Tensor]:
        parts = [node.input(position) for position in range(len(node.inputs))]
        check_same_type(*parts)
        return parts

    def axis_map(self, node: Node) -> AxisMap:
        rank = len(node.output.shape)
        others = [axis for axis in range(rank) if axis != self.axis % rank]
        sources = others if len(node.input().shape) == rank else range(rank - 1)
        return {(position, a): b for position in range(len(node.inputs)) for a, b in zip(sources, others, strict=True)}


@operator("CONCATENATION")
class Concatenation(Joining):
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    fused_activation_function: Activation = Activation.NONE

    def rescales(self, node: Node, part: Tensor) -> bool:
        """Whether an 8-bit input has another quantization than the output. As in TFLite, int16 is always copied."""
        if part.dtype not in BYTES or node.output.quantization is None:
            return False
        return scale_of(part) != scale_of(node.output) if part.quantization else part.dtype == UINT8

    def requantize(self, node: Node, part: Tensor, x: np.ndarray) -> np.ndarray:
        """An input with no scale counts as zeros: old converters wrote constant zeros with a scale of 0."""
        quant = part.quantization or Quantization.of(0)
        ratio = quant.scale * (np.float32(1) / node.output.quant.scale)
        return store_rounded(x.astype(FLOAT32) * ratio + np.float32(-quant.zero_point) * ratio, node.output)

    def output_shape(self, node: Node) -> Shape:
        require(self.fused_activation_function == Activation.NONE, "it cannot have a fused activation")
        parts, first = self.parts(node), node.input().shape
        if not first and all(not part.shape for part in parts):
            return (len(parts),)
        axis = positive_axis(self.axis, len(first))
        for part in parts:
            require(len(part.shape) == len(first), f"inputs {parts[0]!r} and {part!r} differ in rank")
            check_shape(part, with_size(first, axis, part.shape[axis]))
            if self.rescales(node, part):
                require(part.dtype == UINT8, f"input {part!r} must have the scale and zero point of the output")
                check_quantized(*filter(is_quantized, (part, node.output)))
        return with_size(first, axis, sum(part.shape[axis] for part in parts))

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        pairs = zip(self.parts(node), arrays, strict=True)
        parts = [self.requantize(node, part, x) if self.rescales(node, part) else x for part, x in pairs]
        return np.concatenate(parts, self.axis) if parts[0].ndim else np.stack(parts)

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        shape, parts = self.output_shape(node), self.parts(node)
        axis = self.axis % len(shape)
        if not any(axis in open_axes(x) for x in parts[:-1]):
            return Fit(shape)
        starts = accumulate((x.shape[axis] for x in self.parts(bucket)), initial=0)
        sources = np.concatenate([start + np.arange(x.shape[axis]) for x, start in zip(parts, starts, strict=False)])
        return Fit(shape, after=Gathering(range(axis, axis + 1), sources))

    def reordered(self, node: Node, order: Order) -> Reordered | None:
        return replace(self, axis=order.index(self.axis % len(order))), {}


@operator("PACK")
class Pack(Joining):
    """Stacks inputs of one shape along a new axis."""

    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    values_count: int = 0

    def output_shape(self, node: Node) -> Shape:
        parts, shape = self.parts(node), node.input().shape
        for part in parts:
            check_shape(part, shape)
        axis = positive_axis(self.axis, len(shape) + 1)
        return (*shape[:axis], len(parts), *shape[axis:])

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.stack(arrays, self.axis)
