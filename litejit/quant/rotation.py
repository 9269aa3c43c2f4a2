"""Moving the outliers of a transformer's residual stream into its weights.

A few channels of the stream are far larger than the rest, and would take all of a tensor's steps. An RMS norm commutes
with any orthogonal matrix Q, so the layers that write to the stream can multiply by Q and those that read its norms by
the transpose. Q spreads each channel over all of them. A layer norm is an RMS norm once the writers take off the mean.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.editing import Editor, constant, with_inputs
from litejit.quant.gains import carries_rows, dense_readers
from litejit.quant.layers import Layer, added_layer, embedding_table
from litejit.quant.norms import Norm, uncentred
from litejit.quant.rules import reals

_MOST_ADDED = 2  # dense layers, for the ends of a stream that have no weights of their own to take Q
_WIDEST = 8192


@dataclass
class _ResidualStream:
    tensors: list[Tensor]
    links: set[Node] = field(default_factory=set)  # sums and moves, which carry Q from their inputs to their results
    norms: list[Node] = field(default_factory=list)
    closed: bool = True  # nothing else reads it


def rotate_streams(graph: Graph, tied: Container[Shape]) -> Graph:
    """A graph with the same function, with Q in every stream that only norms read. Weights of `tied` shapes stay."""
    tried: set[Tensor] = set()
    for start in [node.input() for node in graph.nodes if isinstance(node.op, Norm)]:
        if start not in tried and start.shape[-1] <= _WIDEST:
            stream = _grow(graph, start)
            tried.update(stream.tensors)
            if stream.closed and len({node.op.centres for node in stream.norms}) == 1:
                graph = _rotated(graph, stream, tied)
    return graph


def _grow(graph: Graph, start: Tensor) -> _ResidualStream:
    stream, members = _ResidualStream([start]), {start}
    for tensor in stream.tensors:
        stream.closed &= tensor not in graph.outputs and not tensor.variable
        producer = graph.producers.get(tensor)
        for node in filter(None, [producer, *graph.consumers[tensor]]):
            if carries_rows(node):
                stream.links.add(node)
                linked = [x for x in dict.fromkeys(reals(node.inputs + node.outputs)) if not x.constant]
                stream.tensors += [x for x in linked if x not in members]
                members.update(linked)
            elif node is not producer and isinstance(node.op, Norm):
                stream.norms.append(node)
            elif node is not producer and not isinstance(node.op, ops.ShapeOf):
                stream.closed = False
    stream.closed &= members.isdisjoint(node.output for node in stream.norms)
    return stream


def _orthogonal(width: int) -> np.ndarray:
    """The Hartley transform after random signs. No entry is above sqrt(2 / width), so no channel stays large."""
    angles = np.outer(np.arange(width), np.arange(width)) % width * (2 * np.pi / width)
    signs = np.random.default_rng(0).choice([-1, 1], (width, 1))
    return (signs * (np.cos(angles) + np.sin(angles)) / np.sqrt(width)).astype(FLOAT32)


def _rotated(graph: Graph, stream: _ResidualStream, tied: Container[Shape]) -> Graph:
    """Rows x of the stream become x @ inward, and rows y of its norms y @ q. Unchanged if that adds too many layers."""
    q = _orthogonal(stream.tensors[0].shape[-1])
    inward = q - q.mean(axis=0) if stream.norms[0].op.centres else q
    nodes = {node: node for node in graph.nodes}
    entries, exits = [], []
    for node in stream.links:
        constants = [x for x in reals(node.inputs) if x.constant]
        nodes[node] = with_inputs(node, {x: constant(x.name, x.value @ inward) for x in constants})
    for node in stream.norms:
        nodes[node] = uncentred(node)
        if not (readers := dense_readers(graph, node.output, tied)):
            exits.append(node)
        for reader in readers:
            layer = Layer.of(nodes[reader])
            nodes[reader] = replace(layer, rows=layer.rows @ q).float_node()
    for tensor in stream.tensors:
        if (maker := graph.producers.get(tensor)) and maker in stream.links:
            continue
        if maker and (writer := _writing(nodes[maker], inward, tied)):
            nodes[maker] = writer
        else:
            entries.append(tensor)
    if len(entries) + len(exits) > (_MOST_ADDED if len(stream.norms) > 1 else 0):
        return graph

    editor, zeros, entered = Editor(graph), np.zeros(len(q)), dict[Tensor, Tensor]()
    for old, node in nodes.items():
        for x in node.operands:
            if x in entries and x not in entered:
                entered[x] = editor.like(x, "rotated")
                editor.nodes.append(added_layer(x, inward.T, zeros, entered[x]))
        node = with_inputs(node, entered)
        if old in exits:
            editor.nodes.append(replace(node, outputs=(editor.like(old.output, "rotated"),)))
            editor.nodes.append(added_layer(editor.nodes[-1].output, q, zeros, old.output))
        else:
            editor.nodes.append(node)
    return editor.finish()


def _writing(node: Node, matrix: np.ndarray, tied: Container[Shape]) -> Node | None:
    """The node with its result's rows multiplied by the matrix, if its constants can do that."""
    if Layer.fits(node) and not node.op.fused_activation_function:
        layer = Layer.of(node)
        if len(layer.grouped(layer.rows)) == 1 and not isinstance(node.op, ops.DepthwiseConv2D):
            return replace(layer, rows=matrix.T @ layer.rows, bias=layer.bias @ matrix).float_node()
    elif (table := embedding_table(node)) and table.shape not in tied:
        return with_inputs(node, {table: constant(table.name, table.value @ matrix)})
    return None
