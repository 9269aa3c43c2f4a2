"""What is known of run-time indices before they have values: their formulas, and the ranges of a loop's counters.

The nodes that are examined here may not have been validated yet. Integers wrap, so a formula holds modulo 2^32 or
2^64; it is exact wherever its own value fits the type.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.graph.limits import MAX_RANK
from litejit.ops.dtypes import INDICES

_DEEPEST = 6  # nodes followed back from an index or a condition
_INT32 = np.iinfo(np.int32)

Producers = Mapping[Tensor, Node]


class Index(NamedTuple):
    """offset + factor * base, where the base is a tensor of one value. A constant has none."""

    offset: int
    base: Tensor | None = None
    factor: int = 0

    def distance_to(self, other: Index) -> int | None:
        """other - self, if that is a constant."""
        return other.offset - self.offset if self[1:] == other[1:] else None

    def extremes(self, ranges: Mapping[Tensor, range]) -> list[int]:
        """Its values at the two ends of its base's range, or none if that is not known."""
        values = ranges.get(self.base) if self.base else range(1)
        return [self.offset + self.factor * value for value in (values[0], values[-1])] if values else []


def formulas(tensor: Tensor, producers: Producers, depth: int = _DEEPEST) -> list[Index]:
    """One for each value of a scalar or a short vector of indices, or an empty list if they are not known."""
    if tensor.dtype not in INDICES or tensor.variable or tensor.size > MAX_RANK or len(tensor.shape) > 1:
        return []
    if tensor.constant:
        return [Index(value) for value in tensor.value.ravel().tolist()]
    found = _computed(node, producers, depth - 1) if depth and (node := producers.get(tensor)) else []
    if len(found) == tensor.size:
        return found
    return [Index(0, tensor, 1)] if tensor.size == 1 and -1 not in (tensor.signature or ()) else []


def _computed(node: Node, producers: Producers, depth: int) -> list[Index]:
    inputs = [x for x in node.inputs if x and x.size]
    if not inputs or not is_plain(node, len(inputs)):
        return []
    if isinstance(node.op, ops.Reshaping) and node.input().size == node.output.size:
        return formulas(node.input(), producers, depth)
    if isinstance(node.op, ops.Concatenation | ops.Pack) and sum(x.size for x in inputs) == node.output.size:
        return [index for x in inputs for index in formulas(x, producers, depth)]
    if isinstance(node.op, ops.Add | ops.Sub | ops.Mul) and [x.size for x in inputs] == [node.output.size] * 2:
        pairs = zip(*(formulas(x, producers, depth) for x in inputs), strict=False)
        return [_combined(node.op, a, b) for a, b in pairs if not (a.base and b.base)]
    return []


def _combined(op: ops.Operator, a: Index, b: Index) -> Index:
    """One of the two is a constant."""
    if isinstance(op, ops.Mul):
        return Index(a.offset * b.offset, a.base or b.base, a.factor * b.offset + b.factor * a.offset)
    sign = -1 if isinstance(op, ops.Sub) else 1
    return Index(a.offset + sign * b.offset, a.base or b.base, a.factor + sign * b.factor)


def is_plain(node: Node, inputs: int) -> bool:
    """Whether it has just this many inputs, one output and no fused activation."""
    complete = len(node.inputs) == inputs and None not in node.inputs and len(node.outputs) == 1
    return complete and not getattr(node.op, "fused_activation_function", None)


class Counters(NamedTuple):
    ranges: dict[int, range]  # by a loop value's position: what the body may get there
    decide: bool  # nothing else ends the loop, so it makes as many turns as the shortest range has values


def find_counters(node: Node[ops.While], condition: Graph, body: Graph) -> Counters:
    """The loop values that start at a constant, grow by a constant, and that the condition keeps under a constant."""
    arguments = node.op.arguments(node)
    if len(condition.outputs) != 1 or len({*map(len, (arguments, condition.inputs, body.inputs, body.outputs))}) > 1:
        return Counters({}, False)
    places = {x: at for at, x in enumerate(condition.inputs)}
    given = {condition.inputs[at]: arguments[at] for at in node.op.invariants(node, condition, body)}

    def counter(test: Node | None) -> tuple[int, range] | None:
        if test is None or not isinstance(test.op, ops.Less) or not is_plain(test, 2) or test.input() not in places:
            return None
        at, limit = places[test.input()], given.get(test.input(1), test.input(1))
        start, stop = (_scalar(formulas(x, {})) for x in (arguments[at], limit))
        following = _scalar(formulas(body.outputs[at], body.producers))
        step = following and Index(0, body.inputs[at], 1).distance_to(following)
        if not start or not stop or start.base or stop.base or not step or step < 0:
            return None
        never_wraps = _INT32.min <= start.offset and stop.offset + step <= _INT32.max
        return (at, range(start.offset, stop.offset, step)) if never_wraps else None

    found = [counter(test) for test in _conjuncts(condition.outputs[0], condition.producers)]
    return Counters(dict(filter(None, found)), None not in found)


def _conjuncts(condition: Tensor, producers: Producers, depth: int = _DEEPEST) -> Iterator[Node | None]:
    """The nodes that all give true where the condition does."""
    node = producers.get(condition)
    if node and depth and isinstance(node.op, ops.LogicalAnd) and is_plain(node, 2):
        for position in range(2):
            yield from _conjuncts(node.input(position), producers, depth - 1)
    else:
        yield node


def _scalar(indices: Sequence[Index]) -> Index | None:
    return indices[0] if len(indices) == 1 else None
