"""Nodes whose output sizes depend on values but have a bound, as nodes of fixed shapes that a back end can claim.

Such a node writes each output at the start of a tensor of the largest size, and gives a count. All that stays in the
cut is to crop them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.base import Arrays, Prepared, Runner, evaluate, settle
from litejit.ops.dtypes import INT64
from litejit.passes.regions import Refusal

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
    counted: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.original.op.name

    def prepare(self, node: Node) -> Prepared:
        original, count = self.original, len(node.outputs)
        crops = [*(_crop(node.input(at).shape, self.axis) for at in range(self.counted)), *[None] * count][:count]

        def run(arrays: Arrays) -> Sequence[np.ndarray]:
            if (size := arrays[count].item()) < 0:
                operands = iter(arrays[count + 1 :])
                return evaluate(original, [x and (x.value if x.constant else next(operands)) for x in original.inputs])
            return [(crop(y, size) if crop else y).copy() for crop, y in zip(crops, arrays)]  # noqa: B905

        return run

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        return self.prepare(node)(arrays)


def _crop(whole: Shape, axis: int) -> Callable[[np.ndarray, int], np.ndarray]:
    if axis == 0 or len(whole) == 1:
        return lambda y, size: y[:size]
    outer, rows = whole[:-1], math.prod(whole[:-1])
    return lambda y, size: y.ravel()[: rows * size].reshape(*outer, size)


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
    most, buffers = x.size if isinstance(op, BoundedWhere) else x.shape[axis], []
    for position, y in enumerate(trial.outputs):
        shape = list(y.shape)
        shape[axis] = most if position < counted else shape[axis]
        buffers.append(Tensor(y.name, y.dtype, tuple(shape), y.quantization))
    if max(y.size for y in buffers) > _LARGEST:
        return None
    outputs = (*buffers, Tensor("count", INT64, ()))
    crop = replace(node, op=Crop(node, axis, counted), inputs=(*outputs, *node.operands))
    return replace(node, op=op, outputs=outputs), crop
