"""From kernels to object files. A kernel is compiled only if neither this process nor the disk cache has its code."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import xxhash

from litejit.codegen.dsl import Function
from litejit.codegen.isa import Isa
from litejit.delegate.backend import DiskCache
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.lru import Lru
from litejit.graph.sizes import ceil_div

KEPT_KERNELS = 2000
KERNELS_PER_OBJECT = 100  # bounds LLVM's memory, which holds a whole object's functions at once
MOST_BORROWED = 3  # objects from the disk cache for each one that would be compiled: each slows every warm start
LEAST_SHARE = 0.2  # of that one's kernels, which a borrowed object must have
LEAST_STORED = 4  # kernels of an object that is worth a file
INDEXED_OBJECTS = 256

# The symbol and the object file of the kernels used most recently, by ISA and kernel; None stands for the driver.
_compiled: Lru[tuple[str, bytes]] = Lru(KEPT_KERNELS)


def generate(kernel: Kernel, isa: Isa) -> Function:
    """It is named after its text, so a symbol means the same code in every object and every process."""
    k = isa.function(type(kernel).__name__.lower())
    kernel.emit(k, isa)
    k.name += "_" + xxhash.xxh3_64_hexdigest(k.text().encode())
    return k


def compile_kernels(kernels: Collection[Kernel], isa: Isa, cache: DiskCache | None) -> list[tuple[str, bytes]]:
    """The symbol and the object file of the driver, and then of each kernel."""
    found = {kernel: entry for kernel in (None, *kernels) if (entry := _compiled.get((isa, kernel)))}
    missing, stored = [kernel for kernel in kernels if kernel not in found], _StoredObjects(cache, isa)
    if None not in found:
        found[None] = driver.RUN, stored.driver()
    codes = dict(found.values())
    for start in range(0, len(missing), KERNELS_PER_OBJECT):
        functions = {kernel: generate(kernel, isa) for kernel in missing[start : start + KERNELS_PER_OBJECT]}
        new = {function.name: function for function in functions.values() if function.name not in codes}
        codes |= stored.find(new.keys())
        if group := [function for name, function in new.items() if name not in codes]:
            code = isa.machine().object(group)
            codes |= dict.fromkeys(symbols := [function.name for function in group], code)
            stored.add(symbols, code)
        found |= {kernel: (function.name, codes[function.name]) for kernel, function in functions.items()}
    stored.write_index()
    return [_compiled.put((isa, kernel), found[kernel]) for kernel in (None, *kernels)]


class _StoredObjects:
    """The object files in the disk cache, whichever model they were compiled for, and an index of their symbols.

    The index is only a hint. It may name an object that was evicted, or lack one that another process has just added.
    """

    def __init__(self, cache: DiskCache | None, isa: Isa) -> None:
        self._cache, self._isa, machine = cache, isa, isa.machine()
        self._prefix = f"kernels {isa.name} {machine.triple} {sorted(machine.features)}"
        self._added: dict[str, Sequence[str]] = {}

    def driver(self) -> bytes:
        if not (code := self._load("driver")):
            self._store("driver", code := self._isa.machine().object(driver.functions(self._isa)))
        return code

    def find(self, symbols: Collection[str]) -> dict[str, bytes]:
        """The objects of some of these symbols: a few, of which each has as many as can be."""
        found: dict[str, bytes] = {}
        wanted, room = set(symbols), MOST_BORROWED * ceil_div(len(symbols), KERNELS_PER_OBJECT)
        offers = {key: some for key, its in self._index().items() if (some := wanted.intersection(its))} if room else {}
        while room and offers:
            offer = offers.pop(key := max(offers, key=lambda key: len(offers[key])))
            if len(offer) >= LEAST_SHARE * min(len(symbols), KERNELS_PER_OBJECT) and (code := self._load(key)):
                found, room = found | dict.fromkeys(offer, code), room - 1
                offers = {key: rest for key, some in offers.items() if (rest := some - offer)}
        return found

    def add(self, symbols: Sequence[str], code: bytes) -> None:
        if len(symbols) >= LEAST_STORED:
            self._store(key := xxhash.xxh3_128_hexdigest(code), code)
            self._added[key] = symbols

    def write_index(self) -> None:
        if self._added:
            older = [(key, symbols) for key, symbols in self._index().items() if key not in self._added]
            self._store("index", dict([*self._added.items(), *older][:INDEXED_OBJECTS]))

    def _index(self) -> Mapping[str, Sequence[str]]:
        """The newest first."""
        return self._load("index") or {}

    def _load(self, what: str) -> Any:
        return self._cache and self._cache.load(f"{self._prefix} {what}")

    def _store(self, what: str, value: object) -> None:
        if self._cache:
            self._cache.store(f"{self._prefix} {what}", value)
