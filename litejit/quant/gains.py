"""The gains and offsets that follow a norm, as part of dense layers, where they need no rounding of their own."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.editing import private_producer, with_inputs, with_nodes
from litejit.quant.layers import Layer, added_layer
from litejit.quant.norms import Norm
from litejit.quant.rules import reals


class _Tail(NamedTuple):
    """The nodes compute result = gamma * normal + beta, with one of each for a channel."""

    nodes: list[Node]
    gamma: np.ndarray
    beta: np.ndarray

    @property
    def normal(self) -> Tensor:
        return self.nodes[0].operands[0]

    @property
    def result(self) -> Tensor:
        return self.nodes[-1].output


def fold_gains(graph: Graph, tied: Container[Shape]) -> Graph:
    """Into the dense layers that read them, other than those whose weights have a `tied` shape."""
    nodes = {node: node for node in graph.nodes}
    for tail in _tails(graph):
        direct = graph.consumers[tail.result]
        if readers := dense_readers(graph, tail.result, tied):
            for node in tail.nodes:
                del nodes[node]
        else:  # as in BERT, where the result also goes on to the next residual sum
            direct = readers = [node for node in direct if _reads_rows(node, tail.result, tied)]
        for node in direct:
            nodes[node] = with_inputs(nodes[node], {tail.result: tail.normal})
        for node in readers:
            layer = Layer.of(nodes[node])
            nodes[node] = replace(
                layer, rows=layer.rows * tail.gamma, bias=layer.bias + layer.rows @ tail.beta
            ).float_node()
    return with_nodes(graph, nodes.values())


def as_layers(graph: Graph) -> tuple[Graph, dict[Tensor, list[Node]]]:
    """The graph with a diagonal dense layer for each norm's gains, and by their weights the nodes that they replace."""
    nodes, replaced = {node: node for node in graph.nodes}, {}
    for tail in _tails(graph):
        for node in tail.nodes[:-1]:
            del nodes[node]
        layer = nodes[tail.nodes[-1]] = added_layer(tail.normal, np.diag(tail.gamma), tail.beta, tail.result)
        replaced[layer.input(1)] = tail.nodes
    return with_nodes(graph, nodes.values()), replaced


def restore(graph: Graph, replaced: Mapping[Tensor, list[Node]]) -> Graph:
    """Undo `as_layers` for the layers that are still diagonal."""
    return with_nodes(graph, (each for node in graph.nodes for each in replaced.get(node.optional(1), [node])))  # type: ignore[arg-type]


def dense_readers(graph: Graph, start: Tensor, tied: Container[Shape]) -> list[Node]:
    """The dense layers that read a tensor's rows, directly or after moves; none if anything else does."""
    readers, tensors = [], [start]
    for tensor in tensors:
        if tensor in graph.outputs:
            return []
        for node in graph.consumers[tensor]:
            if _reads_rows(node, tensor, tied):
                readers.append(node)
            elif node.op.only_copies and carries_rows(node):
                tensors += node.outputs
            elif not isinstance(node.op, ops.ShapeOf):
                return []
    return readers


def carries_rows(node: Node) -> bool:
    """Whether each row of the node's results is a sum of multiples of whole rows of its float inputs."""
    op, tensors = node.op, reals(node.inputs + node.outputs)
    if len({x.shape[-1:] for x in tensors}) != 1 or not reals(node.outputs) or not reals(node.inputs):
        return False
    if isinstance(op, ops.Fused) and op.fused_activation_function:
        return False
    if isinstance(op, ops.Additive | ops.Reshaping):
        return True
    if op.late(node) or not (op.only_copies or isinstance(op, ops.Joining | ops.Sum)):
        return False
    axes, last = op.axis_map(node), len(node.output.shape) - 1
    return all(axes.get((at, len(x.shape) - 1)) == last for at, x in enumerate(node.inputs) if x in tensors)


def _reads_rows(node: Node, x: Tensor, tied: Container[Shape]) -> bool:
    dense = isinstance(node.op, ops.FullyConnected) and Layer.fits(node)
    return dense and Layer.of(node).depth == x.shape[-1] and node.input(1).shape not in tied


def _tails(graph: Graph) -> Iterator[_Tail]:
    tails: dict[Node, _Tail] = {}  # by their last nodes
    for node in graph.nodes:
        if (values := _by_channel(node)) is None:
            continue
        x = node.operands[0]
        if (before := graph.producers.get(x)) and isinstance(before.op, Norm):
            nodes, gamma, beta = _Tail([], np.ones(len(values), FLOAT32), np.zeros(len(values), FLOAT32))
        elif before in tails and private_producer(graph, x):
            nodes, gamma, beta = tails.pop(before)
        else:
            continue
        line = (gamma * values, beta * values) if isinstance(node.op, ops.Mul) else (gamma, beta + values)
        tails[node] = _Tail([*nodes, node], *line)
    yield from tails.values()


def _by_channel(node: Node) -> np.ndarray | None:
    """The constant of each channel, if the node multiplies by one or adds one."""
    if not isinstance(node.op, ops.Add | ops.Mul) or node.op.fused_activation_function or len(node.operands) != 1:
        return None
    values, shape = node.input(0 if node.input(0).constant else 1), node.output.shape
    if not shape or node.operands[0].shape != shape or values.size != (values.shape or (1,))[-1]:
        return None
    return np.broadcast_to(values.value.ravel(), shape[-1:])
