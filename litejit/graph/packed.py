"""Constants of integers narrower than a byte, as a file holds them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, each int8 or uint8 becomes 8 / bits of them, its lowest bits first."""
    values = np.empty((*packed.shape, 8 // bits), packed.dtype)
    for place in range(8 // bits):
        np.left_shift(packed, 8 - (place + 1) * bits, out=values[..., place])
    values >>= 8 - bits
    return values.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


@dataclass(frozen=True, eq=False)
class PackedArray:
    """An array whose elements are unpacked only when they are asked for."""

    bytes: np.ndarray  # flat, and signed if the elements are
    bits: int
    shape: tuple[int, ...]

    @cached_property
    def unpacked(self) -> np.ndarray:
        values = unpack(self.bytes, self.bits)[: math.prod(self.shape)].reshape(self.shape)
        values.flags.writeable = False
        return values

    def read(self, length: int, rows: np.ndarray, span: slice) -> np.ndarray:
        """A span of some rows, with the array taken as rows of this length. Where it can, it unpacks no others."""
        per_byte = 8 // self.bits
        if length % per_byte:
            return self.unpacked.reshape(-1, length)[rows, span]
        first, skipped = divmod(span.start, per_byte)
        chosen = self.bytes.reshape(-1, length // per_byte)[rows, first : -(-span.stop // per_byte)]
        return unpack(chosen, self.bits)[:, skipped : skipped + span.stop - span.start]

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedArray, (self.bytes, self.bits, self.shape)
