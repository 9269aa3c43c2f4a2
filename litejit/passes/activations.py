"""Activations are brought to the layer whose result they take, so that they can run in its epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from litejit import ops
from litejit.graph import Graph, Node, Tensor, is_8_bit, is_scalar
from litejit.ops import Add, Mul, Pow, Square, Tanh
from litejit.ops.dtypes import FLOAT32, INT16
from litejit.passes.matching import Pattern, is_formula, is_join, is_reordering, matches, sole_reader
from litejit.passes.nodes import replacing

_LONGEST = 8  # nodes, of an activation or of the copies before it

_NUMBERS = {"half": 0.5, "one": 1, "three": 3, "cubic": 0.044715, "slope": math.sqrt(2 / math.pi)}
_SQUARE = [("square", Mul, "x", "x"), ("square", Square, "x")]
_CUBE = [("cube", Pow, "x", "three"), ("cube", Mul, _SQUARE, "x")]
_SUM = ("sum", Add, "x", ("term", Mul, _CUBE, "cubic"))
_GATE = ("gate", Add, ("tanh", Tanh, ("angle", Mul, _SUM, "slope")), "one")
_GELU: Pattern = [
    ("y", Mul, ("part", Mul, "x", "half"), _GATE),
    ("y", Mul, ("part", Mul, _GATE, "half"), "x"),
    ("y", Mul, ("part", Mul, _GATE, "x"), "half"),
]


def find_gelu(graph: Graph, node: Node) -> list[Node] | None:
    """GELU's form with TANH, written out in float32, whose result `node` makes."""
    y = node.output if isinstance(node.op, Mul) else None
    for found in matches(graph, _GELU, y, {}) if y and y.dtype == FLOAT32 else ():
        if all(_is_part(tensor, _NUMBERS.get(name), node.output) for name, tensor in found.items()):
            return [Node(ops.Gelu(approximate=True), (found["x"],), node.outputs)]
    return None


def _is_part(tensor: Tensor, number: float | None, y: Tensor) -> bool:
    if number is None:
        return tensor.shape == y.shape and not tensor.constant
    return is_scalar(tensor) and math.isclose(tensor.value.item(), number, rel_tol=1e-6)


def in_epilogues(graph: Graph) -> set[Node]:
    """The elementwise nodes that are likely to join the layer before them."""
    found: set[Node] = set()
    for node in graph.nodes:
        if (node in found or isinstance(node.op, ops.Weighted)) and node.output.dtype != INT16:
            readers = graph.consumers[node.output]
            if all(
                isinstance(other.op, ops.Elementwise) and other.output.size == node.output.size for other in readers
            ):
                found.update(readers)
    return found


def lift_activations(graph: Graph) -> Graph:
    """A function of each value alone moves ahead of the joins, reshapes and transposes that follow layers."""
    graph = replacing(graph, {old: new for node in graph.nodes for old, new in _before_join(graph, node).items()})
    moved: dict[Node, list[Node]] = {}
    for layer in graph.nodes:
        if not isinstance(layer.op, ops.Weighted):
            continue
        x, copies = layer.output, list[Node]()
        while len(copies) < _LONGEST and (node := sole_reader(graph, x)) and is_reordering(node):
            copies.append(node)
            x = node.output
        if copies and (nodes := _activation(graph, x)):
            new, y = _applied(nodes, x, layer.output), nodes[-1].output
            for node in copies:
                result = y if node is copies[-1] else replace(y, shape=node.output.shape, index=-1)
                new.append(replace(node, inputs=(new[-1].output, *node.inputs[1:]), outputs=(result,)))
            moved |= dict.fromkeys((*copies, *nodes), []) | {copies[0]: new}  # noqa: RUF024
    return replacing(graph, moved)


def _before_join(graph: Graph, join: Node) -> dict[Node, list[Node]]:
    """The replacements that apply a join's activation to each of its parts, if layers make them all.

    Floats stay, since a bucket's graph may lack the join, and must not fold or round otherwise than this one.
    """
    if not is_join(join) or not is_8_bit(join.output) or not all(_follows_layer(graph, x) for x in join.inputs):
        return {}
    if not (nodes := _activation(graph, join.output)):
        return {}
    parts = [_applied(nodes, join.output, x) for x in join.operands]
    joined = replace(join, inputs=tuple(part[-1].output for part in parts), outputs=nodes[-1].outputs)
    return {node: [] for node in nodes} | {join: [*chain(*parts), joined]}


def _follows_layer(graph: Graph, x: Tensor | None) -> bool:
    """Whether an epilogue could make it, but for reshapes and transposes."""
    for _ in range(_LONGEST):
        if not x or not sole_reader(graph, x) or (node := graph.producers.get(x)) is None:
            break
        if isinstance(node.op, ops.Weighted):
            return is_8_bit(x)
        x = node.operands[0] if len(node.operands) == 1 and (is_reordering(node) or is_formula(node)) else None
    return False


def _applied(nodes: Sequence[Node], x: Tensor, other: Tensor) -> list[Node]:
    """The nodes of an activation of `x`, on a tensor of another shape."""
    twins = {node.output: replace(node.output, shape=other.shape, index=-1) for node in nodes} | {x: other}
    return [
        replace(n, inputs=tuple(t and twins.get(t, t) for t in n.inputs), outputs=(twins[n.output],)) for n in nodes
    ]


def _activation(graph: Graph, x: Tensor) -> list[Node]:
    """The most nodes, in running order, that compute one tensor from `x` and scalars, and hold all its readers."""
    nodes, known, closed = list[Node](), [x], 0

    def is_ready(node: Node) -> bool:
        given = all(t in known or is_scalar(t) for t in filter(None, node.inputs))
        return given and is_formula(node) and node.output.shape == x.shape and node.output.dtype == x.dtype

    while len(nodes) < _LONGEST and known[-1] not in graph.outputs:
        waiting = [node for tensor in known for node in graph.consumers[tensor] if node not in nodes]
        if (ready := next(filter(is_ready, waiting), None)) is None:
            break
        nodes.append(ready)
        known.append(ready.output)
        if all(node is ready for node in waiting):
            closed = len(nodes)
    return nodes[:closed]
