"""LiteRT's `TensorBuffer`: memory that a `CompiledModel` reads an input from or writes an output to."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from litejit.graph import Shape


class TensorBuffer:
    """As in LiteRT, `write` and `read` copy bytes from its start, and convert nothing."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self.dtype = array.shape, array.dtype
        self._bytes, self.destroyed = array.reshape(-1).view(np.uint8), False
        self._whole, self._flat = array, array.reshape(-1)  # for the usual `write` and `read`, which need no new view

    @classmethod
    def create_from_host_memory(cls, data_array: np.ndarray) -> TensorBuffer:
        """A buffer that shares the array's memory."""
        if not isinstance(data_array, np.ndarray) or not (data_array.flags.c_contiguous and data_array.flags.aligned):
            raise ValueError("a buffer can share the memory only of an aligned, C-contiguous NumPy array")
        return cls(data_array)

    def write(self, data_array: np.ndarray) -> None:
        if not isinstance(data_array, np.ndarray):
            raise ValueError(f"a buffer is written from a NumPy array, not a {type(data_array).__name__}")
        shape, dtype = data_array.shape, data_array.dtype
        fits = shape == self.shape and dtype == self.dtype and not self.destroyed
        (self._whole if fits else self.view(shape, dtype))[...] = data_array

    def read(self, num_elements: int, output_dtype: DTypeLike) -> np.ndarray:
        if num_elements == len(self._flat) and self.dtype == output_dtype and not self.destroyed:
            return self._flat.copy()
        result = np.empty(num_elements, output_dtype)
        result[...] = self.view(result.shape, result.dtype)
        return result

    def view(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        if self.destroyed:
            raise ValueError("the buffer has been destroyed")
        if dtype != self.dtype and (dtype.kind not in "biuf" or dtype == np.float64):  # NumPy's default, so a slip
            raise ValueError(f"the buffer holds {self.dtype}, not {dtype}")
        if (size := math.prod(shape) * dtype.itemsize) > len(self._bytes):
            raise RuntimeError(f"{dtype}{list(shape)} takes {size:,} bytes, but the buffer has {len(self._bytes):,}")
        return self._bytes[:size].view(dtype).reshape(shape)

    def get_tensor_details(self) -> dict[str, Any]:
        return {"dtype": self.dtype.name, "shape": list(self.shape)}

    def destroy(self) -> None:
        self._bytes = self._whole = self._flat = np.empty(0, np.uint8)
        self.destroyed = True
