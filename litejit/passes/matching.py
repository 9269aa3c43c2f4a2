"""Finding patterns in a graph, and putting one node in the place of each match.

A composite's name plays no part: a file can say anything, so only the nodes that it was inlined to are matched.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from litejit import ops
from litejit.graph import Graph, Node, Tensor, scale_of
from litejit.graph.frozen import frozen
from litejit.passes.nodes import Refusal
from litejit.passes.regions import order_of

# A name stands for any tensor, the same one wherever it recurs. A tuple is a name, the class of the operator that makes
# that tensor, and patterns for its first inputs. A list has alternatives. Reshapes may come before any of them.
# A node has no fused activation, unless its name ends in + and that is RELU.
Pattern = str | tuple | list
Match = dict[str, Tensor]
Finder = Callable[[Graph, Node], Sequence[Node] | None]

_COMMUTATIVE = (ops.Add, ops.Mul, ops.SquaredDifference)
_MOST_RESHAPES = 8  # in a row


def is_reshape(node: Node | None) -> bool:
    if node is None or not isinstance(node.op, ops.Reshaping) or node.operands != [node.input()]:
        return False
    return not node.input().variable and scale_of(node.input()) == scale_of(node.output)


def is_reordering(node: Node) -> bool:
    """Whether it is a reshape or a TRANSPOSE."""
    return is_reshape(node) or bool(order_of(node))


def is_join(node: Node) -> bool:
    """Whether it is a CONCATENATION that only copies."""
    if not isinstance(node.op, ops.Concatenation) or not node.input().shape or node.op.stateful(node):
        return False
    return all(scale_of(x) == scale_of(node.output) for x in node.op.parts(node))


def is_formula(node: Node) -> bool:
    """Whether each value of its result is a function of the same place in its inputs, once those are broadcast."""
    return isinstance(node.op, ops.Elementwise) and not node.op.stateful(node) and not isinstance(node.op, ops.Select)


def before_reshapes(graph: Graph, tensor: Tensor) -> Tensor:
    for _ in range(_MOST_RESHAPES):
        if (node := graph.producers.get(tensor)) and is_reshape(node):
            tensor = node.input()
    return tensor


def sole_reader(graph: Graph, tensor: Tensor) -> Node | None:
    readers = graph.consumers[tensor]
    return readers[0] if len(readers) == 1 and tensor not in graph.outputs else None


def _is_plain(node: Node, name: str) -> bool:
    activation = getattr(node.op, "fused_activation_function", None)
    return not node.op.stateful(node) and (not activation or (activation == ops.Activation.RELU and name[-1] == "+"))


def matches(graph: Graph, pattern: Pattern, tensor: Tensor, known: Match) -> Iterator[Match]:
    """Each way to give tensors, as they are before any reshapes, to the names that `known` lacks."""
    if isinstance(pattern, list):
        yield from (found for option in pattern for found in matches(graph, option, tensor, known))
        return
    name, *rest = (pattern,) if isinstance(pattern, str) else pattern
    tensor = before_reshapes(graph, tensor)
    if known.get(name, tensor) is not tensor or tensor.variable:
        return
    if not rest:
        yield known | {name: tensor}
    elif (node := graph.producers.get(tensor)) and type(node.op) is rest[0] and _is_plain(node, name):
        inputs = list(map(node.input, range(len(rest) - 1)))
        for order in (inputs, inputs[::-1]) if isinstance(node.op, _COMMUTATIVE) else (inputs,):
            ways = [known | {name: tensor}]
            for part, x in zip(rest[1:], order, strict=True):
                ways = [found for way in ways for found in matches(graph, part, x, way)]
            yield from ways


def substitute(graph: Graph, find: Finder, refusal: Refusal) -> Graph:
    """`find` gives the nodes that stand for a match, the last of which writes the match's result.

    They run where that was made. Nodes that only the match needed go, and count as absorbed by the new `Fusion`,
    or else by the last new node.
    """
    replacements: dict[Node, Sequence[Node]] = {}
    for node in graph.nodes:
        if (new := find(graph, node)) and not any(map(refusal, new)):
            replacements[graph.producers[new[-1].output]] = new
    if not replacements:
        return graph

    uses = Counter([*graph.outputs, *(x for node in graph.nodes for x in node.operands)])
    orphaned: dict[Tensor, list[Node]] = {}  # for a tensor that lost a reader: the nodes that go with that reader
    kept: list[tuple[Node, list[Node]]] = []
    for node in reversed(graph.nodes):
        gone = next((orphaned[y] for y in node.outputs if y in orphaned), None)
        if gone is not None and not any(uses[y] for y in node.outputs) and not node.op.stateful(node):
            gone += (*node.absorbed, node)
        elif node in replacements:
            *helpers, last = new = replacements[node]
            main = next((part for part in helpers if isinstance(part.op, Fusion)), last)
            gone = [*node.absorbed, node] if isinstance(main.op, Fusion) else [*node.absorbed]
            kept += [(replace(part, index=node.index), gone if part is main else []) for part in reversed(new)]
            uses.update(x for part in new for x in part.operands)
        else:
            kept.append((node, []))
            continue
        uses.subtract(node.operands)
        orphaned.update(dict.fromkeys(node.operands, gone))
    return replace(graph, nodes=tuple(replace(n, absorbed=tuple(gone)) if gone else n for n, gone in reversed(kept)))


@frozen
class Fusion(ops.Operator):
    """An operator that stands for a pattern. It is no node of the file, so profiles show those that it absorbed."""
