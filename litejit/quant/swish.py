"""Splitting a hard-swish into its two factors, so that its channels can be equalized.

hard_swish(x) = (x / 6) * relu6(x + 3). The first factor can take a gain for each channel, as HARD_SWISH itself cannot.
A 1x1 depthwise layer makes the second factor from the first. That takes time, so only a hard-swish that spoils the
model is split.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import count

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.quant.layers import Layer
from litejit.quant.observed import Observed
from litejit.quant.prepare import private_producer

_LEAST_SHARE = 0.3  # of all the noise, which splitting must be able to remove
_LEAST_NOISE = 1e-3  # 30 dB below the signal


def worth_splitting(observed: Observed) -> list[Node]:
    total = sum(observed.noise(tensor, x.width) for tensor, x in observed.seen.items())
    candidates = [node for node in observed.graph.nodes if _follows_layer(observed, node)]
    return [node for node in candidates if _saving(observed, node) > max(_LEAST_SHARE * total, _LEAST_NOISE)]


def split_swishes(observed: Observed, swishes: list[Node]) -> Observed:
    graph, seen, sensitivity = observed.graph, dict(observed.seen), dict(observed.sensitivity)
    indices = count(_unused_index(graph))
    rewritten: dict[Node, list[Node]] = {}
    for swish in swishes:
        x, y = swish.input(), swish.output
        layer = Layer.of(graph.producers[x])
        gate = replace(x, name=f"{x.name}.gate", index=next(indices))
        rewritten[layer.node] = [replace(layer, rows=layer.rows / 6, bias=layer.bias / 6).float_node()]
        rewritten[swish] = [_gate(x, gate), replace(swish, op=ops.Mul(), inputs=(x, gate))]
        seen[gate] = seen[x].mapped(lambda values: np.clip(values + 3, 0, 6))
        seen[x] = seen[x].mapped(lambda values: np.maximum(values, -3) / 6)  # the gate is shut below -3
        sensitivity[gate], sensitivity[x] = sensitivity[y] * seen[x].power, 36 * sensitivity[x]
    nodes = tuple(new for node in graph.nodes for new in rewritten.get(node, [node]))
    return replace(observed, graph=replace(graph, nodes=nodes), seen=seen, sensitivity=sensitivity)


def _gate(x: Tensor, gate: Tensor) -> Node:
    """relu6(6 x + 3)."""

    def constant(name: str, shape: Shape, value: float) -> Tensor:
        return Tensor(f"{gate.name}.{name}", x.dtype, shape, data=np.full(shape, value, x.dtype))

    inputs = x, constant("weight", (1, 1, 1, x.shape[3]), 6), constant("bias", x.shape[3:], 3)
    return Node(ops.DepthwiseConv2D(fused_activation_function=ops.Activation.RELU6), inputs, (gate,))


def _follows_layer(observed: Observed, node: Node) -> bool:
    if not isinstance(node.op, ops.HardSwish) or not {node.input(), node.output} <= observed.seen.keys():
        return False
    layer = private_producer(observed.graph, node.input())
    if layer is None or not isinstance(layer.op, ops.Convolution):
        return False
    return Layer.fits(layer) and not layer.op.fused_activation_function


def _saving(observed: Observed, swish: Node) -> float:
    y = observed.seen[swish.output]
    return 2 * (observed.noise(swish.output, y.width) - observed.noise(swish.output, y.reach.sum(axis=0)))


def _unused_index(graph: Graph) -> int:
    return 1 + max(tensor.index for node in graph.nodes for tensor in (*node.inputs, *node.outputs) if tensor)
