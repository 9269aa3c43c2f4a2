"""Grouping the nodes that a back end claims, and those that it leaves, into partitions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from litejit.graph import Graph, Node, Tensor


def split(graph: Graph, refusal: Callable[[Node], str | None]) -> list[Graph]:
    """Partitions, in an order in which they can run. A back end claims all the nodes of each, or none.

    Claimed and unclaimed rounds alternate, and each node runs in the first round of its kind that its inputs allow,
    which makes as few partitions as there can be.
    """
    reasons = {node: refusal(node) for node in graph.nodes}
    round_of: dict[Node, int] = {}
    rounds: dict[int, list[Node]] = defaultdict(list)
    stateful_round = 0
    for node in graph.nodes:
        sources = [round_of[graph.producers[tensor]] for tensor in node.operands if tensor in graph.producers]
        earliest = max([stateful_round if node.op.stateful(node) else 0, *sources])
        round_of[node] = number = earliest + (earliest + (reasons[node] is None)) % 2  # claimed rounds are odd
        rounds[number].append(node)
        if node.op.stateful(node):
            stateful_round = number

    shared = set(graph.outputs)
    for node, number in round_of.items():
        shared.update(t for t in node.operands if t in graph.producers and round_of[graph.producers[t]] != number)
    return [_partition(nodes, shared) for _, nodes in sorted(rounds.items())]


def _partition(nodes: list[Node], shared: set[Tensor]) -> Graph:
    made = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    inputs = dict.fromkeys(tensor for node in nodes for tensor in node.operands if tensor not in made)
    inputs |= dict.fromkeys(node.extent.lengths for node in nodes if node.extent)
    return Graph(tuple(nodes), tuple(inputs), tuple(tensor for tensor in made if tensor in shared))
