"""Arrays that start on a cache line, so that no whole vector in them straddles two."""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from litejit.graph import STRING, Shape

LINE = 64  # bytes in a cache line: buffers start on one, and those in the arena have a spare one after them

_MAPPED = range(1 << 16, 1 << 20)  # bytes; few arrays are larger, and the C library may map those by itself
_BYTE = np.dtype(np.uint8)
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return _allocate(np.empty, shape, dtype)


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    return _allocate(np.zeros, shape, dtype)


def passing_zeros(size: int) -> np.ndarray:
    """Bytes whose memory goes back to the system as soon as they are freed, where a heap would keep it."""
    if size not in _MAPPED:
        return zeros((size,), _BYTE)
    return _allocate(
        lambda count, _: np.frombuffer(mmap.mmap(-1, count, access=mmap.ACCESS_COPY), _BYTE), (size,), _BYTE
    )


def copy(array: np.ndarray) -> np.ndarray:
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


def usable(array: np.ndarray) -> np.ndarray:
    """The array itself if compiled code can read it where it lies, and otherwise a copy."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else copy(array)


def can_write(
    outputs: Sequence[np.ndarray], inputs: Sequence[np.ndarray], in_place: Collection[tuple[int, int]]
) -> bool:
    """Whether no output overlaps another array, but for one that is the very input that `in_place` pairs it with."""
    for target, y in enumerate(outputs):
        same = {at for at, x in enumerate(inputs) if (at, target) in in_place and address(x) == address(y)}
        others = (*(x for at, x in enumerate(inputs) if at not in same), *outputs[:target])
        if not (y.flags.writeable and y.flags.aligned) or any(np.may_share_memory(x, y) for x in others):
            return False
    return True


def address(array: np.ndarray) -> int:
    """Of a contiguous array. NumPy's own way takes four times as long, but is the only one for some arrays."""
    try:
        return ctypes.addressof(_first_byte(array))
    except (TypeError, ValueError):  # it is read-only or empty, or of a type that no buffer describes
        return array.ctypes.data


def flat_view(array: np.ndarray) -> Any:
    """For `target[:] = source`, which a memoryview does for a small array in half the time that NumPy takes."""
    return array.reshape(-1) if array.dtype == STRING else array.reshape(-1).view(np.uint8).data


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
    if dtype.hasobject:
        return np.full(shape, b"", STRING)
    memory = make(math.prod(shape) * dtype.itemsize + 2 * LINE, _BYTE)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(_first_byte(memory)) % LINE)
