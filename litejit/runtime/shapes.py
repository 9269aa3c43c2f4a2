"""Giving a graph the shapes that a request asks for, and choosing how to run a batch on a model made for one row."""

from __future__ import annotations

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from litejit import ops
from litejit.graph import Graph, Module, Node, Tensor
from litejit.graph.limits import MAX_ARENA_BYTES
from litejit.runtime.plan import Request

# With weights this many times the size of a row's activations, reading them once for all rows is what counts.
# MobileNets are between 0.3 and 1.5, and fully-connected models in the hundreds.
_WEIGHT_DOMINANCE = 8

# Operators that may move values between rows even though their output grows with the batch.
_REORDERING = {"CUMSUM", "GATHER_ND", "IF", "REVERSE_V2", "SPACE_TO_BATCH_ND", "TILE", "WHILE"}
_ALONG_LAST_AXIS = {"L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX"}


class Batching(Enum):
    REPEAT = auto()  # run the plan for one row once for each
    WIDEN = auto()  # plan for the whole batch, with constant RESHAPEs made to fit it
    AS_WRITTEN = auto()  # plan for the whole batch as TFLite does, and fail where it fails


def specialize(module: Module, request: Request) -> Graph:
    graph = module.graphs[request.graph]
    if request.outputs is not None:
        graph = replace(graph, outputs=tuple(graph.tensors[index] for index in request.outputs))
    if request.batch != 1:
        graph = _widen_reshapes(graph, request.batch)
    graphs = tuple(graph if index == request.graph else other for index, other in enumerate(module.graphs))
    graph = ops.specialize(replace(module, graphs=graphs), request.graph, request.shapes)
    check_arena(_peak_bytes(graph))
    return graph


def check_arena(size: int) -> None:
    if size > MAX_ARENA_BYTES:
        raise ValueError(
            f"the model needs an arena of {size:,} bytes at these shapes; the limit is {MAX_ARENA_BYTES:,}"
        )


def choose_batching(module: Module, row: Request) -> Batching:
    """Compare the graph at one row and at two. `row` has the shapes of one."""
    assert row.shapes is not None
    pair = row._replace(shapes=tuple((2, *shape[1:]) for shape in row.shapes))
    narrow, wide = _attempt(module, row), _attempt(module, pair._replace(batch=2))
    if narrow is None or any(tensor.constant or tensor.shape[:1] != (1,) for tensor in narrow.outputs):
        return Batching.AS_WRITTEN
    if wide is not None:
        before = {tensor.index: tensor for tensor in narrow.producers}
        pairs = [(before[tensor.index], tensor) for tensor in wide.producers if tensor.index in before]
        if any(two.size != 2 * one.size for one, two in pairs):
            return Batching.AS_WRITTEN  # something reduces over the rows, or pairs them
        if all(one.shape[1:] == two.shape[1:] for one, two in pairs) and not any(map(_may_mix_rows, narrow.nodes)):
            return Batching.WIDEN if _weights_dominate(narrow) else Batching.REPEAT
    # Nothing shows that rows meet. If the graph takes only one, as a detector's does, a batch has only one meaning.
    return Batching.AS_WRITTEN if _attempt(module, pair) else Batching.REPEAT


def _attempt(module: Module, request: Request) -> Graph | None:
    try:
        return specialize(module, request)
    except ValueError:
        return None


def _may_mix_rows(node: Node) -> bool:
    match node.op.name:
        case "CONCATENATION":
            return node.op.axis % len(node.output.shape) == 0
        case "GATHER":
            return not node.input(0).constant and (node.op.axis % len(node.input(0).shape) == 0)
        case "STRIDED_SLICE":
            return not node.input(3).constant or node.input(3).value[0] < 0
        case name if name in _ALONG_LAST_AXIS:
            return len(node.output.shape) == 1
        case name:
            return name in _REORDERING or not node.op.pure


def _weights_dominate(graph: Graph) -> bool:
    weights = sum(tensor.nbytes for tensor in graph.consumers if tensor.constant)
    return weights > _WEIGHT_DOMINANCE * sum(tensor.nbytes for tensor in (*graph.inputs, *graph.producers))


def _widen_reshapes(graph: Graph, batch: int) -> Graph:
    batched, nodes = set(graph.inputs), []
    for node in graph.nodes:
        if not batched.isdisjoint(node.inputs):
            batched.update(node.outputs)
            node = _widen(node, batch) if isinstance(node.op, ops.Reshape) else node
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _widen(node: Node, batch: int) -> Node:
    given = node.optional(1)
    sizes = given.data if given is not None and len(given.shape) == 1 else node.op.new_shape
    if sizes is None or len(sizes) == 0 or sizes[0] != 1:
        return node
    widened = np.array([batch, *sizes[1:]], np.int32)
    return replace(node, inputs=(node.inputs[0], Tensor("shape", widened.dtype, widened.shape, data=widened)))


def _peak_bytes(graph: Graph) -> int:
    """The most that the tensors alive at one time take."""
    last_use: dict[Tensor, int] = {}
    for position, node in enumerate(graph.nodes):
        last_use.update(dict.fromkeys((*node.operands, *node.outputs), position))
    lasting = {*graph.inputs, *graph.outputs, *(tensor for tensor in last_use if tensor.variable)}
    peak = alive = sum(tensor.nbytes for tensor in lasting)
    for position, node in enumerate(graph.nodes):
        alive += sum(tensor.nbytes for tensor in node.outputs if tensor not in lasting)
        peak = max(peak, alive)
        passing = {*node.operands, *node.outputs} - lasting
        alive -= sum(tensor.nbytes for tensor in passing if last_use[tensor] == position)
    return peak
