"""What callers must know of a model before any of it is planned."""

from __future__ import annotations

from litejit import ops
from litejit.graph import Graph, Module, Node


def outline_of(module: Module) -> tuple[Module, bool]:
    """The module with only its signatures and its graphs' ends, and whether it has any state."""

    def has_state(node: Node) -> bool:
        return node.op.stateful(node) and not isinstance(node.op, ops.ControlFlow | ops.Unknown)

    graphs = tuple(Graph((), graph.inputs, graph.outputs) for graph in module.graphs)
    return Module(graphs, module.signatures), any(has_state(node) for graph in module.graphs for node in graph.nodes)


def has_custom_operators(module: Module) -> bool:
    return any(isinstance(node.op, ops.Unknown) for graph in module.graphs for node in graph.nodes)
