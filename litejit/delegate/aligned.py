"""Arrays that start on a cache line, so that no whole vector in them straddles two."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from litejit.delegate.plan import LINE
from litejit.graph import Shape


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return _allocate(np.empty, shape, dtype)


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return _allocate(np.zeros, shape, dtype)


def copy(array: np.ndarray) -> np.ndarray:
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def _allocate(make: Callable[..., np.ndarray], shape: Shape, dtype: np.dtype) -> np.ndarray:
    memory = make(math.prod(shape) * dtype.itemsize + LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % LINE)
