"""Regions of nodes that work in any order of the axes take the order that saves most transposing.

An NCHW export wraps each convolution in two TRANSPOSEs. Once the activations, sums, pads and joins between them are
NHWC too, what is left is pairs that cancel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor, scale_of
from litejit.graph.memo import remember
from litejit.ops.base import Order
from litejit.passes.nodes import Refusal, replacing, transpose


def order_of(node: Node | None) -> Order | None:
    """The permutation of a TRANSPOSE that may be moved or merged; None for any other node."""
    if node is None or not isinstance(node.op, ops.Transpose) or node.input().variable or node.input().constant:
        return None
    return node.op.permutation(node) if scale_of(node.input()) == scale_of(node.output) else None


def reorder_regions(graph: Graph, refusal: Refusal) -> Graph:
    """With a TRANSPOSE at each border of the regions that change their order; many will be unused."""
    results = set(graph.outputs)
    replacements: dict[Node, list[Node]] = {}
    for region in _regions(graph):
        order = _usual_order(graph, region)
        if order and _saving(graph, region, order, results) > 0:
            moved = _reorder(region, order)
            if not any(refusal(node) for nodes in moved.values() for node in nodes):
                replacements |= moved
    return replacing(graph, replacements)


def reorderable(graph: Graph) -> set[Node]:
    """The nodes that may take another order, at these sizes or at others."""
    if sum(order_of(node) is not None for node in graph.nodes) < 2:
        return set()
    return {node for region in _regions(graph) if _usual_order(graph, region) for node in region}


def _is_movable(node: Node) -> bool:
    if len(node.outputs) != 1 or not (rank := len(node.output.shape)):
        return False
    alike = all(not tensor.variable and len(tensor.shape) == rank for tensor in node.operands)
    return alike and node.op.reordered(node, tuple(range(rank))) is not None


def _tensors(region: Sequence[Node]) -> list[Tensor]:
    return list(dict.fromkeys(tensor for node in region for tensor in (*node.operands, node.output)))


def _regions(graph: Graph) -> Iterator[list[Node]]:
    """The groups of movable nodes that share tensors, each in running order."""
    places = {node: place for place, node in enumerate(graph.nodes) if _is_movable(node)}
    seen: set[Node | Tensor] = set()
    for first in places:
        if first in seen:
            continue
        region = [first]
        seen.add(first)
        for node in region:
            for tensor in set(_tensors([node])) - seen:
                near = (graph.producers.get(tensor, node), *graph.consumers[tensor])
                fresh = {other for other in near if other in places and other not in seen}
                region += fresh
                seen.update([tensor, *fresh])
        yield sorted(region, key=places.__getitem__)


def _inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _usual_order(graph: Graph, region: Sequence[Node]) -> Order | None:
    """The order that most of the TRANSPOSEs around the region come from or go to."""
    votes: Counter[Order] = Counter()
    for tensor in _tensors(region):
        votes.update(filter(None, map(order_of, graph.consumers[tensor])))
        if order := order_of(graph.producers.get(tensor)):
            votes[_inverse(order)] += 1
    return votes.most_common(1)[0][0] if votes else None


def _saving(graph: Graph, region: Sequence[Node], order: Order, results: set[Tensor]) -> int:
    """How many fewer bytes are transposed if the region takes this order."""
    members, saving = set(region), 0
    for tensor in _tensors(region):
        outside = [order_of(reader) for reader in graph.consumers[tensor] if reader not in members]
        still_needed = tensor in results or None in outside
        producer = graph.producers.get(tensor)
        if producer in members:
            saving += tensor.nbytes * ((order in outside) - still_needed)
        else:
            arrives = order_of(producer)
            at_hand = order in outside or arrives == _inverse(order)
            saving += tensor.nbytes * ((arrives is not None and not still_needed) - (not at_hand))
    return saving


def _reorder(region: Sequence[Node], order: Order) -> dict[Node, list[Node]]:
    twins = {t: replace(t, shape=tuple(t.shape[axis] for axis in order), index=-1) for t in _tensors(region)}
    ready: set[Tensor] = set()
    moved = {}
    for node in region:
        entering = [transpose(t, order, twins[t]) for t in dict.fromkeys(node.operands) if t not in ready]
        leaving = transpose(twins[node.output], _inverse(order), node.output)
        moved[node] = [*entering, _in_order(node, order, twins), leaving]
        ready.update(_tensors([node]))
    return moved


def _in_order(node: Node, order: Order, twins: dict[Tensor, Tensor]) -> Node:
    op, parameters = node.op.reordered(node, order)
    inputs = [
        Tensor.of(np.array(parameters[at], np.int32))
        if at in parameters
        else x and (twins.get(x) or _constant_in_order(x, order))
        for at, x in enumerate(node.inputs)
    ]
    return replace(node, op=op, inputs=tuple(inputs), outputs=(twins[node.output],))


def _constant_in_order(tensor: Tensor, order: Order) -> Tensor:
    def make() -> Tensor:
        data = np.array(tensor.value, ndmin=len(order)).transpose(order).copy()
        return replace(tensor, shape=data.shape, data=data, index=-1)

    return remember(tensor, ("transposed", order), make)
