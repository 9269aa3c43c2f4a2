"""The object files in the disk cache, whichever model they were compiled for, and an index of their symbols."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import xxhash

from litejit.codegen.isa import Isa
from litejit.delegate.backend import DiskCache

MOST_BORROWED = 7  # objects for each one that would be compiled: each slows every warm start
LEAST_SHARE = 0.1  # of that one's kernels, which a borrowed object must have
LEAST_STORED = 4  # kernels of an object that is worth a file
INDEXED_OBJECTS = 512


class StoredObjects:
    """The index is only a hint. It may name an object that was evicted, or lack one that another process has added."""

    def __init__(self, cache: DiskCache | None, isa: Isa) -> None:
        self._cache, machine = cache, isa.machine()
        self._prefix = f"kernels {isa.name} {machine.triple} {sorted(machine.features)}"
        self._added: dict[str, Sequence[str]] = {}

    def may_have(self, symbol: str) -> bool:
        return any(symbol in symbols for symbols in self._index.values())

    def find(self, symbols: Collection[str]) -> dict[str, bytes]:
        """The objects of some of these symbols: a few, of which each has as many as can be."""
        found: dict[str, bytes] = {}
        wanted, room = set(symbols), MOST_BORROWED
        offers = {key: some for key, its in self._index.items() if (some := wanted.intersection(its))} if wanted else {}
        while room and offers:
            offer = offers.pop(key := max(offers, key=lambda key: len(offers[key])))
            if len(offer) >= LEAST_SHARE * len(wanted) and (code := self.load(key)):
                found, room = found | dict.fromkeys(offer, code), room - 1
                offers = {key: rest for key, some in offers.items() if (rest := some - offer)}
        return found

    def add(self, symbols: Sequence[str], code: bytes) -> None:
        if len(symbols) >= LEAST_STORED:
            self.store(key := xxhash.xxh3_128_hexdigest(code), code)
            self._added[key] = symbols

    def write_index(self) -> None:
        if self._added:
            older = [item for item in (self.load("index") or {}).items() if item[0] not in self._added]
            self.store("index", dict([*self._added.items(), *older][:INDEXED_OBJECTS]))

    @cached_property
    def _index(self) -> Mapping[str, Sequence[str]]:
        """The newest first."""
        return self.load("index") or {}

    def load(self, what: str) -> Any:
        return self._cache and self._cache.load(f"{self._prefix} {what}")

    def store(self, what: str, value: object) -> None:
        if self._cache:
            self._cache.store(f"{self._prefix} {what}", value)
