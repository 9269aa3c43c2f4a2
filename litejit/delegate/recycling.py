"""New arrays in the memory of earlier ones that nobody holds any more.

The allocator gives megabytes that are freed together back to the system, and faulting them in again for each token of a
language model takes longer than copying its cache.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from litejit.delegate import aligned

_Memory = tuple[np.ndarray, dict[str, Any]]  # an array, and its `__array_interface__`


class Recycler:
    """It keeps at most one spare array for each key, whose type must not change."""

    def __init__(self) -> None:
        self._spares: dict[int, deque[_Memory]] = defaultdict(lambda: deque(maxlen=1))

    def empty_like(self, arrays: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        return {key: _take(like, self._spares[key]) for key, like in arrays.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()


def _take(like: np.ndarray, spares: deque[_Memory]) -> np.ndarray:
    if spares and (memory := spares.pop())[0].shape == like.shape:
        return np.asarray(_Loan(memory, spares))
    array = aligned.empty(like.shape, like.dtype)
    plain = issubclass(array.dtype.type, np.number)  # the interface can describe it
    return np.asarray(_Loan((array, array.__array_interface__), spares)) if plain else array


class _Loan:
    """The base of an array, which lives as long as any view of it."""

    __slots__ = ("__array_interface__", "_memory", "_spares")

    def __init__(self, memory: _Memory, spares: deque[_Memory]) -> None:
        self._memory, self._spares, self.__array_interface__ = memory, spares, memory[1]

    def __del__(self) -> None:
        self._spares.append(self._memory)
