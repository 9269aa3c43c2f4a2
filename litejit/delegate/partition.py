"""Which nodes the delegate claims, and how they group into partitions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from litejit.graph import Graph, Node, Tensor


@dataclass(frozen=True)
class Unclaimed:
    """A node that runs on its reference."""

    node: Node
    reason: str


def is_stateful(node: Node) -> bool:
    """Such nodes keep their order among themselves."""
    return not node.op.pure or any(tensor.variable for tensor in node.operands)


def split(graph: Graph, refusal: Callable[[Node], str | None]) -> list[Graph | Unclaimed]:
    """Partitions and unclaimed nodes, in an order in which they can run.

    Claimed and unclaimed rounds alternate, and each node runs in the first round of its kind that its inputs allow,
    which makes as few partitions as there can be.
    """
    reasons = {node: refusal(node) for node in graph.nodes}
    round_of: dict[Node, int] = {}
    rounds: dict[int, list[Node]] = defaultdict(list)
    stateful_round = 0
    for node in graph.nodes:
        sources = [round_of[graph.producers[tensor]] for tensor in node.operands if tensor in graph.producers]
        earliest = max([stateful_round if is_stateful(node) else 0, *sources])
        round_of[node] = number = earliest + (earliest + (reasons[node] is None)) % 2  # claimed rounds are odd
        rounds[number].append(node)
        if is_stateful(node):
            stateful_round = number

    shared = set(graph.outputs)
    for node, number in round_of.items():
        shared.update(t for t in node.operands if t in graph.producers and round_of[graph.producers[t]] != number)
    parts: list[Graph | Unclaimed] = []
    for number, nodes in sorted(rounds.items()):
        if number % 2:
            parts.append(_partition(nodes, shared))
        else:
            parts += [Unclaimed(node, reasons[node] or "") for node in nodes]
    return parts


def _partition(nodes: list[Node], shared: set[Tensor]) -> Graph:
    made = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    inputs = dict.fromkeys(tensor for node in nodes for tensor in node.operands if tensor not in made)
    return Graph(tuple(nodes), tuple(inputs), tuple(tensor for tensor in made if tensor in shared))
