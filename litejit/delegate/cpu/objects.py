"""From kernels to object files. A kernel is compiled only if neither this process nor the disk cache has its code.

LLVM takes as long as all the planning, and needs no GIL. So where the process has a second core, it compiles the
kernels of the first layers on another thread while the later ones are planned.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

import xxhash

from litejit.codegen.dsl import Function
from litejit.codegen.dsl.machine import Machine
from litejit.codegen.isa import Isa
from litejit.delegate.backend import DiskCache
from litejit.delegate.cpu import driver, pool
from litejit.delegate.cpu.steps import Kernel
from litejit.delegate.cpu.stored_objects import StoredObjects
from litejit.graph.lru import Lru

KEPT_KERNELS = 2000
KERNELS_PER_OBJECT = 50  # bounds LLVM's memory, which holds a whole object's functions at once
EARLY_OBJECTS = 4, 6, 8, 10, 12, 16  # the kernels of each that is begun while planning: it is full by its turn

# The symbol and the object file of the kernels used most recently, by ISA and kernel; None stands for the driver.
_compiled: Lru[tuple[str, bytes]] = Lru(KEPT_KERNELS)


def generate(kernel: Kernel, isa: Isa) -> Function:
    """It is named after its text, so a symbol means the same code in every object and every process."""
    k = isa.function(type(kernel).__name__.lower())
    kernel.emit(k, isa)
    k.name += "_" + xxhash.xxh3_64_hexdigest(k.text().encode())
    return k


class _Job:
    """One object file, which is compiled in the background or else once it is asked for."""

    def __init__(self, functions: Sequence[Function], machine: Machine, background: bool) -> None:
        self.symbols = [function.name for function in functions]
        self._functions, self._machine, self._code = functions, machine, b""
        self._thread = threading.Thread(target=self._attempt, name="litejit-compiler")
        with suppress(RuntimeError):  # the system has no thread to give
            if background:
                self._thread.start()

    def _attempt(self) -> None:
        with suppress(Exception):  # `code` meets it again, on the caller's thread
            self._code = self._machine.object(self._functions)

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def code(self) -> bytes:
        self.wait()
        self._code = self._code or self._machine.object(self._functions)
        for function in self._functions:
            function.discard()
        return self._code


class Compilation:
    """The kernels of one program. It is a context, which no thread of its own outlives."""

    def __init__(self, isa: Isa, cache: DiskCache | None) -> None:
        self._isa, self._machine, self._stored = isa, isa.machine(), StoredObjects(cache, isa)
        self._symbols: dict[Kernel | None, str] = {None: driver.RUN}
        self._codes: dict[str, bytes] = {}  # by symbol
        self._waiting: dict[str, Function] = {}  # that have been generated, and belong to no job yet
        self._jobs: list[_Job] = []
        self._early = list(EARLY_OBJECTS)

    @cached_property
    def _overlaps(self) -> bool:
        return pool.available_threads() > 1

    def __enter__(self) -> Compilation:
        if not self._recall(None):
            if code := self._stored.load("driver"):
                self._codes[driver.RUN] = code
            else:
                self._jobs.append(_Job(driver.functions(self._isa), self._machine, self._overlaps))
        return self

    def __exit__(self, *_error: object) -> None:
        for job in self._jobs:
            job.wait()

    def expect(self, kernels: Iterable[Kernel]) -> None:
        """Make a start on kernels that the program is likely to have."""
        for kernel in kernels:
            if self._early and not self._recall(kernel) and self._overlaps and self._generate(kernel):
                new = [symbol for symbol in self._waiting if not self._stored.may_have(symbol)]
                if len(new) >= self._early[0]:
                    del self._early[0]
                    self._start(new, background=True)

    def finish(self, kernels: Collection[Kernel]) -> list[tuple[str, bytes]]:
        """The symbol and the object file of the driver, and then of each kernel."""
        group: dict[str, None] = {}
        for left, kernel in zip(reversed(range(len(kernels))), kernels, strict=True):
            self._generate(kernel)
            if (symbol := self._symbols[kernel]) in self._waiting:
                group[symbol] = None
            if len(group) == KERNELS_PER_OBJECT or not left:
                self._codes |= self._stored.find(group)
                if left:
                    self._collect()  # so that only two objects' text is ever in memory
                self._start(list(group), background=left > 0 and self._overlaps)
                group.clear()
        self._collect()
        self._stored.write_index()
        symbols = ((kernel, self._symbols[kernel]) for kernel in (None, *kernels))
        return [_compiled.put((self._isa, kernel), (symbol, self._codes[symbol])) for kernel, symbol in symbols]

    def _recall(self, kernel: Kernel | None) -> bool:
        if entry := _compiled.get((self._isa, kernel)):
            self._symbols[kernel] = entry[0]
            self._codes.setdefault(*entry)
        return bool(entry)

    def _generate(self, kernel: Kernel) -> bool:
        """Give it a symbol, and say whether that is a new one, which then waits."""
        if kernel in self._symbols or self._recall(kernel):
            return False
        function = generate(kernel, self._isa)
        symbol = self._symbols[kernel] = function.name
        if symbol in self._codes or any(symbol in job.symbols for job in self._jobs):
            return False
        self._waiting[symbol] = function
        return True

    def _start(self, symbols: Sequence[str], background: bool) -> None:
        functions = [self._waiting.pop(symbol) for symbol in symbols]
        if lacking := [function for function in functions if function.name not in self._codes]:
            self._jobs.append(_Job(lacking, self._machine, background))

    def _collect(self) -> None:
        while self._jobs:
            code, symbols = self._jobs[0].code(), self._jobs.pop(0).symbols
            self._codes |= dict.fromkeys(symbols, code)
            if driver.RUN in symbols:
                self._stored.store("driver", code)
            else:
                self._stored.add(symbols, code)
