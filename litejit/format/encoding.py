"""How a file stores the constants that are not plain arrays: strings, and integers narrower than a byte."""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from litejit.graph import STRING, Shape


def decode_strings(buffer: memoryview, shape: Shape) -> np.ndarray:
    """The buffer has an int32 count, the offset of each string and of the last one's end, and then their bytes."""
    count = math.prod(shape)
    header = 4 * (count + 2)
    words = np.frombuffer(buffer, "<i4", min(header, len(buffer)) // 4)
    if len(buffer) < header or words[0] != count:
        raise ValueError(f"its buffer does not hold the {count:,} strings of its shape {list(shape)}")
    offsets = words[1:]
    if offsets[0] < 0 or offsets[-1] > len(buffer) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("the offsets of its strings are out of order or lie outside its buffer")
    return np.array([bytes(buffer[start:stop]) for start, stop in pairwise(offsets.tolist())], STRING).reshape(shape)


def encode_strings(values: np.ndarray) -> bytes:
    offsets = np.cumsum([4 * (values.size + 2), *map(len, values.flat)])
    return np.array([values.size, *offsets], "<i4").tobytes() + b"".join(values.flat)


def pack(values: np.ndarray, bits: int) -> bytes:
    fields = values.reshape(-1).view(np.uint8) & (2**bits - 1)
    packed = fields[:: 8 // bits].copy()
    for place in range(1, 8 // bits):
        column = fields[place :: 8 // bits]
        packed[: len(column)] |= column << place * bits
    return packed.tobytes()
