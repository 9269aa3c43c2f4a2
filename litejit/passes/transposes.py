"""TRANSPOSEs that follow one another merge, and those that undo one another go."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from litejit.graph import Graph, Node, Tensor
from litejit.passes.nodes import Refusal, transpose
from litejit.passes.regions import Order, order_of, reorder_regions


def cancel_transposes(graph: Graph, refusal: Refusal = lambda node: None) -> Graph:
    if sum(order_of(node) is not None for node in graph.nodes) < 2:
        return graph
    nodes = _without_unused(list(_merge(reorder_regions(graph, refusal).nodes, set(graph.outputs))), graph.outputs)
    return replace(graph, nodes=_account_for(graph.nodes, nodes))


def _merge(nodes: Sequence[Node], results: set[Tensor]) -> Iterator[Node]:
    """Each TRANSPOSE reads a tensor that no other made, and each order of that tensor is made once."""
    origins: dict[Tensor, tuple[Tensor, Order]] = {}
    made: dict[tuple[Tensor, Order], Tensor] = {}
    same: dict[Tensor, Tensor] = {}
    for node in nodes:
        order = order_of(node)
        if order is None:
            yield replace(node, inputs=tuple(tensor and same.get(tensor, tensor) for tensor in node.inputs))
            continue
        identity = tuple(range(len(order)))
        source, earlier = origins.get(node.input(), (node.input(), identity))
        origins[node.output] = origin = source, tuple(earlier[axis] for axis in order)
        made[source, identity] = source
        if origin in made and node.output not in results:
            same[node.output] = made[origin]
        else:
            made.setdefault(origin, node.output)
            yield transpose(*origin, node.output, node.index)


def _without_unused(nodes: Sequence[Node], results: Sequence[Tensor]) -> list[Node]:
    used = {*results, *(tensor for node in nodes for tensor in node.operands)}
    return [node for node in nodes if order_of(node) is None or node.output in used]


def _account_for(before: Sequence[Node], after: list[Node]) -> tuple[Node, ...]:
    """Keep each of the file's nodes in the profile: one that is gone stands for a new one, or joins a neighbour."""
    kept = {node.index for node in after}
    gone = sorted((node for node in before if node.index not in kept), key=lambda node: node.index)
    latest = 0
    for place, node in enumerate(after):
        if node.index >= 0:
            latest = node.index
        elif gone:
            nearest = max(bisect(gone, latest, key=lambda node: node.index) - 1, 0)
            after[place] = replace(node, index=gone.pop(nearest).index)
        else:
            after[place] = replace(node, index=latest)

    ranked = sorted(after, key=lambda node: node.index)
    joining: dict[Node, list[Node]] = defaultdict(list)
    for node in gone if after else ():
        joining[ranked[max(bisect(ranked, node.index, key=lambda node: node.index) - 1, 0)]].append(node)
    return tuple(replace(node, absorbed=(*node.absorbed, *joining[node])) for node in after)
