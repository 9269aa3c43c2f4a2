"""What the operators' traits demand of a graph's scales, by TFLite's quantization specification."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Quantization, Tensor
from litejit.ops.dtypes import FLOAT32, INT8, INT16
from litejit.quant.layers import Layer, embedding_table


def reals(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    """The float tensors among a node's inputs or outputs."""
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype == FLOAT32]


def has_form(node: Node, dtype: np.dtype, portable: bool = True) -> bool:
    """Whether a float node can run on integers of this type: in LiteRT, and if `portable` in tflite-runtime too."""
    if portable and dtype in node.op.only_in_litert:
        return False
    tensors = reals(node.inputs + node.outputs)
    if dtype not in node.op.quantizes_to or not reals(node.inputs) or any(tensor.variable for tensor in tensors):
        return False
    if isinstance(node.op, ops.Weighted) and not Layer.fits(node):
        return False
    return all(np.isfinite(tensor.value).all() for tensor in tensors if tensor.constant)


def hybrid_weights(node: Node) -> Tensor | None:
    """The constant that is worth storing as integers while the node's other tensors stay float.

    A depthwise layer has few weights, and LiteRT would round its input to 8 bits with one scale for a whole image.
    """
    if isinstance(node.op, ops.Weighted):
        worth = Layer.fits(node) and INT8 in node.op.quantizes_to and not isinstance(node.op, ops.DepthwiseConv2D)
        weights = node.input(1) if worth and node.input(node.op.data_input).dtype == FLOAT32 else None
    elif isinstance(node.op, ops.BatchMatmul):
        weights = node.input(1) if node.input(1).constant and node.input(1).dtype == FLOAT32 else None
    else:
        weights = embedding_table(node)
    return weights if weights and weights.size and np.isfinite(weights.value).all() else None


def is_product(node: Node) -> bool:
    """Whether it multiplies matrices, which is where integers gain time."""
    return isinstance(node.op, ops.Weighted | ops.BatchMatmul) and not isinstance(node.op, ops.DepthwiseConv2D)


def whole_numbers(graph: Graph) -> set[Tensor]:
    """The float tensors that are only on their way to becoming integers, as the words fed to a Keras embedding are."""
    found: set[Tensor] = set()
    for node in reversed(graph.nodes):
        cast = isinstance(node.op, ops.Cast) and node.output.dtype.kind in "iu"
        if cast or (node.op.shares_scale and not found.isdisjoint(node.outputs)):
            found.update(reals(node.inputs))
    return found


def fixed_quantization(node: Node, dtype: np.dtype) -> Quantization:
    if dtype == INT16:
        return Quantization.of(2.0**-15)
    low, high = node.op.output_range
    scale = (high - low) / 256
    return Quantization.of(scale, np.iinfo(dtype).min + round(-low / scale))


def scale_groups(graph: Graph, dtypes: Mapping[Node, np.dtype]) -> dict[Tensor, list[Tensor]]:
    """For each tensor that must share its scale, all those that have it."""
    groups: dict[Tensor, list[Tensor]] = {}
    for node in graph.nodes:
        if node in dtypes and node.op.shares_scale:
            members = [groups.setdefault(tensor, [tensor]) for tensor in reals(node.inputs + node.outputs)]
            largest = max(members, key=len)
            for tensor in [tensor for group in members for tensor in group if group is not largest]:
                if groups[tensor] is not largest:
                    groups[tensor] = largest
                    largest.append(tensor)
    return groups
