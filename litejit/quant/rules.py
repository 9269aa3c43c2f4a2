"""What the operators' traits demand of a graph's scales, by TFLite's quantization specification."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Quantization, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.layers import Layer


def reals(tensors: tuple[Tensor | None, ...]) -> list[Tensor]:
    """The float tensors among a node's inputs or outputs."""
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype == FLOAT32]


def has_form(node: Node, dtype: np.dtype) -> bool:
    """Whether a float node can run on integers of this type."""
    tensors = reals(node.inputs + node.outputs)
    if dtype not in node.op.quantizes_to or not reals(node.inputs) or any(tensor.variable for tensor in tensors):
        return False
    if isinstance(node.op, ops.Weighted) and not Layer.fits(node):
        return False
    return all(np.isfinite(tensor.value).all() for tensor in tensors if tensor.constant)


def whole_numbers(graph: Graph) -> set[Tensor]:
    """The float tensors that are only on their way to becoming integers, as the words fed to a Keras embedding are."""
    found: set[Tensor] = set()
    for node in reversed(graph.nodes):
        cast = isinstance(node.op, ops.Cast) and node.output.dtype.kind in "iu"
        if cast or (node.op.shares_scale and not found.isdisjoint(node.outputs)):
            found.update(reals(node.inputs))
    return found


def fixed_quantization(node: Node, dtype: np.dtype) -> Quantization:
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
