"""Choosing how a model that was exported for one row runs a batch.

Two answers are possible: TFLite's, which is the file at the batch's shapes, and each row's single run. The rule in
`choose_batching` picks between them. Only where `rows_are_apart` proves them equal is the choice left to speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from litejit import ops
from litejit.graph import Graph, Module, Node, Shape, Tensor
from litejit.graph.limits import TooLarge
from litejit.graph.sizes import rows_of, with_size
from litejit.passes.checks import check_memory
from litejit.passes.cutting import final_outputs
from litejit.passes.specialize import specialize

# With weights this many times the size of a row's activations, reading them once for all rows is what counts.
# MobileNets are between 0.3 and 1.5, and fully-connected models in the hundreds.
_WEIGHT_DOMINANCE = 8


class Batching(Enum):
    AS_WRITTEN = auto()  # plan the file for the whole batch, as TFLite does
    REPEAT = auto()  # run the plan for one row once for each
    WIDEN = auto()  # plan for the whole batch, with RESHAPEs made to fit it


def choose_batching(
    module: Module, index: int, shapes: Sequence[Shape], outputs: Sequence[int] | None, keep_rows: bool
) -> Batching:
    """TFLite's answer if it has one, and otherwise the single runs. A ValueError says why there is neither.

    With `keep_rows`, TFLite's answer is taken only if its first dimension is still the batch, or if the file leaves
    that dimension open and so has said what other sizes mean.
    """
    rows = shapes[0][0]

    def attempt(count: int, tensors: Sequence[int] | None = outputs) -> Graph | ValueError:
        try:
            graph = specialize(module, index, [with_size(shape, 0, count) for shape in shapes], tensors)
            check_memory(graph)
        except ValueError as error:
            return error
        return graph

    row, written = attempt(1), attempt(rows)
    if not isinstance(row, Graph):
        return Batching.AS_WRITTEN
    if isinstance(written, TooLarge):  # which says nothing of what the file means, so ask at a size that fits
        small = attempt(2)
        if isinstance(small, Graph) and not rows_are_apart(row, small):
            raise written
    elif isinstance(written, Graph):
        if rows_are_apart(row, written):
            return Batching.AS_WRITTEN if _weights_dominate(row) else Batching.REPEAT
        # With a cut, only the run shows whether the rows are kept, and `check_rows_kept` then says so.
        if not keep_rows or _is_open(row) or written.cut or all(y.shape[:1] == (rows,) for y in written.outputs):
            return Batching.AS_WRITTEN

    own = row if outputs is None else attempt(1, None)
    if not any(isinstance(graph, Graph) and _has_one_row(graph) for graph in (row, own)):
        if not isinstance(written, Graph):
            raise written
        raise _rows_lost(rows, repr(next(y for y in final_outputs(row) if y.shape[:1] != (1,))))
    try:
        if _weights_dominate(row) and rows_are_apart(row, wide := widen(module, row, rows)):
            check_memory(wide)
            return Batching.WIDEN
    except ValueError:
        pass
    return Batching.REPEAT


def check_rows_kept(declared: Graph, shapes: Sequence[Shape], results: Sequence[np.ndarray]) -> None:
    """The part of `keep_rows` that waits for a run whose output shapes depend on values."""
    if (rows := rows_of(declared, shapes)) != 1 and not _is_open(declared):
        for position, result in enumerate(results):
            if result.shape[:1] != (rows,):
                raise _rows_lost(rows, f"{position}, of shape {list(result.shape)}")


def widen(module: Module, row: Graph, rows: int) -> Graph:
    """A graph that was specialized for one row, for `rows` of them, with each RESHAPE's first size multiplied."""

    def widened(node: Node) -> Node:
        if not isinstance(node.op, ops.Reshape) or not node.output.shape:
            return node
        sizes = np.array(with_size(node.output.shape, 0, rows * node.output.shape[0]), np.int64)
        return replace(node, inputs=(node.input(), Tensor.of(sizes, "shape")))

    source = replace(row, nodes=tuple(map(widened, row.nodes)))
    return specialize(module, source, [with_size(x.shape, 0, rows) for x in row.inputs])


def rows_are_apart(row: Graph, batch: Graph) -> bool:
    """Whether the outputs of `batch` are those of `row` for each of its rows, one after another.

    It follows the batch's axis from the inputs through each operator's `axis_map`.
    """
    rows = batch.inputs[0].shape[0]
    if rows < 2 or row.cut or batch.cut or len(row.nodes) != len(batch.nodes):
        return False
    axes = dict.fromkeys(batch.inputs, 0)
    for one, many in zip(row.nodes, batch.nodes, strict=True):
        if not same_but_for_shapes(one, many):
            return False
        axis = carried_axis(many, axes)
        if axis is not None:
            axes.update(dict.fromkeys(many.outputs, axis))
        elif not axes.keys().isdisjoint(many.operands):
            return False
        for y, wide in zip(one.outputs, many.outputs, strict=True):
            if wide.shape != tuple(size * rows if at == axis else size for at, size in enumerate(y.shape)):
                return False
    return all(axes.get(y) == 0 for y in batch.outputs)


def carried_axis(node: Node, axes: dict[Tensor, int]) -> int | None:
    """The output axis that carries on an axis of some of the inputs, if the node keeps its positions apart."""
    carriers = {(position, axes[x]) for position, x in enumerate(node.inputs) if x in axes}
    mapping = node.op.axis_map(node) if carriers else {}
    found = {mapping.get(carrier) for carrier in carriers}
    if len(found) != 1:
        return None
    (axis,) = found
    return axis if carriers == {source for source, target in mapping.items() if target == axis} else None


def same_but_for_shapes(a: Node, b: Node) -> bool:
    """Whether two specializations of a node are one pure function. A constant may have been computed from a shape."""
    if a.op != b.op or a.index != b.index or a.op.stateful(a):
        return False
    given = ({at: x for at, x in enumerate(node.inputs) if x and at not in a.op.shape_inputs} for node in (a, b))
    first, second = ({at: x for at, x in inputs.items() if x.constant} for inputs in given)
    return first.keys() == second.keys() and all(
        x is second[at] or np.array_equal(x.value, second[at].value) for at, x in first.items()
    )


def _is_open(graph: Graph) -> bool:
    return any((x.signature or ())[:1] == (-1,) for x in graph.inputs)


def _rows_lost(rows: int, output: str) -> ValueError:
    return ValueError(
        f"a batch of {rows} has no place in output {output}, and its rows may be combined there; "
        "pass one row at a time, or use litejit.Interpreter to get what TFLite gives"
    )


def _has_one_row(graph: Graph) -> bool:
    return all(y.shape[:1] == (1,) for y in final_outputs(graph))


def _weights_dominate(graph: Graph) -> bool:
    weights = sum(tensor.nbytes for tensor in graph.consumers if tensor.constant)
    return weights > _WEIGHT_DOMINANCE * sum(tensor.nbytes for tensor in (*graph.inputs, *graph.producers))
