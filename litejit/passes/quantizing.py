"""A QUANTIZE moves ahead of the nodes that only copy its input about, which then move a quarter of the bytes.

Converters leave DEQUANTIZE, MIRROR_PAD, QUANTIZE where they lacked an 8-bit operator. The two ends then meet, and
become one table or nothing.
"""

from __future__ import annotations

from dataclasses import replace

from litejit import ops
from litejit.graph import Graph, Node, Tensor, is_8_bit
from litejit.passes.matching import sole_reader
from litejit.passes.nodes import replacing


def quantize_early(graph: Graph) -> Graph:
    moved: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if not (isinstance(node.op, ops.Quantize) and node.input().dtype.kind == "f" and is_8_bit(node.output)):
            continue
        source, result, first = node.input(), node.output, node
        while sole_reader(graph, source) and (copy := _copier(graph, source)):
            source = copy.input()
            early = replace(node.output, shape=source.shape, index=-1)
            moved[copy] = [replace(copy, inputs=(early, *copy.inputs[1:]), outputs=(result,))]
            result, first = early, copy
        if first is not node:
            moved[first].insert(0, replace(node, inputs=(source,), outputs=(result,)))
            moved[node] = []
    return replacing(graph, moved)


def _copier(graph: Graph, tensor: Tensor) -> Node | None:
    """The node that makes a tensor, if it only copies its first input and gives no fewer elements than that has."""
    node = graph.producers.get(tensor)
    if node is None or not node.op.only_copies or len(node.outputs) > 1 or node.operands != [node.input()]:
        return None
    return None if node.input().variable or node.input().size > tensor.size else node
