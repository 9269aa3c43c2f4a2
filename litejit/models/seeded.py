"""Random weights that behave as trained ones do: every layer uses its range, and the logits follow the input."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.models.names import Variant
from litejit.models.network import Slot, assemble
from litejit.quant.layers import Layer
from litejit.quant.scales import Range

_PROBE_SIZE = 224  # the statistics of larger pictures are the same, and only take longer
_SPREAD = 1.5  # of each layer's output: ReLU6 then clamps a few values, and hard-swish works on its curve
_HEADROOM = 1.25  # for the layers after a pooling, of which the probe shows only a few values

Values = dict[Tensor, np.ndarray]


def seeded(variant: Variant) -> tuple[Graph, dict[Tensor, Range]]:
    """A float graph for pictures in [-1, 1], and the range of each of its tensors."""
    rng = np.random.default_rng(0)

    def draw(slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        # A positive mean keeps most units active. With half of them off, a deep random network amplifies rounding.
        return rng.standard_normal(slot.shape, np.float32), rng.normal(0.75 if slot.norm else 0, 0.5, slot.shape[0])

    graph = assemble(variant, draw)
    pictures = _pictures(rng, min(variant.size, _PROBE_SIZE))
    values = {graph.inputs[0]: pictures}
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted):
            node, result = _normalized(node, values)
        else:
            result = _evaluate(node, values)
        values[node.output] = result
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), tensors=()), {tensor: _range(x) for tensor, x in values.items()}


def _pictures(rng: np.random.Generator, size: int) -> np.ndarray:
    """White noise, as benchmarks feed, then small and large patches of colour, as photos have."""
    patches = [
        rng.uniform(-1, 1, (size, size, 3)).repeat(side, 0)[:size].repeat(side, 1)[:, :size] for side in (1, 4, 16)
    ]
    return np.array(patches, np.float32)


def _evaluate(node: Node, values: Values) -> np.ndarray:
    """The node's result on the probe, whose shape is not the graph's."""
    arrays = [tensor.value if tensor.constant else values[tensor] for tensor in filter(None, node.inputs)]
    inputs = (replace(node.input(position), shape=x.shape) for position, x in enumerate(arrays))
    node = replace(node, inputs=tuple(inputs))
    node = replace(node, outputs=(replace(node.output, shape=node.op.infer(node)[0]),))
    return ops.evaluate(node, arrays)[0]


def _normalized(node: Node, values: Values) -> tuple[Node, np.ndarray]:
    """The layer with a batch norm over the probe folded in, and its result. The drawn bias becomes the mean."""
    layer = Layer.of(node)
    linear = replace(node, op=replace(node.op, fused_activation_function=ops.Activation.NONE))
    sums = _evaluate(linear, values) - layer.bias
    rows = sums.reshape(-1, sums.shape[-1])
    # Pooled values differ little between pictures. Removing all that they share would magnify their rounding.
    centre = rows.mean(axis=0) * (0.75 if _pooled(sums) else 1)
    gain = _SPREAD / (rows - centre).std()
    layer = replace(layer, rows=layer.rows * gain, bias=layer.bias - centre * gain)
    return layer.float_node(), node.op.clamp(node, sums * gain + layer.bias)


def _pooled(x: np.ndarray) -> bool:
    return x.size == len(x) * x.shape[-1]


def _range(x: np.ndarray) -> Range:
    return Range.of(x * _HEADROOM if _pooled(x) else x)
