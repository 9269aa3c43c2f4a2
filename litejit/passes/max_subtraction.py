"""JAX subtracts each row's maximum before a softmax, and its converter leaves that in where a reshape comes between."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor, is_scalar
from litejit.passes.masking import Counted
from litejit.passes.matching import before_reshapes, is_formula, is_reshape, sole_reader
from litejit.passes.strides import require

_LONGEST = 8  # nodes on either way from the scores to where the two meet, and from there on


def find_shifts(graph: Graph, y: Tensor) -> tuple[tuple[Node, ...], tuple[Tensor, ...]]:
    """The elementwise nodes that make a softmax's input from some scores and the maxima of their rows, and those two.

    Floats need none of the nodes. Where there is no such maximum, the scores are the input itself.
    """
    after, joined = _back(graph, y)
    meeting = graph.producers.get(joined)
    if meeting and _joins_a_statistic(meeting, y):
        (own, scores), (others, maxima) = (_back(graph, x) for x in meeting.operands)
        if _is_maximum(graph, maxima, scores, y):
            if scores.dtype.kind == "f":
                require(not after and not own and _changes_nothing(meeting, others))
                return (), (scores,)
            nodes = (_without_reshapes(graph, node) for node in (*own, *others, meeting, *after))
            return tuple(nodes), (before_reshapes(graph, scores), maxima)
    require(sole_reader(graph, y))
    return (), (y,)


def _joins_a_statistic(node: Node, y: Tensor) -> bool:
    """Whether it is elementwise, on the rows of `y` and one value for each."""
    forms = [(x.size, x.shape[-1:]) for x in (node.output, *node.operands)] if is_formula(node) else []
    return forms == [(y.size, y.shape[-1:])] * 2 + [(y.size // y.shape[-1], (1,))] and _variables(node) == 2


def _variables(node: Node) -> int:
    return len({x for x in node.inputs if x and not is_scalar(x)})


def _without_reshapes(graph: Graph, node: Node) -> Node:
    return replace(node, inputs=tuple(x and before_reshapes(graph, x) for x in node.inputs))


def _back(graph: Graph, y: Tensor) -> tuple[list[Node], Tensor]:
    """The functions of one tensor that lead to `y`, with nothing else reading their results, and that tensor."""
    nodes: list[Node] = []
    for _ in range(_LONGEST):
        node = graph.producers.get(y)
        if not node or not sole_reader(graph, y):
            break
        if not node.operands or not (is_reshape(node) or (is_formula(node) and _variables(node) == 1)):
            break
        nodes, y = nodes if is_reshape(node) else [node, *nodes], node.operands[0]
    return nodes, y


def _is_maximum(graph: Graph, maxima: Tensor, scores: Tensor, y: Tensor) -> bool:
    node = graph.producers.get(maxima)
    whole = node.op.whole(node) if node and isinstance(node.op, Counted) else node
    if not whole or not isinstance(whole.op, ops.ReduceMax) or whole.operands != [scores]:
        return False
    by_rows = scores.shape[-1:] == y.shape[-1:] and len(scores.shape) - 1 in whole.op.axes(whole)
    private = len(graph.consumers[scores]) == 2 and scores not in graph.outputs and bool(sole_reader(graph, maxima))
    return by_rows and private and scores.dtype == y.dtype


def _changes_nothing(meeting: Node, others: Sequence[Node]) -> bool:
    """Whether it is a plain SUB of the maximum, which is at most held above the lowest float."""
    lowest = np.finfo(np.float32).min
    floors = (
        isinstance(n.op, ops.Maximum) and any(x and x.constant and (x.value <= lowest).all() for x in n.inputs)
        for n in others
    )
    return isinstance(meeting.op, ops.Sub) and not meeting.op.fused_activation_function and all(floors)
