"""Constants and working memory, and places in them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(eq=False)
class Buffer:
    """Either the bytes of a constant, or memory that starts `offset` bytes into the driver's region `region`."""

    data: np.ndarray | None = None
    region: int = -1
    offset: int = 0
    digest: bytes = b""  # of the constant, once the store of weights has needed it


@dataclass(frozen=True, slots=True)
class Address:
    buffer: Buffer
    offset: int = 0

    def __add__(self, offset: int) -> Address:
        return Address(self.buffer, self.offset + offset)


def constant(array: np.ndarray) -> Address:
    """The place of an array among the program's weights."""
    return Address(Buffer(np.ascontiguousarray(array).reshape(-1).view(np.uint8)))
