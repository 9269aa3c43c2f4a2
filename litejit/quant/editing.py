"""Making the nodes and tensors of a rewritten float graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.ops.dtypes import FLOAT32, INT32


class Editor:
    """Builds the successor of a graph node by node. Each new tensor gets an index that the graph does not use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self._indices = count(1 + max((x.index for x in (*graph.inputs, *graph.producers)), default=0))

    def apply(self, op: ops.Operator, *inputs: Tensor | np.ndarray, result: Tensor | str) -> Tensor:
        """Add a node, whose result is a tensor of the graph or else a new one with that name."""
        name = result if isinstance(result, str) else result.name
        operands = tuple(x if isinstance(x, Tensor) else constant(f"{name}.{at}", x) for at, x in enumerate(inputs))
        if isinstance(result, str):
            result = Tensor(name, INT32 if isinstance(op, ops.ShapeOf) else operands[0].dtype, ())
            [shape] = op.infer(Node(op, operands, (result,)))
            result = replace(result, shape=shape, index=next(self._indices))
        self.nodes.append(Node(op, operands, (result,)))
        return result

    def like(self, tensor: Tensor, suffix: str, **changes: object) -> Tensor:
        """A new tensor after the pattern of another."""
        return replace(tensor, name=f"{tensor.name}.{suffix}", index=next(self._indices), **changes)  # type: ignore[arg-type]

    def restore_rows(self, rows: Tensor, pattern: Tensor, result: Tensor) -> Tensor:
        """Reshape `rows` to `result`, which has all but the last axis of `pattern` at whatever size the model runs."""
        sizes: Tensor | np.ndarray
        signature = pattern.signature or pattern.shape
        if signature[:-1].count(-1) == 1:
            sizes = np.array([*signature[:-1], result.shape[-1]], INT32)
        elif resizable(self.graph):
            shape = self.apply(ops.ShapeOf(), pattern, result=f"{result.name}.whole_shape")
            bounds = np.array([[0], [len(signature) - 1]], INT32)
            leading = self.apply(ops.Slice(), shape, *bounds, result=f"{result.name}.leading_shape")
            last = np.array(result.shape[-1:], INT32)
            sizes = self.apply(ops.Concatenation(axis=0), leading, last, result=f"{result.name}.shape")
        else:  # programs resize the batch even where the file does not say that it is open
            sizes = np.array([-1 if result.shape[0] == 1 else result.shape[0], *result.shape[1:]], INT32)
        return self.apply(ops.Reshape(), rows, sizes, result=result)

    def finish(self) -> Graph:
        return with_nodes(self.graph, self.nodes)


def constant(name: str, values: np.ndarray) -> Tensor:
    values = np.array(values, FLOAT32 if values.dtype.kind == "f" else values.dtype, order="C")
    return Tensor(name, values.dtype, values.shape, data=values)


def with_nodes(graph: Graph, nodes: Iterable[Node]) -> Graph:
    return replace(graph, nodes=tuple(nodes), tensors=())


def with_inputs(node: Node, tensors: Mapping[Tensor, Tensor]) -> Node:
    """The node with some of its inputs replaced."""
    return replace(node, inputs=tuple(x and tensors.get(x, x) for x in node.inputs))


def substitute(graph: Graph, tensors: Mapping[Tensor, Tensor]) -> Graph:
    """The graph with some of its tensors replaced."""

    def swap(old: Sequence) -> tuple:
        return tuple(tensors.get(tensor, tensor) for tensor in old)

    def node(old: Node) -> Node:
        return replace(old, inputs=swap(old.inputs), outputs=swap(old.outputs), intermediates=swap(old.intermediates))

    return Graph(tuple(map(node, graph.nodes)), swap(graph.inputs), swap(graph.outputs), name=graph.name)


def resizable(graph: Graph) -> bool:
    return any(-1 in (x.signature or ()) for x in graph.inputs)


def private_producer(graph: Graph, tensor: Tensor) -> Node | None:
    """The node that makes a tensor which has one use only, so that the two may be rewritten together."""
    return graph.producers.get(tensor) if len(graph.consumers[tensor]) == 1 and tensor not in graph.outputs else None
