"""A dynamic-range node that does not quantize its input becomes DEQUANTIZE and the float operator.

The DEQUANTIZE of a constant then folds, and the node has all the kernels and fusions of a float one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from litejit.graph import Module, Node, Tensor
from litejit.ops.base import blame
from litejit.ops.conversion import Dequantize
from litejit.ops.dtypes import FLOAT32
from litejit.ops.hybrid import as_read
from litejit.ops.weighted import Product

# Floats take eight times the room of 4-bit weights. Past this, a model's other blockwise weights stay as they are.
MAX_BLOCKWISE_BYTES = 2**28


def dequantize_weights(module: Module) -> Module:
    room = MAX_BLOCKWISE_BYTES

    def rewritten(nodes: tuple[Node, ...]) -> Iterator[Node]:
        nonlocal room
        floats: dict[Tensor, Tensor] = {}
        for node in nodes:
            weights = _weights_to_dequantize(node)
            if weights and weights not in floats:
                real = Tensor(weights.name, FLOAT32, weights.shape)
                cost = real.nbytes if weights.quant.blocks else 0
                if cost <= room:
                    room, floats[weights] = room - cost, real
                    yield Node(Dequantize(), (as_read(weights),), (real,), node.index)
            yield (
                replace(node, inputs=(node.inputs[0], floats[weights], *node.inputs[2:])) if weights in floats else node
            )

    if not any(_weights_to_dequantize(node) for graph in module.graphs for node in graph.nodes):
        return module
    return replace(module, graphs=tuple(replace(graph, nodes=tuple(rewritten(graph.nodes))) for graph in module.graphs))


def _weights_to_dequantize(node: Node) -> Tensor | None:
    if not isinstance(node.op, Product):
        return None
    with blame(node):
        if not node.op.hybrid(node) or node.op.quantizes_input(node):
            return None
        weights = node.input(1)
        return weights if weights.constant or as_read(weights) is weights else None
