"""Nodes whose output sizes depend on values but have a bound, as nodes of fixed shapes that a back end can claim.

Such a node writes each output at the start of a tensor of the largest size, and gives a count. All that stays in the
cut is to crop them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import with_size
from litejit.ops.base import Arrays, Prepared, Runner, evaluate, settle
from litejit.ops.dtypes import INT64
from litejit.passes.nodes import Refusal

_LARGEST = 2**24  # elements


@frozen
class Bounded(ops.Operator):
    """It has the inputs of the operator that it is named after. A count of -1 leaves this call to the reference."""


class BoundedWhere(Bounded):
    name = "WHERE"


class BoundedUnique(Bounded):
    name = "UNIQUE"


class BoundedTopK(Bounded):
    name = "TOPK_V2"


class BoundedSegmentSum(Bounded):
    name = "SEGMENT_SUM"


# For each operator: its bounded form, the axis that the count is the size of, and in how many of the outputs it is.
_FORMS: dict[type, tuple[Bounded, int, int]] = {
    ops.Where: (BoundedWhere(), 0, 1),
    ops.Unique: (BoundedUnique(), 0, 1),
    ops.TopkV2: (BoundedTopK(), -1, 2),
    ops.SegmentSum: (BoundedSegmentSum(), 0, 1),
}


@frozen
class Crop(ops.Operator):
    """Takes a `Bounded` node's outputs, the count last, and then the operands of the node that it stands for."""

    sizes_itself = True
    original: Node
    axis: int
    counted: int  # how many of the outputs, from the first, have the count as their size along `axis`

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.original.op.name

    def prepare(self, node: Node) -> Prepared:
        original, count = self.original, len(node.outputs)

        @lru_cache(64)
        def forms(size: int) -> list[tuple[Shape, np.dtype, int]]:
            buffers = enumerate(map(node.input, range(count)))
            return [
                (_sized(y.shape, self.axis, size) if at < self.counted else y.shape, y.dtype, at) for at, y in buffers
            ]

        def run(arrays: Arrays) -> Sequence[np.ndarray]:
            if (size := arrays[count].item()) >= 0:
                return [np.ndarray(shape, dtype, arrays[at]).copy() for shape, dtype, at in forms(size)]
            operands = iter(arrays[count + 1 :])
            return evaluate(original, [x and (x.value if x.constant else next(operands)) for x in original.inputs])

        return run

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        return self.prepare(node)(arrays)


def _sized(shape: Shape, axis: int, size: int) -> Shape:
    return with_size(shape, axis % len(shape), size)


def bound_sizes(graph: Graph, refusal: Refusal) -> Graph:
    """Move all that the back end would claim of a cut's work to before the cut."""
    if graph.cut is None:
        return graph
    pairs = [(node, _bounded(node)) for node in graph.cut.sizing.nodes]
    moved = {node: pair for node, pair in pairs if pair and not refusal(pair[0])}
    added = tuple(y for bounded, _ in moved.values() for y in bounded.outputs)
    nodes = tuple(moved[node][1] if node in moved else node for node, _ in pairs)
    sizing = replace(graph.cut.sizing, nodes=nodes, inputs=(*added, *graph.cut.sizing.inputs))
    before = (*graph.nodes, *(bounded for bounded, _ in moved.values()))
    return replace(graph, nodes=before, outputs=(*added, *graph.outputs), cut=replace(graph.cut, sizing=sizing))


def _bounded(node: Node[ops.Operator]) -> tuple[Node, Node] | None:
    """The node that goes before the cut, and the one that crops its outputs."""
    if type(node.op) not in _FORMS or node.op.stateful(node) or not 0 < (x := node.input()).size <= _LARGEST:
        return None
    op, axis, counted = _FORMS[type(node.op)]
    late = {at: node.input(at) for at in node.op.late(node)}
    if any(tensor.size > _LARGEST for tensor in late.values()):
        return None
    try:  # which validates all but the values
        trial = settle(node, {at: np.zeros(tensor.shape, tensor.dtype) for at, tensor in late.items()})
    except ValueError:
        return None
    most = x.size if isinstance(op, BoundedWhere) else x.shape[axis]
    shapes = (_sized(y.shape, axis, most) if at < counted else y.shape for at, y in enumerate(trial.outputs))
    buffers = [Tensor(y.name, y.dtype, shape, y.quantization) for y, shape in zip(node.outputs, shapes, strict=True)]
    if max(y.size for y in buffers) > _LARGEST:
        return None
    outputs = (*buffers, Tensor("count", INT64, ()))
    crop = replace(node, op=Crop(node, axis, counted), inputs=(*outputs, *node.operands))
    return replace(node, op=op, outputs=outputs), crop
