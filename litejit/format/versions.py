"""The version that a file declares for an operator: the first in which TFLite had all that the node uses."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from litejit.graph import Node

# Well past any operator's version today. The reader judges a node by its types and options, not by this number.
MAX_VERSION = 32

_INT8_THEN_INT16 = (
    *("ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "LOGISTIC", "MAX_POOL_2D", "MEAN", "MIRROR_PAD"),
    *("PACK", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RELU6", "SOFTMAX", "SPLIT_V", "TANH"),
)
_INT8_ONLY = (
    *("ARG_MAX", "ARG_MIN", "BATCH_TO_SPACE_ND", "DEPTH_TO_SPACE", "EQUAL", "GELU", "GREATER", "GREATER_EQUAL"),
    *("L2_NORMALIZATION", "LESS", "LESS_EQUAL", "LOG_SOFTMAX", "NOT_EQUAL", "REDUCE_PROD", "RESIZE_BILINEAR"),
    *("RSQRT", "SELECT", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH", "SQUARED_DIFFERENCE", "SUM", "TOPK_V2"),
    "TRANSPOSE_CONV",
)

# By the type of the operator's main input.
_BY_TYPE: dict[str, dict[str, int]] = {
    **{name: {"int8": 2, "int16": 3} for name in _INT8_THEN_INT16},
    **{name: {"int8": 2} for name in _INT8_ONLY},
    "ABS": {"int8": 2, "uint8": 2, "int16": 3, "int32": 5},
    "ADD": {"int8": 2, "int16": 3, "int64": 4},
    "BROADCAST_TO": {"int8": 3, "int16": 3},
    "CONV_2D": {"int8": 3, "int16": 4},
    "DEPTHWISE_CONV_2D": {"int8": 3, "int16": 5},
    "DEQUANTIZE": {"int8": 2, "int16": 3, "float16": 3},
    "EXP": {"int8": 2, "int16": 2},
    "FILL": {"bool": 2, "int8": 3, "int16": 3},
    "FLOOR_DIV": {"float32": 2, "int8": 3, "int16": 3},
    "FULLY_CONNECTED": {"int8": 4, "int16": 7},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4},
    "GATHER_ND": {"int16": 3},
    "LEAKY_RELU": {"int16": 2},
    "MAXIMUM": {"int8": 2, "int16": 4},
    "MINIMUM": {"int8": 2, "int16": 4},
    "MUL": {"int8": 2, "int16": 4, "int64": 5},
    "RESIZE_NEAREST_NEIGHBOR": {"int8": 2, "int16": 4},
    "SLICE": {"int8": 2, "int16": 4},
    "SPLIT": {"int8": 2, "int32": 3, "int16": 4},
    "STRIDED_SLICE": {"int8": 2, "bool": 3},
    "SUB": {"int8": 2, "int64": 4, "int16": 5},
    "TILE": {"int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
    "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
}
_MAIN_INPUT = {"FILL": 1, "SELECT": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}

# By an option that is not 0.
_BY_OPTION = {
    "BATCH_MATMUL": {"asymmetric_quantize_inputs": 4},
    "FULLY_CONNECTED": {"keep_num_dims": 5, "asymmetric_quantize_inputs": 9},
    "GATHER": {"batch_dims": 5},
    "RESIZE_BILINEAR": {"half_pixel_centers": 3},
    "RESIZE_NEAREST_NEIGHBOR": {"half_pixel_centers": 3, "align_corners": 3},
    "STRIDED_SLICE": {"ellipsis_mask": 6, "new_axis_mask": 6, "offset": 8},
    "TRANSPOSE_CONV": {"fused_activation_function": 4},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"asymmetric_quantize_inputs": 3},
}

_ABOVE_RANK_4 = {
    **{"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3},
    **{"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4},
}

# Float inputs with 8-bit weights that have one scale, and one per channel.
_HYBRID = {"CONV_2D": (2, 5), "DEPTHWISE_CONV_2D": (4, 6), "FULLY_CONNECTED": (3, 12)}


def version(node: Node) -> int:
    return max(_needs(node), default=1)


def _needs(node: Node) -> Iterator[int]:
    name = node.op.name
    x, weights = node.optional(_MAIN_INPUT.get(name, 0)), node.optional(1)
    if x is None or not node.outputs:
        return
    yield _BY_TYPE.get(name, {}).get(x.dtype.name, 1)
    yield from (needed for option, needed in _BY_OPTION.get(name, {}).items() if getattr(node.op, option, 0))
    if name in _ABOVE_RANK_4 and any(len(tensor.shape) > 4 for tensor in (x, node.output)):
        yield _ABOVE_RANK_4[name]
    if name in _HYBRID and x.dtype == np.float32 and weights and weights.quantization:
        yield _HYBRID[name][weights.quantization.per_channel]

    match name:
        case "CONV_2D" if weights and x.shape[-1:] != weights.shape[-1:]:  # grouped
            yield 6
        case "DEPTHWISE_CONV_2D" if any(getattr(node.op, f"dilation_{axis}_factor") != 1 for axis in "hw"):
            yield 2
        case "FULLY_CONNECTED" if len(node.inputs) == 2:
            yield 6
        case "TRANSPOSE_CONV" if node.optional(3):
            yield 3
        case "MUL" if weights and x.quantization and weights.quantization and node.output.quantization:
            yield 3 if x.quant.scale * weights.quant.scale >= node.output.quant.scale else 1
        case "QUANTIZE" if node.output.quantization:
            yield 3 if node.output.quant.per_channel else 2 if node.output.dtype == np.int16 else 1
        case "DEQUANTIZE" if x.quantization and x.quantization.per_channel:
            yield 5
        case "BROADCAST_TO":  # version 1 was withdrawn
            yield 2
        case "BATCH_TO_SPACE_ND" | "SPACE_TO_BATCH_ND" if len(x.shape) != 4:
            yield 3
        case "UNIDIRECTIONAL_SEQUENCE_LSTM" if x.dtype == np.float32 and (gate := node.optional(2)):
            yield 2 if gate.quantization else 1
