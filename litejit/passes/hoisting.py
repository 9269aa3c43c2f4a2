"""A layer that a loop applies to each item of a sequence moves before the loop, and takes all the items at once.

A recurrent layer's product with its input is one. Its weights are then read once, not on every turn.
"""

from __future__ import annotations

from dataclasses import replace

from litejit import ops
from litejit.graph import Graph, Node, Shape
from litejit.graph.sizes import with_size
from litejit.ops.base import with_shapes
from litejit.passes.batching import carried_axis
from litejit.passes.indices import find_counters
from litejit.passes.nodes import Refusal, reshape

_WEIGHT_DOMINANCE = 8  # how many times larger than one turn's result the weights must be
_MOST_HELD = 1 << 26  # bytes of a layer's results for all turns


def hoist_from_loops(graph: Graph, refusal: Refusal) -> Graph:
    """`refusal` is the back end's: no node is made that it would leave."""
    if not any(node.subgraphs for node in graph.nodes):
        return graph
    return replace(graph, nodes=tuple(new for node in graph.nodes for new in _hoist(node, refusal)))


def _hoist(loop: Node, refusal: Refusal) -> list[Node]:
    if not isinstance(loop.op, ops.While) or not loop.subgraphs:
        return [loop]
    (condition, body), arguments = loop.subgraphs, loop.op.arguments(loop)
    ranges, decide = find_counters(loop, condition, body)
    turns = min(map(len, ranges.values())) if decide else 0
    counters = {body.inputs[at] for at, values in ranges.items() if values[:turns] == range(turns)}
    sequences = {body.inputs[at]: arguments[at] for at in loop.op.invariants(loop, condition, body)}

    before, held, nodes = [], {}, list(body.nodes)
    for position, layer in enumerate(body.nodes):
        item = body.producers.get(layer.operands[0]) if len(layer.operands) == 1 else None
        if item is None or not isinstance(item.op, ops.Gather) or item.op.axes(item) != (0, 0) or item.input(1).shape:
            continue
        sequence, counter = item.input(), item.input(1)
        if counter in counters and sequence in sequences and not sequence.constant and sequence.shape[0] == turns:
            whole = _for_all_turns(layer, turns)
            if whole and not refusal(whole):
                outside = replace(layer.output, shape=(turns, *layer.output.shape), index=-1)
                held[outside] = inside = replace(outside)
                moved = reshape(sequences[sequence], whole.operands[0]), whole, reshape(whole.output, outside)
                before += [replace(node, index=loop.index) for node in moved]
                nodes[position] = Node(ops.Gather(), (inside, counter), layer.outputs, layer.index)
    if not held:
        return [loop]
    condition = replace(condition, inputs=(*map(replace, held), *condition.inputs))
    body = Graph(tuple(nodes), (*held.values(), *body.inputs), (*held.values(), *body.outputs))
    inputs, outputs = (*held, *loop.inputs), (*map(replace, held), *loop.outputs)
    return [*before, replace(loop, inputs=inputs, outputs=outputs, subgraphs=(condition, body))]


def _for_all_turns(layer: Node, turns: int) -> Node | None:
    """The layer for a batch of that many of its one operand, if that pays and each gets the result that it had."""
    (item,), weights = layer.operands, sum(x.nbytes for x in layer.inputs if x and x.constant)
    if not layer.op.pure or len(layer.outputs) != 1 or not item.shape or not layer.output.shape or turns < 2:
        return None
    if weights < _WEIGHT_DOMINANCE * layer.output.nbytes or turns * layer.output.nbytes > _MOST_HELD:
        return None

    def stacked(shape: Shape) -> Shape:
        return with_size(shape, 0, turns * shape[0])

    items = replace(item, shape=stacked(item.shape), index=-1)
    whole = replace(layer, inputs=tuple(items if x is item else x for x in layer.inputs))
    try:
        whole = with_shapes(whole, layer.op.infer(whole))
    except ValueError:
        return None
    return whole if whole.output.shape == stacked(layer.output.shape) and carried_axis(whole, {items: 0}) == 0 else None
