"""The counter-based generators of Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3"."""

from __future__ import annotations

from typing import Any

import numpy as np

Words = Any  # an array of uint32, or the vector of a kernel

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint64)
PHILOX_KEY_STEP = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_THREEFRY_PARITY = 0x1BD11BDA
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def philox(counters: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Philox4x32-10: four words for each row of uint32[n, 4], given a key of uint32[2]."""
    words = np.array(counters, np.uint32)
    for _ in range(PHILOX_ROUNDS):
        products = (words[:, ::2].astype(np.uint64) * PHILOX_MULTIPLIERS)[:, ::-1]
        words[:, ::2] = (products >> np.uint64(32)).astype(np.uint32) ^ words[:, 1::2] ^ key
        words[:, 1::2] = products.astype(np.uint32)
        key = key + PHILOX_KEY_STEP
    return words


def threefry(counters: np.ndarray, key: np.ndarray) -> np.ndarray:
    """Threefry2x32-20: two words for each row of uint32[n, 2], given a key of uint32[2]."""
    return np.stack(threefry_words(counters[:, 0], counters[:, 1], key[:1], key[1:]), 1)


def threefry_words(a: Words, b: Words, first_key: Words, second_key: Words) -> list[Words]:
    keys = first_key, second_key, first_key ^ second_key ^ _THREEFRY_PARITY
    a, b = a + first_key, b + second_key
    for group in range(5):
        for bits in _THREEFRY_ROTATIONS[group % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[(group + 1) % 3], b + keys[(group + 2) % 3] + (group + 1)
    return [a, b]
