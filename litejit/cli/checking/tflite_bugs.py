"""The known reasons for TFLite's reference kernels to differ from litejit. docs/exactness.md lists the same."""

from __future__ import annotations

import math

import numpy as np

from litejit.cli.checking.nodes import Mismatch, Values
from litejit.graph import Node
from litejit.ops.tolerances import errors, is_float, is_hybrid

# LiteRT and newer TensorFlows round once, or derive their multipliers in float64.
_DRIFTED = {"FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "MUL", "DIV", "ABS"}
_DRIFTED |= {"PRELU", "LEAKY_RELU", "RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"}
_NEED_SCALES = {"ADD", "SUB", "MUL", "DIV", "SUM", "MEAN", "RELU", "PRELU", "NOT_EQUAL"}


def known_bug(package: str, node: Node, values: Values, mismatch: Mismatch) -> str | None:
    """What `package` is known to do that would explain this mismatch."""
    if mismatch.found.shape != mismatch.wanted.shape or not node.optional(node.op.data_input):
        return None
    old, name, x, y = package == "tflite_runtime", node.op.name, node.input(node.op.data_input), mismatch.tensor
    ours, theirs = mismatch.found[mismatch.wrong], mismatch.wanted[mismatch.wrong]
    if is_float(y.dtype) and not np.isfinite(ours).any():
        return "turn an infinity or a NaN into a finite value"
    if not old and y.quantization and name in _DRIFTED and errors(ours, theirs).max() <= 1:
        return "round differently from tflite_runtime 2.14"
    if is_hybrid(node) and mismatch.wrong.mean() < 0.1:
        return "quantize a dynamic-range layer's inputs more coarsely"
    if x.dtype.kind in "iu" and x.dtype.itemsize <= 2 and not x.quantization and name in _NEED_SCALES:
        return "give arbitrary values for narrow integers with no scale"
    if (
        y.quantization
        and np.isin(ours, y.limits).all()
        and _multiplier(node) >= (2**14 if x.dtype == np.int16 else 2**30)
    ):
        return "overflow a shift at so large a multiplier"
    match name:
        case "SOFTMAX" if y.quantization and y.dtype.itemsize == 1 and mismatch.found.shape[-1] >= 512:
            return "overflow where a row's exponentials sum to 512 or more"
        case "LOG_SOFTMAX" if y.quantization and mismatch.found.shape[-1] >= 4096:
            return "overflow where a row's exponentials sum to 4,096 or more"
        case "QUANTIZE" | "EXP" if y.quantization and (ours == y.limits[1]).all() and (theirs == y.limits[0]).all():
            return "give the lowest value for a huge one"
        case "CAST" if is_float(x.dtype) and y.dtype.kind in "iu" and x in values:
            given = values[x][mismatch.wrong]
            fits = (given >= y.limits[0]) & (given < y.limits[1])
            return None if fits.any() else "give an arbitrary integer for a float that does not fit"
        case "DIV" if y.quantization:
            return "overflow where a quantized quotient is near zero, or the divisor is zero"
        case "BATCH_MATMUL" if y.quantization and _per_channel(node):
            return "give only the zero point where each column has a scale"
        case "FULLY_CONNECTED" | "TRANSPOSE_CONV" if x.dtype == np.int16 and not _has_bias(node):
            return "wrap int16 sums at 32 bits where there is no bias"
        case "FULLY_CONNECTED" if not node.input(1).size:
            return "leave out the bias of a layer with no weights"
        case "GELU" if y.dtype == np.int16 and y.quant.zero_point:
            return "leave out an int16 output's zero point"
        case "PRELU" if node.input(1).dtype == np.int16:
            return "read int16 slopes as int8"
        case "REDUCE_PROD" if y.quantization and x in values and not values[x].size:
            return "leave a quantized product of no values uninitialized"
        case "STRIDED_SLICE" if node.op.offset:
            return "leave part of the output unwritten where `offset` runs past the end"
        case "LOCAL_RESPONSE_NORMALIZATION":
            return "leave the last channel out of each window"
        case "odml.scaled_dot_product_attention":
            return "be wrong unless the keys have one head"
        case "EQUAL" | "LESS" | "GREATER_EQUAL" if not old and x.dtype == np.int16:
            return "look at the scales, as tflite_runtime 2.14 does not"
        case "SCATTER_ND" if not old and y.quantization and y.quant.zero_point:
            return "look at the zero point, as tflite_runtime 2.14 does not"
        case "LSTM" if not old and x.dtype == np.uint8:
            return "round differently from tflite_runtime 2.14"
        case "BATCH_MATMUL" if x.dtype == np.int16 and (node.op.adj_x or np.isin(ours, y.limits).all()):
            return "be wrong in int16 with adj_x, or where a sum passes 32 bits"
        case "SUM" if old and x.dtype == np.int8:
            return "give arbitrary values for an int8 sum"
        case "FULLY_CONNECTED" if old and _per_channel(node) and (node.op.keep_num_dims or is_float(x.dtype)):
            return "misuse per-channel scales with keep_num_dims or a float input"
        case "LSTM" | "UNIDIRECTIONAL_SEQUENCE_LSTM" if x.quantization and node.optional(9) and node.optional(16):
            return "read an integer LSTM's peepholes at the projection's width"
        case "TFLite_Detection_PostProcess" if not ours.any():
            return "leave the unused detections uninitialized"
        case "TFLite_Detection_PostProcess" if not old and node.op.use_regular_nms:
            return "order equal scores differently from tflite_runtime 2.14"
        case "ARG_MAX" | "ARG_MIN" if not old and x in values and (values[x] != values[x]).any():
            return "treat NaN differently from tflite_runtime 2.14"
    return None


def _multiplier(node: Node) -> float:
    """The largest by which a product of the first two inputs is rescaled."""
    scales = [float(x.quant.scales.max()) for x in node.inputs[:2] if x and x.quantization]
    return math.prod(scales) / float(node.output.quant.scale) if node.output.quantization else 0


def _has_bias(node: Node) -> bool:
    return node.optional(3 if node.op.name == "TRANSPOSE_CONV" else 2) is not None


def _per_channel(node: Node) -> bool:
    quantization = node.input(1).quantization
    return quantization is not None and quantization.per_channel
