"""Keeping Python's garbage collector from going over the same live objects again and again while a model is planned."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 100_000  # between collections; the usual 700 or 2,000 cost a fifteenth of a cold start


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Of threads that are inside it at once, the first sets the threshold and restores it, unless the program has."""
    before, *_ = gc.get_threshold()
    if raised := 0 < before < _ALLOCATIONS:
        gc.set_threshold(_ALLOCATIONS)
    try:
        yield
    finally:
        if raised and gc.get_threshold()[0] == _ALLOCATIONS:
            gc.set_threshold(before)
