"""Dynamic-range dense layers whose weights have a scale for each run along the depth.

Each run is summed in integers, and the runs are scaled and added up as floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from litejit.codegen.dsl import Ptr, Vec, f16, f32, i16, i32
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.dots import whole_dot
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpiloguePlan
from litejit.delegate.cpu.kernels.matmul.hybrid import Dequantize, quantized
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.packed import Scales
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.sum_formula import SumFormula
from litejit.delegate.cpu.kernels.matmul.weights import PIECE, Weights, boxes
from litejit.delegate.cpu.steps import Step
from litejit.delegate.formulas import maths
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen


@frozen
class DequantizeFloats(Dequantize):
    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, bias, totals, scale, zero = values
        if not self.centred:
            sums -= totals * zero.view(i32).to(f32)
        return maths.clamp(sums * scale + bias, *self.bounds)


def _scales(tensor: Tensor) -> tuple[int, np.ndarray]:
    """The length of a run, and the scales as [channels, runs]."""
    assert tensor.quant.blocks
    (_, run), scales, _ = tensor.quant.blocks.layout(tensor.shape)
    return run, np.broadcast_to(scales, (tensor.shape[0], tensor.shape[1] // run))


def _totals(weights: Weights) -> np.ndarray:
    """The sum of each row's real values."""
    (run, scales), totals = _scales(weights.tensor), np.zeros(weights.rows)
    for rows, runs in boxes(scales.shape, PIECE // run):
        values = weights.read(np.array(rows), slice(runs.start * run, runs.stop * run))
        sums = values.reshape(len(rows), -1, run).astype(np.float32) @ np.ones(run, np.float32)  # which is exact
        totals[rows] += (sums * scales[rows, runs.start : runs.stop].astype(np.float64)).sum(1)
    return totals


def prepare(layer: Layer, post_ops: Sequence[Node], context: Context) -> tuple[list[Step], LayerPlan]:
    run, scales = _scales(layer.weights.tensor)
    type = f16 if scales.dtype == np.float16 and context.isa.converts_halves else f32
    dot = whole_dot(layer, context.isa, run)
    steps, layer = quantized(layer, dot.inputs, context)

    def parameters() -> list[np.ndarray]:
        return [np.zeros(1, np.float32), layer.biases(np.float32), _totals(layer.weights)]

    sums = SumFormula(
        DequantizeFloats(dot.inputs is i16, layer.bounds), 2, parameters, ("blockwise", type), ranged=True
    )
    pack = partial(EpiloguePlan.fold, scales=scales.astype(type.dtype, copy=False))
    return steps, LayerPlan(layer, post_ops, dot, sums, pack, Scales(type, run))
