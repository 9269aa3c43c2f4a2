"""A node may have a variable as an output. Here that write becomes explicit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from litejit.graph import Graph, Module, Node, Tensor
from litejit.ops.base import evaluate
from litejit.ops.control import AssignVariable
from litejit.ops.conversion import Dequantize


def assign_written_variables(module: Module) -> Module:
    graphs = tuple(_rewrite(graph) if any(y.variable for y in graph.producers) else graph for graph in module.graphs)
    return module if graphs == module.graphs else replace(module, graphs=graphs)


def _rewrite(graph: Graph) -> Graph:
    initialized = {node.output: _initialized(node) for node in graph.nodes if _initializes(node)}

    def renamed(tensors: tuple) -> tuple:
        return tuple(initialized.get(tensor, tensor) for tensor in tensors)

    def nodes() -> Iterator[Node]:
        for node in graph.nodes:
            if _initializes(node):
                continue
            values = {y: replace(y, index=-1, variable=False, data=None) for y in node.outputs if y.variable}
            yield replace(node, inputs=renamed(node.inputs), outputs=tuple(values.get(y, y) for y in node.outputs))
            yield from (Node(AssignVariable(), pair, (), node.index) for pair in values.items())

    return replace(graph, nodes=tuple(nodes()), outputs=renamed(graph.outputs), tensors=renamed(graph.tensors))


def _initializes(node: Node) -> bool:
    """TFLite dequantizes a constant only once. That is how the state of an LSTM with float16 weights starts."""
    if not isinstance(node.op, Dequantize) or len(node.outputs) != 1:
        return False
    return node.output.variable and not node.operands


def _initialized(node: Node[Dequantize]) -> Tensor:
    (shape,) = node.op.infer(node)
    variable = replace(node.output, shape=shape)
    (data,) = evaluate(replace(node, outputs=(variable,)), [node.input().value])
    data.flags.writeable = False
    return replace(variable, data=data)
