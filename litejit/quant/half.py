"""Float16 weights, stored as converters do: each is widened by a DEQUANTIZE before use."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node
from litejit.ops.dtypes import FLOAT16
from litejit.quant.editing import with_inputs, with_nodes
from litejit.quant.rules import reals

_LEAST_SIZE = 256  # fewer values do not repay a node


def halve_weights(graph: Graph, only_exact: bool = False) -> Graph:
    """With `only_exact`, the matrices that lose nothing by it, as those that came from float16 do."""
    constants = [tensor for node in graph.nodes for tensor in reals(node.inputs) if tensor.constant]
    if only_exact:
        constants = [x for x in constants if x.size >= _LEAST_SIZE and len(x.shape) > 1 and _fits(x.value)]
    widened = {tensor: replace(tensor, name=f"{tensor.name}.float32", data=None) for tensor in constants}
    widening = [
        Node(ops.Dequantize(), (replace(tensor, dtype=FLOAT16, data=tensor.value.astype(FLOAT16)),), (result,))
        for tensor, result in widened.items()
    ]
    return with_nodes(graph, [*widening, *(with_inputs(node, widened) for node in graph.nodes)])


def _fits(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(FLOAT16), values)
