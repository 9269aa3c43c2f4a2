"""Dense layers whose integer weights have a scale for each run along the depth, on a float input.

The weights are kept as bytes, and dequantized as they are loaded, so the results are those of the float layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import i8
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpiloguePlan
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.packed import SCALE_STEPS, PackedWeights
from litejit.delegate.cpu.kernels.matmul.packing import Packing
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.graph import Node, Tensor
from litejit.graph.sizes import ceil_div


def _scales(tensor: Tensor) -> tuple[int, np.ndarray]:
    """The length of a run, and the scales as [channels, runs]."""
    assert tensor.quant.blocks
    (_, run), scales, _ = tensor.quant.blocks.layout(tensor.shape)
    return run, np.broadcast_to(scales, (tensor.shape[0], tensor.shape[1] // run))


def _with_scales(weights: Weights) -> Weights:
    """With the bytes of each run's scale before it."""
    run, scales = _scales(weights.tensor)
    length = SCALE_STEPS + run

    def read(rows: np.ndarray, span: slice) -> np.ndarray:
        first, end = span.start // length, ceil_div(span.stop, length)
        heads = np.ascontiguousarray(scales[rows, first:end], "<f4")[..., None].view(np.int8)
        values = weights.read(rows, slice(first * run, end * run)).reshape(len(rows), -1, run)
        joined = np.concatenate([heads, values], 2).reshape(len(rows), -1)
        return joined[:, span.start - first * length : span.stop - first * length]

    return weights.derived("with scales", read, columns=scales.shape[1] * length)


def _pack(epilogue: EpiloguePlan, packing: Packing) -> PackedWeights:
    runs, (steps, stride) = packing.walk
    longer = replace(packing, walk=(runs, (SCALE_STEPS + steps, stride)))
    return epilogue.fold(longer, _with_scales(epilogue.layer.weights))


def plan(layer: Layer, post_ops: Sequence[Node], isa: Isa) -> LayerPlan:
    run, _ = _scales(layer.weights.tensor)
    return LayerPlan(layer, post_ops, replace(isa.float_dot, weights=i8), pack=_pack, scaled_run=run)
