"""Rescaling each layer of a network in turn by what it gives on some pictures, as batch norm does in training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.quant.layers import Layer
from litejit.quant.running import Values

# Given a layer and its sums before the bias, gives the gain on each channel's weights, and the new bias.
Rescaling = Callable[[Layer, np.ndarray], tuple[np.ndarray, np.ndarray]]


def normalize(
    graph: Graph, pictures: np.ndarray, rule: Rescaling, watch: Callable[[Tensor, np.ndarray], None] = lambda *_: None
) -> Graph:
    """The graph with new weights. `watch` is shown each tensor's values on the pictures, which may have any size."""
    values = {graph.inputs[0]: pictures}
    watch(graph.inputs[0], pictures)
    nodes = []
    for node in graph.nodes:
        rescaled, result = _rescaled(node, values, rule) if Layer.fits(node) else (node, _evaluate(node, values))
        nodes.append(rescaled)
        watch(node.output, result)
        values = {x: value for x, value in values.items() if graph.consumers[x][-1] is not node} | {node.output: result}
    return replace(graph, nodes=tuple(nodes), tensors=())


def _rescaled(node: Node, values: Values, rule: Rescaling) -> tuple[Node, np.ndarray]:
    layer = Layer.of(node)
    linear = replace(node, op=replace(node.op, fused_activation_function=ops.Activation.NONE), inputs=node.inputs[:2])
    sums = _evaluate(linear, values)
    gains, bias = (part.astype(np.float32) for part in rule(layer, sums))
    rescaled = replace(layer, rows=layer.rows * gains[:, None], bias=bias).float_node()
    return rescaled, node.op.clamp(node, sums * gains + bias)


def _evaluate(node: Node, values: Values) -> np.ndarray:
    """The node's result on the pictures, whose shape is not the graph's."""
    arrays = [tensor.value if tensor.constant else values[tensor] for tensor in filter(None, node.inputs)]
    inputs = (replace(node.input(position), shape=x.shape) for position, x in enumerate(arrays))
    node = replace(node, inputs=tuple(inputs))
    node = replace(node, outputs=(replace(node.output, shape=node.op.infer(node)[0]),))
    return ops.evaluate(node, arrays)[0]
