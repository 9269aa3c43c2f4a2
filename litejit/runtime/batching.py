"""Choosing how a model that was made for one row runs a batch."""

from __future__ import annotations

from enum import Enum, auto

from litejit import ops
from litejit.graph import Graph, Module, Node
from litejit.runtime.plan import Request
from litejit.runtime.shapes import try_specialize

# With weights this many times the size of a row's activations, reading them once for all rows is what counts.
# MobileNets are between 0.3 and 1.5, and fully-connected models in the hundreds.
_WEIGHT_DOMINANCE = 8


class Batching(Enum):
    REPEAT = auto()  # run the plan for one row once for each
    WIDEN = auto()  # plan for the whole batch, with RESHAPEs made to fit it
    WHOLE = auto()  # plan for the whole batch, which the file allows and keeps in separate rows
    AS_WRITTEN = auto()  # plan for the whole batch as TFLite does, and fail where it fails


def choose_batching(module: Module, row: Request, stateful: bool = False) -> Batching:
    """Compare the graph at one row and at two. `row` has the shapes of one."""
    if row.graph and all(signature.graph != row.graph for signature in module.signatures.values()):
        return Batching.AS_WRITTEN  # a branch or a loop's body, whose caller was planned for what the file says
    narrow = try_specialize(module, row)
    if narrow is None or any(y.shape[:1] != (1,) for y in narrow.outputs) or any(map(_reduces_rows, narrow.nodes)):
        return Batching.AS_WRITTEN
    written = try_specialize(module, row._replace(shapes=tuple((2, *x.shape[1:]) for x in narrow.inputs)))
    if stateful:  # each row can have its own state, but a branch or loop would reach past that to the first row's
        return (
            Batching.AS_WRITTEN
            if written or any(isinstance(node.op, ops.ControlFlow) for node in narrow.nodes)
            else Batching.REPEAT
        )
    # A file that leaves the dimension open has said what other sizes mean, and they need not be rows.
    is_open = written is not None and any((x.signature or ())[:1] == (-1,) for x in narrow.inputs)
    wide = written if is_open else try_specialize(module, row._replace(batch=2))
    if wide and _stacks(narrow, wide) and not any(map(_may_mix_rows, narrow.nodes)):
        if not _weights_dominate(narrow):
            return Batching.REPEAT
        return Batching.WHOLE if is_open else Batching.WIDEN
    if written and (is_open or all(y.shape[:1] == (2,) for y in written.outputs)):
        return Batching.AS_WRITTEN
    return Batching.REPEAT  # the graph takes only one row, as a detector's does, so a batch has only this meaning


def _stacks(narrow: Graph, wide: Graph) -> bool:
    """Whether each tensor for two rows is shaped like two of those for one, and nothing else tells the graphs apart."""
    if len(narrow.nodes) != len(wide.nodes) or any(y.constant for y in narrow.outputs):
        return False
    nodes = list(zip(narrow.nodes, wide.nodes, strict=True))
    results = (pair for one, two in nodes for pair in zip(one.outputs, two.outputs, strict=True))
    # Constants keep their identity unless they were computed from a shape, as a division by the batch size would be.
    constants = (
        (a, b)
        for one, two in nodes
        if not isinstance(one.op, ops.Movement)
        for position, (a, b) in enumerate(zip(one.inputs, two.inputs, strict=True))
        if a and a.constant and position not in one.op.parameters
    )
    doubled = all(a.shape and b.shape == (2 * a.shape[0], *a.shape[1:]) for a, b in results)
    return doubled and all(a is b for a, b in constants)


def _reduces_rows(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Reduction)
        and not node.op.late(node)
        and node.input().shape[:1] == (1,)
        and 0 in node.op.axes(node)
    )


def _may_mix_rows(node: Node) -> bool:
    """Whether values may move between rows even though the output grows with the batch."""
    match node.op:
        case ops.Concatenation(axis=axis):
            return axis % len(node.output.shape) == 0
        case ops.Splitting() as op:
            return op.cut(node)[0] == 0
        case ops.Gather(axis=axis):
            return not node.input().constant and axis % len(node.input().shape) == 0
        case ops.StridedSlice():
            return not node.input(3).constant or bool((node.input(3).value < 0).any())
        case ops.Softmax() | ops.LogSoftmax() | ops.L2Normalization():
            return len(node.output.shape) == 1
        case (
            ops.Cumsum()
            | ops.ReverseV2()
            | ops.Tile()
            | ops.GatherNd()
            | ops.DynamicUpdateSlice()
            | ops.SpaceToBatchNd()
        ):
            return True
        case op:
            return not op.pure


def _weights_dominate(graph: Graph) -> bool:
    weights = sum(tensor.nbytes for tensor in graph.consumers if tensor.constant)
    return weights > _WEIGHT_DOMINANCE * sum(tensor.nbytes for tensor in (*graph.inputs, *graph.producers))
