"""Float weights that float16 holds exactly, kept so where reading them takes longer than multiplying by them.

Files with float16 weights have such values. They are widened as they are loaded, so the results do not change.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import Vec, f16, f32, fma
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.layer import Layer

MOST_PIXELS = 8  # with more, one core's arithmetic is slower than its reading from the shared cache
LEAST_WEIGHTS = 4096


def _widening(accumulator: Vec, a: Vec, b: Vec) -> Vec:
    return fma(a.to(f32), b.to(f32), accumulator)


def _fits_float16(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16) == values


def float_dot(layer: Layer, isa: Isa) -> Dot:
    if layer.pixels > MOST_PIXELS or layer.weights.size < LEAST_WEIGHTS or layer.groups > 1 or not isa.converts_halves:
        return isa.float_dot
    if not layer.weights.all(_fits_float16):
        return isa.float_dot
    return replace(isa.float_dot, weights=f16, accumulate=_widening, temporaries=1)
