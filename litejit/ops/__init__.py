"""What each operator means, once: its options, shapes, integer parameters and NumPy reference."""

from litejit.ops import dtypes, fixed_point
from litejit.ops.base import OPERATORS, Context, Operator, Unknown, evaluate, operator
from litejit.ops.checks import MAX_RANK, MAX_TENSOR_BYTES, check_size
from litejit.ops.convolution import (
    Conv2D,
    Convolution,
    Convolution2DTransposeBias,
    DepthwiseConv2D,
    TransposeConv,
    Transposed,
)
from litejit.ops.fixed_point import Multiplier
from litejit.ops.fused import Activation, Fused
from litejit.ops.matmul import BatchMatmul, FullyConnected
from litejit.ops.stored import Bounds, dequantize, quantize
from litejit.ops.weighted import Weighted
from litejit.ops.windows import Padding, Window

__all__ = [
    "MAX_RANK",
    "MAX_TENSOR_BYTES",
    "OPERATORS",
    "Activation",
    "BatchMatmul",
    "Bounds",
    "Context",
    "Conv2D",
    "Convolution",
    "Convolution2DTransposeBias",
    "DepthwiseConv2D",
    "FullyConnected",
    "Fused",
    "Multiplier",
    "Operator",
    "Padding",
    "TransposeConv",
    "Transposed",
    "Unknown",
    "Weighted",
    "Window",
    "check_size",
    "dequantize",
    "dtypes",
    "evaluate",
    "fixed_point",
    "operator",
    "quantize",
]
