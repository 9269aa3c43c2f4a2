"""Arrays that start on a cache line, so that no whole vector in them straddles two."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

import numpy as np

from litejit.graph import STRING, Shape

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


def with_spare_line(data: np.ndarray) -> np.ndarray:
    """Bytes that start on a cache line, with a line after them. An array that was allocated here has both already."""
    memory = data.base
    if isinstance(memory, np.ndarray) and (memory.dtype, memory.shape) == (np.uint8, (data.size + 2 * LINE,)):
        start = address(data) - address(memory)
        if start == -address(memory) % LINE:
            return memory[start : start + data.size + LINE]
    spared = zeros((data.size + LINE,), data.dtype)
    spared[: data.size] = data
    return spared


def _allocate(make: Callable[..., np.ndarray], shape: Shape, dtype: np.dtype) -> np.ndarray:
    if dtype == STRING:
        return np.full(shape, b"", STRING)
    memory = make(math.prod(shape) * dtype.itemsize + 2 * LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % LINE)
