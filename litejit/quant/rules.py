"""TFLite's quantization specification: which operators have an integer form, and what it demands of their scales."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from litejit.graph import Graph, Node, Quantization, Tensor
from litejit.ops.dtypes import FLOAT32, INT8, INT16, UINT8
from litejit.quant.layers import Layer
from litejit.quant.scales import Range

# These move or compare stored values, so all their operands and results have one scale.
SHARING = frozenset(
    {
        *("AVERAGE_POOL_2D", "MAX_POOL_2D", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"),
        *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "PAD", "PADV2", "MIRROR_PAD", "TILE"),
        *("CONCATENATION", "PACK", "UNPACK", "SPLIT", "SPLIT_V", "SLICE", "STRIDED_SLICE", "GATHER"),
        *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
        *("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
    }
)

# The span of 256 steps that these operators' results must have.
FIXED = {"SOFTMAX": Range(0, 1), "LOGISTIC": Range(0, 1), "TANH": Range(-1, 1), "L2_NORMALIZATION": Range(-1, 1)}

WEIGHTED = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"})

_COMMON = {*WEIGHTED, *SHARING, *FIXED, "ADD", "SUB", "MUL", "MEAN", "RELU", "RELU6", "LEAKY_RELU", "ARG_MAX"}
_BYTES = {*_COMMON, "HARD_SWISH", "PRELU", "RELU_N1_TO_1"}
_FORMS = {
    UINT8: _BYTES,
    INT8: {*_BYTES, "BATCH_MATMUL", "SQUARED_DIFFERENCE", "SUM", "ABS", "ELU", "GELU"},
    INT16: {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "MUL", "MEAN", "RELU", "RELU6"},
}


def reals(tensors: tuple[Tensor | None, ...]) -> list[Tensor]:
    """The float tensors among a node's inputs or outputs."""
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype == FLOAT32]


def has_form(node: Node, dtype: np.dtype) -> bool:
    """Whether a float node can run on integers of this type."""
    tensors = reals(node.inputs + node.outputs)
    if node.op.name not in _FORMS[dtype] or not reals(node.inputs) or any(tensor.variable for tensor in tensors):
        return False
    if node.op.name in WEIGHTED and not Layer.fits(node):
        return False
    return all(np.isfinite(tensor.value).all() for tensor in tensors if tensor.constant)


def whole_numbers(graph: Graph) -> set[Tensor]:
    """The float tensors that are only on their way to becoming integers, as the words fed to a Keras embedding are."""
    found: set[Tensor] = set()
    for node in reversed(graph.nodes):
        cast = node.op.name == "CAST" and node.output.dtype.kind in "iu"
        if cast or (node.op.name in SHARING and not found.isdisjoint(node.outputs)):
            found.update(reals(node.inputs))
    return found


def fixed_quantization(node: Node, dtype: np.dtype) -> Quantization:
    low, high = FIXED[node.op.name]
    scale = (high - low) / 256
    return Quantization.of(scale, np.iinfo(dtype).min + round(-low / scale))


def scale_groups(graph: Graph, dtypes: Mapping[Node, np.dtype]) -> dict[Tensor, list[Tensor]]:
    """For each tensor that must share its scale, all those that have it."""
    groups: dict[Tensor, list[Tensor]] = {}
    for node in graph.nodes:
        if node in dtypes and node.op.name in SHARING:
            members = [groups.setdefault(tensor, [tensor]) for tensor in reals(node.inputs + node.outputs)]
            largest = max(members, key=len)
            for tensor in [tensor for group in members for tensor in group if group is not largest]:
                if groups[tensor] is not largest:
                    groups[tensor] = largest
                    largest.append(tensor)
    return groups
