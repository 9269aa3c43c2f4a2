"""FarmHash's Fingerprint64, of many byte strings of one length at once. Words are uint64, and wrap."""

from __future__ import annotations

from functools import partial

import numpy as np

Words = np.ndarray
Pair = tuple[Words, Words]

K0, K1, K2 = (np.array([k], np.uint64) for k in (0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F))
BLOCK = 64


def fingerprints(rows: np.ndarray) -> Words:
    """One for each row of a uint8 matrix, which has at least four columns."""
    size, word = rows.shape[1], partial(_word, rows)
    if size > BLOCK:
        return _of_blocks(rows)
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


def _of_blocks(rows: np.ndarray) -> Words:
    """Seven words of state take in each whole block, and then the last 64 bytes with other constants."""
    size, zero = rows.shape[1], np.zeros(1, np.uint64)
    y = 81 * K1 + 113
    x, z, low, high = 81 * K2 + _word(rows, 0), _spread(y * K2 + 113) * K2, (zero, zero), (zero, zero)
    factor, gain = K1, 1
    for start in (*range(0, size - BLOCK, BLOCK), -BLOCK):
        block = [_word(rows, start + offset) for offset in range(0, BLOCK, 8)]
        if start < 0:
            factor, gain, tail = K1 + 2 * (z & 255), 9, high[0] + (size - 1) % BLOCK
            low, high = (low[0] + tail, low[1]), (low[0] + 2 * tail, high[1])
        mixed = _rotate(x + y + low[0] + block[1], 37) * factor ^ high[1] * gain
        y = _rotate(y + low[1] + block[6], 42) * factor + low[0] * gain + block[5]
        x, z = _rotate(z + high[0], 33) * factor, mixed
        low, high = _absorb(block[:4], low[1] * factor, z + high[0]), _absorb(block[4:], x + high[1], y + block[2])
    return _merge(_merge(low[0], high[0], factor) + _spread(y) * K0 + z, _merge(low[1], high[1], factor) + x, factor)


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


def _word(rows: np.ndarray, start: int, size: int = 8) -> Words:
    """The little-endian number at byte `start` of each row. A negative start counts from the end."""
    return rows[:, start:][:, :size].copy().view(f"<u{size}")[:, 0].astype(np.uint64)
