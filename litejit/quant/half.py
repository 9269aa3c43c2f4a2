"""Float16 weights, stored as converters do: each is widened by a DEQUANTIZE before use."""

from __future__ import annotations

from dataclasses import replace

from litejit import ops
from litejit.graph import Graph, Node
from litejit.ops.dtypes import FLOAT16
from litejit.quant.rules import reals


def halve_weights(graph: Graph) -> Graph:
    constants = [tensor for node in graph.nodes for tensor in reals(node.inputs) if tensor.constant]
    widened = {tensor: replace(tensor, name=f"{tensor.name}.float32", data=None) for tensor in constants}
    widening = [
        Node(ops.Dequantize(), (replace(tensor, dtype=FLOAT16, data=tensor.value.astype(FLOAT16)),), (result,))
        for tensor, result in widened.items()
    ]
    nodes = [replace(node, inputs=tuple(x and widened.get(x, x) for x in node.inputs)) for node in graph.nodes]
    return replace(graph, nodes=(*widening, *nodes), tensors=())
