"""Half precision: `Gemm` on the CPU's 16-bit floats. Tensors, biases and epilogues stay float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from litejit.codegen.dsl import Ptr, Vec, bf16, f16, f32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import SumFormula
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.expression import Formula
from litejit.graph import Node
from litejit.ops.quantization import Bounds


def applies(layer: Layer) -> bool:
    """An odd depth, which every depthwise layer has, would pair a weight of zero with an input that may be NaN."""
    return not layer.is_8_bit and layer.group_depth % 2 == 0


@dataclass(frozen=True)
class AddHalves(Formula):
    """Each lane holds two float16 sums, of the even and of the odd plans."""

    bounds: Bounds

    cost = 5

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, bias = values[0].view(f16), values[1]
        even, odd = (isa.convert(sums.shuffle(range(first, len(sums), 2)), f32) for first in (0, 1))
        return maths.clamp(even + odd + bias, *self.bounds)


def plan(layer: Layer, post_ops: Sequence[Node], dot: Dot) -> LayerPlan:
    if dot.inputs is bf16:
        bits = layer.weights.mapped("bfloat16", lambda values: values.astype(ml_dtypes.bfloat16).view(np.uint16))
        return LayerPlan(replace(layer, weights=bits), post_ops, dot)
    sums = SumFormula(AddHalves(layer.bounds), 1, lambda: [np.zeros(1, np.int32), layer.biases(np.float32)], "halves")
    return LayerPlan(layer, post_ops, dot, sums)
