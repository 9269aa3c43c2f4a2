"""Float weights that float16 holds exactly, kept so in layers that may have few rows, and so wait on memory.

Files with float16 weights have such values. They are widened as they are loaded, so the results do not change.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import f16
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.layer import FEW_PIXELS, Layer

LEAST_WEIGHTS = 4096


def _fits_float16(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16) == values


def float_dot(layer: Layer, isa: Isa) -> Dot:
    few_rows = layer.serves_any_rows or layer.pixels <= FEW_PIXELS
    pays = few_rows and layer.weights.size >= LEAST_WEIGHTS and layer.groups == 1 and isa.converts_halves
    return replace(isa.float_dot, weights=f16) if pays and layer.weights.all(_fits_float16) else isa.float_dot
