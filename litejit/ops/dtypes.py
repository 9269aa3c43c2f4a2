"""The element types that operators declare and test for."""

from __future__ import annotations

from functools import cache

import ml_dtypes
import numpy as np

from litejit.graph import RESOURCE, STRING

Types = tuple[np.dtype, ...]

FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
UINT8, INT8, INT16 = np.dtype("uint8"), np.dtype("int8"), np.dtype("int16")
UINT32, INT32, INT64 = np.dtype("uint32"), np.dtype("int32"), np.dtype("int64")
UINT16, UINT64 = np.dtype("uint16"), np.dtype("uint64")
BOOL, COMPLEX64, COMPLEX128 = np.dtype("bool"), np.dtype("complex64"), np.dtype("complex128")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT8_E4M3, FLOAT8_E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)

FLOATS: Types = (FLOAT32, FLOAT16)
BYTES: Types = (UINT8, INT8)
QUANTIZED: Types = (*BYTES, INT16)
INDICES: Types = (INT32, INT64)
REALS: Types = (*FLOATS, *QUANTIZED)
NUMBERS: Types = (*REALS, *INDICES)
ANY: Types = (*NUMBERS, UINT32, FLOAT64, BOOL, COMPLEX64)  # those that kernels can move

INTEGERS: Types = (*QUANTIZED, *INDICES, UINT16, UINT32, UINT64)
FLOAT8S: Types = (FLOAT8_E4M3, FLOAT8_E5M2)
SHORT_FLOATS: Types = (FLOAT16, BFLOAT16, *FLOAT8S)  # for some of which `dtype.kind` is not "f"
FIXED_SIZE: Types = (*ANY, UINT16, UINT64, BFLOAT16, *FLOAT8S, COMPLEX128)
STRINGS: Types = (STRING,)
VALUES: Types = (*FIXED_SIZE, *STRINGS)  # all but handles
HANDLES: Types = (RESOURCE,)


@cache
def limits(dtype: np.dtype) -> tuple[int, int]:
    """The smallest and largest value of an integer type."""
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest value of a type of numbers or booleans, infinities included."""
    return (-np.inf, np.inf) if dtype in FLOATS else (0, 1) if dtype == BOOL else limits(dtype)
