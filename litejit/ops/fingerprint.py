"""FarmHash's Fingerprint64, of many byte strings of one length at once.

Words are arrays of uint64, which wrap, or the vectors of a kernel, which generates its code from these functions.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

Words = Any
Pair = tuple[Words, Words]
State = tuple[Words, ...]
Read = Callable[[Any, int, int], Words]  # the little-endian number at a block's start plus an offset, of so many bytes
# Given what takes in the block at a start, how many bytes of blocks there are, and the first state: the last state.
Repeat = Callable[[Callable[[State, Any], State], int, State], State]

K0, K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
BLOCK = 64
_WORD = 2**64


def fingerprints(rows: np.ndarray) -> np.ndarray:
    """One for each row of a uint8 matrix, which has at least four columns."""

    def read(start: int, offset: int, size: int) -> Words:
        return rows[:, start + offset :][:, :size].copy().view(f"<u{size}")[:, 0].astype(np.uint64)

    return fingerprint(read, rows.shape[1], lambda step, stop, state: reduce(step, range(0, stop, BLOCK), state))


def fingerprint(read: Read, size: int, repeat: Repeat) -> Words:
    """Of strings of `size` bytes, which is at least four."""
    if size > BLOCK:
        return _of_blocks(read, size, repeat)

    def word(start: int, length: int = 8) -> Words:
        return read(0, start % size, length)

    factor = K2 + 2 * size
    if size < 8:
        return _merge(size + 8 * word(0, 4), word(-4, 4), factor)
    if size <= 16:
        head, tail = word(0) + K2, word(-8)
        return _merge(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)
    head = word(0) * (K1 if size <= 32 else K2)
    left, right = _fold(head, word(8), word(-8) * factor, word(-16) * K2, K2)
    outer = _merge(left, right, factor)
    if size <= 32:
        return outer
    inner = _fold(word(16) * factor, word(24), (left + word(-32)) * factor, (outer + word(-24)) * factor, head)
    return _merge(*inner, factor)


def _of_blocks(read: Read, size: int, repeat: Repeat) -> Words:
    """Seven words of state take in each whole block, and then the last 64 bytes with other constants."""

    def take(state: State, start: Any, factor: Words = K1, gain: int = 1) -> State:
        (x, y, z), low, high = state[:3], state[3:5], state[5:]
        block = [read(start, offset, 8) for offset in range(0, BLOCK, 8)]
        mixed = _rotate(x + y + low[0] + block[1], 37) * factor ^ high[1] * gain
        y = _rotate(y + low[1] + block[6], 42) * factor + low[0] * gain + block[5]
        x, z = _rotate(z + high[0], 33) * factor, mixed
        first, second = _absorb(block[:4], low[1] * factor, z + high[0]), _absorb(block[4:], x + high[1], y + block[2])
        return x, y, z, *first, *second

    head = read(0, 0, 8)
    zero = head & 0
    y = zero + (81 * K1 + 113) % _WORD
    state = head + 81 * K2 % _WORD, y, _spread(y * K2 + 113) * K2, zero, zero, zero, zero
    x, y, z, low, low_second, high, high_second = repeat(take, size - BLOCK, state)
    factor, tail = K1 + 2 * (z & 255), high + (size - 1) % BLOCK
    state = x, y, z, low + tail, low_second, low + 2 * tail, high_second
    x, y, z, low, low_second, high, high_second = take(state, size - BLOCK, factor, 9)
    return _merge(_merge(low, high, factor) + _spread(y) * K0 + z, _merge(low_second, high_second, factor) + x, factor)


def _absorb(words: list[Words], first: Words, second: Words) -> Pair:
    opening = first + words[0]
    total = opening + words[1] + words[2]
    return total + words[3], _rotate(second + opening + words[3], 21) + _rotate(total, 44) + opening


def _fold(a: Words, b: Words, c: Words, d: Words, salt: Words) -> Pair:
    return _rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + salt, 18) + c


def _merge(first: Words, second: Words, factor: Words) -> Words:
    return _spread((second ^ _spread((first ^ second) * factor)) * factor) * factor


def _spread(x: Words) -> Words:
    return x ^ x >> 47


def _rotate(x: Words, bits: int) -> Words:
    return x >> bits | x << 64 - bits
