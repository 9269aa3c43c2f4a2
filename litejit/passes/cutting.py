"""Cutting a graph where a shape depends on values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from litejit.graph import Cut, Graph, Node, Tensor
from litejit.ops import ControlFlow


class Deferred:
    """The nodes whose output shapes depend on values, and all that must run after them."""

    def __init__(self) -> None:
        self._sizing: list[Node] = []
        self._rest: list[Node] = []
        self._tensors: set[Tensor] = set()  # their outputs
        self._stateful = False

    def holds_up(self, node: Node) -> bool:
        return not self._tensors.isdisjoint(node.inputs) or (self._stateful and node.op.stateful(node))

    def add(self, node: Node, sizing: bool) -> tuple[Tensor, ...]:
        (self._sizing if sizing else self._rest).append(node)
        self._tensors.update(node.outputs)
        self._stateful |= node.op.stateful(node)
        return node.outputs

    def attach(self, graph: Graph, resources: Iterable[Tensor]) -> Graph:
        """The graph of all other nodes, with these as its cut. `resources` are the module's resource variables."""
        if not self._sizing:
            return graph
        rest = Graph(tuple(self._rest), _needed(self._rest, graph.outputs), graph.outputs)
        given = _needed(self._sizing, rest.inputs)
        variables = dict.fromkeys(x for node in self._sizing for x in node.operands if x.variable)
        # The graphs of a branch or a loop that has not been specialized may write to any resource variable.
        updates = (
            x
            for node in (*self._sizing, *self._rest)
            for x in (resources if isinstance(node.op, ControlFlow) else node.op.updates(node))
        )
        sizing = Graph(tuple(self._sizing), (*given, *variables), rest.inputs)
        return replace(graph, outputs=given, cut=Cut(sizing, rest, tuple(dict.fromkeys(updates))))


def final_outputs(graph: Graph) -> tuple[Tensor, ...]:
    """The outputs after any cut. Those that follow one have the shapes that the file declares."""
    return graph.cut.rest.outputs if graph.cut else graph.outputs


def _needed(nodes: list[Node], outputs: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """What must be given to these nodes, variables aside, for all of `outputs` to have values."""
    made = {y for node in nodes for y in node.outputs}
    read = (*(x for node in nodes for x in node.operands), *outputs)
    return tuple(dict.fromkeys(x for x in read if x not in made and not x.constant and not x.variable))
