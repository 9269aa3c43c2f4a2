"""Decomposing a hard-swish or a SiLU into a gate and a product, so that its channels can be equalized.

hard_swish(x) = (x / 6) * relu6(x + 3) and silu(x) = x * logistic(x). The first factor can take a gain for each channel,
as the whole cannot, if a 1x1 depthwise layer undoes that gain on the way to the second. That layer takes time, so only
the activations that cause much of the noise are decomposed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.quant.chains import find_chains
from litejit.quant.editing import Editor, private_producer
from litejit.quant.layers import Layer
from litejit.quant.observed import Observed

_LEAST_SHARE = 0.03  # of all the noise, which decomposing must be able to remove
_LEAST_NOISE = 1e-4  # 40 dB below the signal
_LOGISTIC_REACH = 7  # beyond this, an 8-bit logistic is flat


def silu(x: np.ndarray) -> np.ndarray:
    return x * ops.Logistic().real(x)


def silu_product(graph: Graph, x: Tensor) -> Node | None:
    """The MUL that makes x * logistic(x), if nothing else reads `x` or the logistic."""
    if len(graph.consumers[x]) != 2 or x in graph.outputs:
        return None
    gate, product = graph.consumers[x]
    if not isinstance(gate.op, ops.Logistic) or product.op != ops.Mul() or gate.output not in product.inputs:
        return None
    return product if private_producer(graph, gate.output) else None


def swishes(observed: Observed) -> dict[Node, Node]:
    """From each convolution that only a hard-swish or a SiLU reads, to the node that gives that activation's result."""
    graph, found = observed.graph, {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Convolution) and Layer.fits(node) and not node.op.fused_activation_function:
            readers = graph.consumers[node.output]
            hard = private_producer(graph, node.output) and isinstance(readers[0].op, ops.HardSwish)
            last = readers[0] if hard else silu_product(graph, node.output)
            if last and {node.output, last.output} <= observed.seen.keys():
                found[node] = last
    return found


def worth_decomposing(
    inputs: list[Tensor], decomposed: Graph, before: Mapping[Tensor, float], after: Mapping[Tensor, float]
) -> list[Tensor]:
    """Those of the activations' inputs whose decomposition removes enough noise.

    `before` and `after` have each tensor's noise with none of the activations decomposed, and with all.
    """
    least, chosen = max(_LEAST_SHARE * sum(after.values()), _LEAST_NOISE), []
    for chain in find_chains(decomposed):
        members = [x for x in inputs if x in chain.tensors]
        saving = sum(before[x] - after[x] for x in chain.tensors if x in before)
        chosen += members if saving > least * len(members) else []
    return chosen


def decompose_swishes(observed: Observed, inputs: list[Tensor]) -> Observed:
    graph, seen, sensitivity = observed.graph, dict(observed.seen), dict(observed.sensitivity)
    chosen = {layer: last for layer, last in swishes(observed).items() if layer.output in inputs}
    replaced = {reader for layer in chosen for reader in graph.consumers[layer.output]}
    editor = Editor(graph)
    for node in graph.nodes:
        if node not in chosen:
            editor.nodes += [] if node in replaced else [node]
            continue
        layer, x, y = Layer.of(node), node.output, chosen[node].output
        if isinstance(chosen[node].op, ops.HardSwish):
            editor.nodes.append(replace(layer, rows=layer.rows / 6, bias=layer.bias / 6).float_node())
            gate = _affine(editor, x, 6, 3, ops.Activation.RELU6)
            seen[gate] = seen[x].mapped(lambda values: np.clip(values + 3, 0, 6))
            seen[x] = seen[x].mapped(lambda values: np.maximum(values, -3) / 6)  # the gate is shut below -3
            sensitivity[gate], sensitivity[x] = sensitivity[y] * seen[x].power, 36 * sensitivity[x]
        else:
            editor.nodes.append(node)
            copy, gate = _affine(editor, x, 1, 0, ops.Activation.NONE), graph.consumers[x][0].output
            editor.apply(ops.Logistic(), copy, result=gate)
            seen[copy] = seen[x].mapped(lambda values: np.clip(values, -_LOGISTIC_REACH, _LOGISTIC_REACH))
            seen[x] = seen[x].mapped(lambda values: np.maximum(values, -_LOGISTIC_REACH))
            sensitivity[copy] = sensitivity[y] / 10  # x * logistic'(x) is about a third at most
        editor.apply(ops.Mul(), x, gate, result=y)
    return replace(observed, graph=editor.finish(), seen=seen, sensitivity=sensitivity)


def _affine(editor: Editor, x: Tensor, weight: float, bias: float, activation: ops.Activation) -> Tensor:
    """activation(weight * x + bias), as a layer that can take gains."""
    constants = np.full((1, 1, 1, x.shape[3]), weight, float), np.full(x.shape[3:], bias, float)
    op = ops.DepthwiseConv2D(fused_activation_function=activation)
    return editor.apply(op, x, *constants, result=editor.like(x, "gate"))
