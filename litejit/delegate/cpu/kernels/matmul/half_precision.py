"""Half precision: products of the CPU's 16-bit floats. Biases and epilogues stay float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from litejit.codegen.dsl import Ptr, Vec, bf16, f16, f32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import SumFormula
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.expression import Formula
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.quantization import Bounds

MOST_BALANCED = 64  # weights of an output channel


def applies(layer: Layer, dot: Dot) -> bool:
    """An odd depth, which every depthwise layer has, leaves half a pair, which the kernels mask only in bfloat16."""
    return not layer.is_8_bit and (layer.group_depth % 2 == 0 or dot.inputs is bf16)


@frozen
class AddHalves(Formula):
    """Each lane holds two float16 sums, of the even and of the odd products."""

    bounds: Bounds

    cost = 5

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, bias = values[0].view(f16), values[1]
        even, odd = (isa.convert(sums.shuffle(range(first, len(sums), 2)), f32) for first in (0, 1))
        return maths.clamp(even + odd + bias, *self.bounds)


def _bfloats(weights: Weights) -> Weights:
    return weights.mapped("bfloat16", lambda values: values.astype(ml_dtypes.bfloat16).view(np.uint16))


def _balanced_bfloats(weights: Weights) -> Weights:
    """From the largest weight of a row to the least, each takes on the error of those before it. Zeros stay.

    A window's inputs are much alike, so most of its error would come from that of its weights' total.
    """

    def read(rows: np.ndarray, span: slice) -> np.ndarray:
        values = weights.read(rows, slice(0, weights.columns)).astype(np.float32)
        rounded, lines, error = np.empty(values.shape, ml_dtypes.bfloat16), np.arange(len(rows)), np.float32(0)
        for places in np.argsort(-abs(values), 1, kind="stable").T:
            own = values[lines, places]
            rounded[lines, places] = wanted = own + error * (own != 0)
            error = np.nan_to_num(wanted - rounded[lines, places].astype(np.float32), posinf=0, neginf=0)
        return rounded[:, span].view(np.uint16)

    return weights.derived("balanced bfloat16", read)


def plan(layer: Layer, post_ops: Sequence[Node], dot: Dot) -> LayerPlan:
    if dot.inputs is bf16:
        balanced = not layer.pointwise and layer.weights.columns <= MOST_BALANCED
        bits = (_balanced_bfloats if balanced else _bfloats)(layer.weights)
        return LayerPlan(replace(layer, weights=bits), post_ops, dot)
    sums = SumFormula(AddHalves(layer.bounds), 1, lambda: [np.zeros(1, np.int32), layer.biases(np.float32)], "halves")
    return LayerPlan(layer, post_ops, dot, sums)
