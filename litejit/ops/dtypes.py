"""The element types that operators declare and test for."""

from __future__ import annotations

from functools import cache

import numpy as np

Types = tuple[np.dtype, ...]

FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
UINT8, INT8, INT16 = np.dtype("uint8"), np.dtype("int8"), np.dtype("int16")
UINT32, INT32, INT64 = np.dtype("uint32"), np.dtype("int32"), np.dtype("int64")
BOOL, COMPLEX64 = np.dtype("bool"), np.dtype("complex64")

FLOATS: Types = (FLOAT32, FLOAT16)
BYTES: Types = (UINT8, INT8)
QUANTIZED: Types = (*BYTES, INT16)
INDICES: Types = (INT32, INT64)
REALS: Types = (*FLOATS, *QUANTIZED)
NUMBERS: Types = (*REALS, *INDICES)
ANY: Types = (*NUMBERS, UINT32, FLOAT64, BOOL, COMPLEX64)


@cache
def limits(dtype: np.dtype) -> tuple[int, int]:
    """The smallest and largest value of an integer type."""
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)
