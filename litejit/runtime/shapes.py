"""Giving a graph the shapes and outputs that a request asks for, within the limit on memory."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import RESOURCE, Graph, Module, Node, Tensor
from litejit.graph.limits import check_arena
from litejit.passes import specialize as specializing
from litejit.runtime.plan import Request


def specialize(module: Module, request: Request) -> Graph:
    graph = specializing.specialize(module, request.graph, request.shapes)
    if request.batch != 1:
        graph = _widen(graph, request.batch)
    if request.outputs is not None:
        graph = replace(graph, outputs=tuple(graph.tensors[index] for index in request.outputs))
    _check_ends(graph)
    check_arena(_peak_bytes(graph))
    return graph


def try_specialize(module: Module, request: Request) -> Graph | None:
    try:
        return specialize(module, request)
    except ValueError:
        return None


def _widen(graph: Graph, batch: int) -> Graph:
    """A graph that was specialized for one row, for `batch` of them."""

    def widen(node: Node) -> Node:
        if not isinstance(node.op, ops.Reshape) or not node.output.shape:
            return node
        sizes = np.array([batch * node.output.shape[0], *node.output.shape[1:]], np.int64)
        return replace(node, inputs=(node.input(), Tensor("shape", sizes.dtype, sizes.shape, data=sizes)))

    module = Module((replace(graph, nodes=tuple(map(widen, graph.nodes))),))
    return specializing.specialize(module, 0, [(batch, *tensor.shape[1:]) for tensor in graph.inputs])


def _check_ends(graph: Graph) -> None:
    for tensor in graph.inputs + graph.outputs:
        if tensor.dtype == RESOURCE:
            raise ValueError(f"tensor {tensor.index} ({tensor.name!r}) is a variable's handle, which no array can hold")
    for tensor in graph.outputs:
        if not (tensor in graph.producers or tensor.constant or tensor.variable or tensor in graph.inputs):
            raise ValueError(f"tensor {tensor.index} ({tensor.name!r}) has no value that can be read")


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
