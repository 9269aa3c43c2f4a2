"""What a DLPack capsule says about an array."""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np

from litejit.graph import Shape

CUDA = 2  # DLPack's number for that kind of device
_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Header(ctypes.Structure):
    """`DLTensor`, with which a `DLManagedTensor` begins."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )

    @classmethod
    def of(cls, capsule: object) -> Header:
        return cls.from_address(_capsule_pointer(capsule, b"dltensor"))


class Borrowed(NamedTuple):
    """Valid for as long as the array itself. The capsule is never consumed, and so frees what it holds."""

    address: int
    shape: Shape
    dtype: np.dtype
    contiguous: bool


def borrow(array: Any) -> Borrowed:
    capsule = array.__dlpack__(stream=-1)  # which orders nothing: the work goes into the producer's own stream
    header = Header.of(capsule)
    if header.kind not in _KINDS or header.lanes != 1 or header.bits % 8:
        raise ValueError(f"litejit takes no {array.dtype} arrays from the GPU")
    shape = tuple(header.shape[: header.rank])
    steps = header.strides[: header.rank] if header.strides and math.prod(shape) else ()
    contiguous = all(shape[axis] == 1 or step == math.prod(shape[axis + 1 :]) for axis, step in enumerate(steps))
    return Borrowed(
        header.data + header.offset, shape, np.dtype(f"{_KINDS[header.kind]}{header.bits // 8}"), contiguous
    )
