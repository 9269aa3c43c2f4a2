"""The lookup tables through which TFLite applies real functions to quantized values."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache

import numpy as np

from litejit.ops.dtypes import FLOAT32, INT64
from litejit.ops.fixed_point import round_away, saturate

Function = Callable[[np.ndarray], np.ndarray]
Grid = tuple[np.floating, int]  # a scale, whose type is the precision to work in, and a zero point
STEPS = 512
TABLE_WORK = 2**19  # what filling a table from the C library adds to `Operator.work`


@cache
def c_function(name: str) -> Function:
    """A float function of the C library. TFLite fills its tables from these, and NumPy's differ in the last bit."""
    function = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)[name]
    function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
    return np.vectorize(function, otypes=[FLOAT32])


def sample(function: Function, source: Grid, result: Grid) -> np.ndarray:
    """513 int16 samples of a function, each nudged so that interpolation errs equally at the ends and the middle."""
    real = type(source[0])
    ends = np.array([-(2**15), 2**15 - 1], real)
    (low, high), (bottom, top) = (ends - source[1]) * source[0], (ends - result[1]) * result[0]
    step, gain = (high - low) / real(STEPS), real(2**16) / (top - bottom)
    points = np.append(low + np.arange(STEPS, dtype=real) * step, high)
    values = function(points) * gain
    samples = round_away(values)
    middles = round_away(function(points[:-1] + step / real(2)) * gain)
    samples[:-1] -= round_away((round_away((values[1:] + samples[:-1]) / 2) - middles) / 2)
    # Where the function overflows, the nudge is NaN and the plain sample stands.
    return saturate(np.nan_to_num(np.where(np.isnan(samples), values, samples)) + result[1], 16).astype(INT64)


def interpolate(samples: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Look int16 values up in the result of `sample`."""
    index = STEPS // 2 + (x >> 7)
    return samples[index] + (((samples[index + 1] - samples[index]) * (x & 127) + 64) >> 7)
