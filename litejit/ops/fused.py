"""Fused activations, which are clamps of an operator's result."""

from __future__ import annotations

import math
from dataclasses import field
from enum import IntEnum
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.base import Operator
from litejit.ops.dtypes import QUANTIZED, limits
from litejit.ops.quantization import Bounds, quantize


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


RANGES: dict[Activation, Bounds] = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0.0, math.inf),
    Activation.RELU_N1_TO_1: (-1.0, 1.0),
    Activation.RELU6: (0.0, 6.0),
}


def is_quantized(*tensors: Tensor | None) -> bool:
    """Whether any of them is of a quantized type and has a scale. Without one, such a type holds plain integers."""
    return any(x is not None and x.dtype in QUANTIZED and x.quantization is not None for x in tensors)


def stored_bounds(real: Bounds, tensor: Tensor) -> Bounds:
    """A range of real numbers in the terms of what `tensor` stores."""
    if tensor.dtype.kind not in "iu":
        return real
    if is_quantized(tensor):
        with np.errstate(over="ignore"):
            low, high = quantize(np.array(real), tensor).tolist()
        return low, high
    low, high = limits(tensor.dtype)
    return int(max(real[0], low)), int(min(real[1], high))


@frozen
class Fused(Operator):
    """An operator with a fused activation."""

    ignores_other_activations: ClassVar[bool] = False  # TFLite's kernel treats TANH and SIGN_BIT as NONE
    fused_activation_function: Activation = field(default=Activation.NONE, kw_only=True)

    def check_inputs(self, node: Node) -> None:
        super().check_inputs(node)
        if self.fused_activation_function not in RANGES and not self.ignores_other_activations:
            name = Activation(self.fused_activation_function).name
            raise ValueError(f"the fused activation {name} is not supported; apply it as an operator of its own")

    def bounds(self, node: Node) -> Bounds:
        """The least and greatest output: stored integers, or floats with infinities."""
        return stored_bounds(RANGES.get(self.fused_activation_function, RANGES[Activation.NONE]), node.output)

    def clamp(self, node: Node, y: np.ndarray) -> np.ndarray:
        return np.clip(y, *self.bounds(node))
