"""Arrays that start on a cache line, so that no whole vector in them straddles two."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

import numpy as np

from litejit.graph import Shape

LINE = 64  # bytes in a cache line: buffers start on one, and those in the arena have a spare one after them


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return _allocate(np.empty, shape, dtype)


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return _allocate(np.zeros, shape, dtype)


def copy(array: np.ndarray) -> np.ndarray:
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def address(array: np.ndarray) -> int:
    """Of a contiguous array. NumPy's own way takes four times as long, but is the only one for a read-only array."""
    if array.flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def _allocate(make: Callable[..., np.ndarray], shape: Shape, dtype: np.dtype) -> np.ndarray:
    memory = make(math.prod(shape) * dtype.itemsize + LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % LINE)
