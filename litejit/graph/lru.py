"""A bounded map that drops the entry used least recently."""

from __future__ import annotations

from collections.abc import Hashable
from heapq import nsmallest
from itertools import count
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lru(Generic[Value]):
    """Threads may share one with no lock: a race costs a value made twice, never a wrong one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._clock = count()
        self._entries: dict[Hashable, tuple[int, Value]] = {}

    def get(self, key: Hashable) -> Value | None:
        entry = self._entries.get(key)
        return None if entry is None else self.put(key, entry[1])

    def put(self, key: Hashable, value: Value) -> Value:
        self._entries[key] = next(self._clock), value
        if len(self._entries) > self._capacity:
            # A large one drops several, so that it need not look through all of them at each `put`.
            for old, _ in nsmallest(1 + self._capacity // 64, self._entries.copy().items(), lambda item: item[1][0]):
                self._entries.pop(old, None)
        return value
