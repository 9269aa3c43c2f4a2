"""Making the nodes that a pass adds, and putting them in a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.ops.base import Order, with_shapes
from litejit.ops.dtypes import FLOAT32, INT32

Refusal = Callable[[Node], str | None]  # why a back end leaves a node, or None if it claims it

# Elements of any tensor of a node that is decomposed, which bounds the constants and results of its parts.
LARGEST = 2**23


def constant(values: Any) -> Tensor:
    """Floats become float32, and signed integers int32."""
    data = np.array(values, order="C")
    return Tensor.of(data.astype({"f": FLOAT32, "i": INT32}.get(data.dtype.kind, data.dtype), copy=False))


def reshape(source: Tensor, result: Tensor, index: int = -1) -> Node:
    return Node(ops.Reshape(new_shape=result.shape), (source,), (result,), index)


def transpose(source: Tensor, order: Order, result: Tensor, index: int = -1) -> Node:
    return Node(ops.Transpose(), (source, Tensor.of(np.array(order, INT32))), (result,), index)


def replacing(graph: Graph, replacements: Mapping[Node, Sequence[Node]]) -> Graph:
    """With these nodes in the place of each that has an entry."""
    if not replacements:
        return graph
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in replacements.get(node, [node])))


class Parts(list[Node]):
    """The nodes that stand for one."""

    def add(self, op: ops.Operator, inputs: list[Any], like: Tensor) -> Tensor:
        """An input that is no tensor becomes a constant."""
        tensors = (x if isinstance(x, Tensor | None) else constant(x) for x in inputs)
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
