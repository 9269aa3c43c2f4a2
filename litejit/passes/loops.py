"""Rewrites that give steady shapes to the slices of a converter's loops, whose indices are known only at run time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Module, Node, Tensor, scale_of
from litejit.graph.limits import MAX_RANK
from litejit.ops.base import with_shapes
from litejit.ops.dtypes import INDICES
from litejit.ops.moving import MovingIndex, MovingSlice, Splice

_DEEPEST = 6  # nodes followed back from an index

Producers = Mapping[Tensor, Node]


class _Term(NamedTuple):
    """An index: `offset`, plus the one value of `base` if there is a base."""

    base: Tensor | None
    offset: int


def splice_updates(module: Module) -> Module:
    """concatenate(x[:i], block, x[i + n:]) becomes one node, whose shape does not depend on i as the slices' shapes do.

    That is how TensorFlow's converter writes an item into a list. The result is the same wherever x[i : i + n] lies
    inside x, and an error elsewhere.
    """
    return replace(module, graphs=tuple(map(_splice_updates, module.graphs)))


def _splice_updates(graph: Graph) -> Graph:
    splices = {node: new for node in graph.nodes if (new := _as_splice(node, graph))}
    slices = {part for new in splices.values() for part in new.absorbed}
    return replace(graph, nodes=tuple(splices.get(n, n) for n in graph.nodes if n not in slices)) if splices else graph


def _as_splice(node: Node, graph: Graph) -> Node | None:
    if not isinstance(node.op, ops.Concatenation) or not _has(node, 3) or node.op.fused_activation_function:
        return None
    first, block, last = map(node.input, range(3))
    before, after = graph.producers.get(first), graph.producers.get(last)
    if before is None or after is None or any(len(graph.consumers[x]) > 1 or x in graph.outputs for x in (first, last)):
        return None
    if not all(isinstance(part.op, ops.Slice) and _has(part, 3) for part in (before, after)):
        return None
    x = before.input()
    if (
        x is not after.input()
        or x.variable
        or len({(t.dtype, scale_of(t)) for t in (x, first, block, last, node.output)}) > 1
    ):
        return None

    zeros, counts, starts, rest = (_terms(part.input(at), graph.producers) for part in (before, after) for at in (1, 2))
    rank = len(zeros)
    if not -rank <= node.op.axis < rank or any(len(terms) != rank for terms in (counts, starts, rest)):
        return None
    axis = node.op.axis % rank
    index, stop = counts.pop(axis), starts.pop(axis)
    if {*zeros, *starts} != {_Term(None, 0)} or {*counts, *rest} != {_Term(None, -1)}:
        return None
    if index.base is None or stop.base is not index.base or stop.offset < index.offset:
        return None
    op = Splice(axis, stop.offset - index.offset)
    return replace(node, op=op, inputs=(x, block, before.input(2)), absorbed=(before, after))


def as_moving_slice(node: Node, producers: Producers) -> Node | None:
    """A slice with run-time indices, as a node whose shape is known now; None if the shape may depend on them."""
    try:
        moving = _moving(node, producers)
        return moving and with_shapes(moving, moving.op.infer(moving))
    except ValueError:  # it fails at every index, but it may lie where it never runs
        return None


def _moving(node: Node, producers: Producers) -> Node | None:
    op = node.op
    if not isinstance(op, ops.Slice | ops.StridedSlice) or node.input(1).dtype not in INDICES:
        return None
    if isinstance(op, ops.StridedSlice):
        fixed = op.shrink_axis_mask | op.ellipsis_mask | op.new_axis_mask | op.begin_mask & op.end_mask
        steady = node.input(3).constant and not ~fixed & (1 << min(node.input(1).size, 32)) - 1
        return replace(node, op=MovingIndex(op)) if steady else None

    shape, constant = node.input().shape, node.input(2)
    if not constant.constant or constant.dtype not in INDICES or constant.size != len(shape):
        return None
    sizes, starts = constant.value.ravel().tolist(), _terms(node.input(1), producers)
    for axis in (axis for axis, size in enumerate(sizes) if size == -1):
        if len(starts) != len(shape) or starts[axis].base is not None or not 0 <= starts[axis].offset <= shape[axis]:
            return None
        sizes[axis] = shape[axis] - starts[axis].offset
    resolved = replace(constant, data=np.array(sizes, constant.dtype).reshape(constant.shape), index=-1)
    return replace(node, op=MovingSlice(op), inputs=(*node.inputs[:2], resolved))


def _terms(tensor: Tensor, producers: Producers, depth: int = _DEEPEST) -> list[_Term]:
    """The values of a scalar or a short vector of indices, or an empty list if they are not known."""
    if tensor.dtype not in INDICES or tensor.variable or tensor.size > MAX_RANK or len(tensor.shape) > 1:
        return []
    if tensor.constant:
        return [_Term(None, value) for value in tensor.value.ravel().tolist()]
    found = _computed(node, producers, depth - 1) if depth and (node := producers.get(tensor)) else []
    if len(found) == tensor.size:
        return found
    return [_Term(tensor, 0)] if tensor.size == 1 and -1 not in (tensor.signature or ()) else []


def _computed(node: Node, producers: Producers, depth: int) -> list[_Term]:
    inputs = [x for x in node.inputs if x and x.size]
    if not inputs or not _has(node, len(inputs)) or getattr(node.op, "fused_activation_function", None):
        return []
    if isinstance(node.op, ops.Reshaping) and node.input().size == node.output.size:
        return _terms(node.input(), producers, depth)
    if isinstance(node.op, ops.Concatenation | ops.Pack) and sum(x.size for x in inputs) == node.output.size:
        return [term for x in inputs for term in _terms(x, producers, depth)]
    if isinstance(node.op, ops.Add) and [x.size for x in inputs] == [node.output.size] * 2:
        pairs = zip(*(_terms(x, producers, depth) for x in inputs), strict=False)
        return [_Term(a.base or b.base, a.offset + b.offset) for a, b in pairs if not (a.base and b.base)]
    return []


def _has(node: Node, inputs: int) -> bool:
    """Whether a node that has not been validated has just this many inputs, and one output."""
    return len(node.inputs) == inputs and None not in node.inputs and len(node.outputs) == 1
