"""Operators that make a tensor from shapes and scalars."""

from __future__ import annotations

import math

import numpy as np

from litejit.graph import STRING, Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import Arrays, AxisMap, OnePass, Operator, elements, operator
from litejit.ops.checks import broadcast, check_same_type, check_scalar, check_type, integers, positive_axis, require
from litejit.ops.dtypes import BOOL, FIXED_SIZE, FLOAT32, INDICES, INT8, INT16, INT32, VALUES
from litejit.ops.reshaping import Movement


def _check_scalars(node: Node, *positions: int) -> None:
    for tensor in map(node.input, positions):
        check_scalar(tensor)
        check_same_type(node.output, tensor)


@frozen
class OfShape(Operator):
    """Reads its input's shape and not its values, so `specialize` folds it away."""

    types = VALUES

    def work(self, node: Node) -> int:
        return elements(node.outputs)


@operator("SHAPE")
class ShapeOf(OfShape):
    out_type: np.dtype = INT32

    def shapes(self, node: Node) -> list[Shape]:
        check_type(node.output, INDICES)
        return [(len(node.input().shape),)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.array(node.input().shape)


@operator("RANK")
class Rank(OfShape):
    def shapes(self, node: Node) -> list[Shape]:
        check_type(node.output, INDICES)
        return [()]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.array(len(node.input().shape))


@operator("ZEROS_LIKE")
class ZerosLike(OfShape, Movement):
    types = FIXED_SIZE

    def output_shape(self, node: Node) -> Shape:
        return node.input().shape

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.zeros(node.output.shape, node.output.dtype)


@operator("FILL")
class Fill(Movement):
    """Takes a shape and a value."""

    types = VALUES
    arity = (2, 2)
    data_input = 1
    parameters = (0,)
    versions = {BOOL: 2, STRING: 2, INT8: 3, INT16: 3}
    shape_inputs = (0,)

    def output_shape(self, node: Node) -> Shape:
        _check_scalars(node, 1)
        return tuple(integers(node.input(0)))

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.broadcast_to(arrays[1].reshape(()), node.output.shape)


@operator("RANGE")
class Range(OnePass):
    """Takes a start, a limit and a step."""

    types = (FLOAT32, *INDICES)
    arity = (3, 3)
    parameters = (0, 1, 2)

    def shapes(self, node: Node) -> list[Shape]:
        _check_scalars(node, 0, 1, 2)
        start, limit, step = (node.input(position).value.flat[0] for position in range(3))
        count = (limit - start) / step if node.output.dtype == FLOAT32 else np.float64(int(limit) - int(start)) / step
        require(0 <= count < math.inf, f"steps of {step} do not lead from {start} to {limit}")
        return [(math.ceil(count),)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        steps = np.full(node.output.shape, arrays[2].item(), node.output.dtype)
        steps[:1] = arrays[0].item()
        return steps.cumsum()


@operator("BROADCAST_ARGS")
class BroadcastArgs(OnePass):
    """The shape to which two shapes broadcast."""

    types = INDICES
    arity = (2, 2)

    def shapes(self, node: Node) -> list[Shape]:
        check_same_type(node.input(0), node.input(1), node.output)
        return [(max(node.input(0).size, node.input(1).size),)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return np.array(broadcast(shape.ravel().tolist() for shape in arrays))


@operator("ONE_HOT")
class OneHot(Movement):
    """Takes indices, the depth, the value at each index and the value elsewhere."""

    arity = (4, 4)
    data_input = 2
    parameters = (1,)
    axis: int = -1

    def output_shape(self, node: Node) -> Shape:
        check_type(node.input(0), INDICES)
        _check_scalars(node, 2, 3)
        shape = node.input(0).shape
        axis = positive_axis(self.axis, len(shape) + 1)
        return (*shape[:axis], *integers(node.input(1), 1), *shape[axis:])

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        indices, depth, on, off = arrays
        hot = indices[..., None] == np.arange(depth.item(), dtype=INT32)
        return np.moveaxis(np.where(hot, on.reshape(()), off.reshape(())), -1, self.axis)

    def axis_map(self, node: Node) -> AxisMap:
        rank = len(node.input().shape)
        return {(0, axis): axis + (axis >= self.axis % (rank + 1)) for axis in range(rank)}
