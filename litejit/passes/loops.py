"""Rewrites that give steady shapes to slices whose indices are known only at run time, as those in loops are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor, scale_of
from litejit.ops.base import with_shapes
from litejit.ops.checks import require
from litejit.ops.dtypes import INDICES
from litejit.ops.moving import MovingSlice, MovingStridedSlice, Splice
from litejit.passes.indices import Index, Producers, formulas, is_plain
from litejit.passes.matching import sole_reader
from litejit.passes.nodes import replacing


def splice_updates(graph: Graph) -> Graph:
    """concatenate(x[:i], item, x[i + n:]) becomes one node, whose shape does not depend on i as the slices' shapes do.

    That is how TensorFlow's converter writes an item into a list. The result is the same wherever x[i : i + n] lies
    inside x, and an error elsewhere.
    """
    splices = {node: [new] for node in graph.nodes if (new := _as_splice(node, graph))}
    return replacing(graph, splices | {part: [] for (new,) in splices.values() for part in new.absorbed})


def _as_splice(node: Node, graph: Graph) -> Node | None:
    if not isinstance(node.op, ops.Concatenation) or not is_plain(node, 3):
        return None
    first, item, last = map(node.input, range(3))
    before, after = graph.producers.get(first), graph.producers.get(last)
    if before is None or after is None or not all(sole_reader(graph, x) for x in (first, last)):
        return None
    if not all(isinstance(part.op, ops.Slice) and is_plain(part, 3) for part in (before, after)):
        return None
    x = before.input()
    alike = len({(tensor.dtype, scale_of(tensor)) for tensor in (x, first, item, last, node.output)}) == 1
    if x is not after.input() or x.variable or not alike:
        return None

    zeros, counts, starts, rest = (formulas(n.input(at), graph.producers) for n in (before, after) for at in (1, 2))
    rank = len(zeros)
    if not -rank <= node.op.axis < rank or any(len(indices) != rank for indices in (counts, starts, rest)):
        return None
    axis = node.op.axis % rank
    index, stop = counts.pop(axis), starts.pop(axis)
    if {*zeros, *starts} != {Index(0)} or {*counts, *rest} != {Index(-1)}:
        return None
    if index.base is None or (removed := index.distance_to(stop)) is None or removed < 0:
        return None
    return replace(node, op=Splice(axis, removed), inputs=(x, item, before.input(2)), absorbed=(before, after))


def as_moving_slice(node: Node, producers: Producers, ranges: Mapping[Tensor, range]) -> Node | None:
    """A slice with run-time indices, as a node with known shapes; None if those may depend on the indices.

    `ranges` has the values that some tensors are known to keep to.
    """
    if not isinstance(node.op, ops.Slice | ops.StridedSlice) or any(
        x and x.dtype not in INDICES for x in node.inputs[1:]
    ):
        return None
    try:
        moving = _slice(node, producers) if isinstance(node.op, ops.Slice) else _strided(node, producers, ranges)
        return moving and with_shapes(moving, moving.op.infer(moving))
    except ValueError:  # it fails at every index, but it may lie where it never runs
        return None


def _slice(node: Node, producers: Producers) -> Node | None:
    """A size of -1 needs a constant start. An index out of range is an error, so it changes no shape."""
    shape, starts, counts = node.input().shape, formulas(node.input(1), producers), formulas(node.input(2), producers)
    if len(counts) != len(shape) or any(count.base for count in counts):
        return None
    sizes = [count.offset for count in counts]
    for axis in (axis for axis, size in enumerate(sizes) if size == -1):
        if len(starts) != len(shape) or starts[axis].base or not 0 <= starts[axis].offset <= shape[axis]:
            return None
        sizes[axis] = shape[axis] - starts[axis].offset
    if not all(0 <= size <= whole for size, whole in zip(sizes, shape, strict=True)):
        return None
    resolved = replace(node.input(2), data=np.array(sizes, node.input(2).dtype).reshape(node.input(2).shape), index=-1)
    return replace(node, op=MovingSlice(node.op), inputs=(*node.inputs[:2], resolved))


def _strided(node: Node, producers: Producers, ranges: Mapping[Tensor, range]) -> Node | None:
    """Each entry must be one index, a constant range, or a window that never meets an end, which would cut it short."""
    op, shape, count = node.op, node.input().shape, node.input(1).size
    if not node.input(3).constant or any(node.input(at).size != count for at in (2, 3)) or count >= 32:
        return None
    unknown = [Index(0, node.input(1), 1)] * count
    begins, ends = (formulas(node.input(at), producers) or unknown for at in (1, 2))
    at_zero, moves = [(0, 0)] * count, {}
    for entry, axis in _axes(op, count, len(shape)).items():
        bit = 1 << entry
        begin = Index(0) if op.begin_mask & bit else begins[entry]
        end = Index(0) if (op.end_mask | op.shrink_axis_mask) & bit else ends[entry]
        if not begin.base and not end.base:
            at_zero[entry] = begin.offset, end.offset
            continue
        moves[entry] = axis
        if not op.shrink_axis_mask & bit:
            reached, length = [*begin.extremes(ranges), *end.extremes(ranges)], begin.distance_to(end)
            inside = reached and all(0 <= index <= shape[axis] for index in reached)
            if not inside or not length or length < 0 or op.offset or node.input(3).value.flat[entry] != 1:
                return None
            at_zero[entry] = 0, length
    if any(abs(index) > np.iinfo(np.int32).max for pair in at_zero for index in pair):
        return None
    return replace(node, op=MovingStridedSlice(op, tuple(at_zero), tuple(moves.items())))


def _axes(op: ops.StridedSlice, count: int, rank: int) -> dict[int, int]:
    """The axis of the input that each entry indexes, for the entries that index one."""
    entries = [entry for entry in range(count) if not (op.ellipsis_mask | op.new_axis_mask) >> entry & 1]
    require(len(entries) <= rank, "it has too many indices")
    spare = rank - len(entries)  # the axes that an ellipsis stands for
    return {entry: axis + spare * bool(op.ellipsis_mask % (1 << entry)) for axis, entry in enumerate(entries)}
