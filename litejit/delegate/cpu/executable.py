"""A program loaded into this process, and the frames in which it runs."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from litejit.codegen.dsl.machine import Library
from litejit.delegate import aligned
from litejit.delegate.cpu import pool
from litejit.delegate.cpu.driver import Io
from litejit.delegate.cpu.program import Program

_load = lru_cache(maxsize=16)(Library)  # programs for other shapes of one model share their objects
_Run = ctypes.CFUNCTYPE(ctypes.c_int32)  # its pointers are converted beforehand, which halves the cost of a call


class Executable:
    """Code and weights. It holds no state, so any number of frames and threads can share it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._libraries = [_load(code) for code in program.objects]
        run, serve, *kernels = map(self._find, program.symbols)
        self.model = np.array([program.schedule.ctypes.data, program.weights.ctypes.data, *kernels], np.uint64)
        self.entry = _Run(run)
        if program.threads > 1:
            pool.grow(min(program.threads, pool.available_threads()) - 1, serve, self._libraries)

    def _find(self, symbol: str) -> int:
        for library in self._libraries:
            if address := library.address(symbol):
                return address
        raise RuntimeError(f"the compiled code lacks {symbol}")

    def frame(self, arrays: Sequence[np.ndarray], arena: np.ndarray | None = None) -> Frame:
        if arena is None:
            arena = aligned.zeros((self.program.arena_size,), np.dtype(np.uint8))
        return Frame(self, arrays, arena)


class Frame:
    """An arena and the arrays of the inputs and outputs. One thread at a time may use it."""

    # The native call. It gives 0, or 1 + the number of the step that met a bad index.
    run: Callable[[], int]

    def __init__(self, executable: Executable, arrays: Sequence[np.ndarray], arena: np.ndarray) -> None:
        self._program = executable.program
        self._io = (ctypes.c_uint64 * (Io.TENSORS + len(self._program.io_sizes)))()
        addresses = executable.model.ctypes.data, arena.ctypes.data, ctypes.addressof(self._io), pool.ADDRESS
        self.run = partial(executable.entry, *map(ctypes.c_void_p.from_param, addresses))
        self._arrays: list[np.ndarray] = []
        # The call holds only addresses, and may outlive the frame.
        self.run.memory = executable, arena, self._io, self._arrays  # type: ignore[attr-defined]
        self.bind(arrays)

    def bind(self, arrays: Sequence[np.ndarray], repeat: int = 1) -> None:
        """Use these arrays, inputs then outputs, from now on. Each holds `repeat` instances, one after another."""
        self._io[:] = self._bound = self._describe(arrays, repeat)
        self._arrays[:] = arrays

    def run_on(self, arrays: Sequence[np.ndarray], repeat: int = 1) -> int:
        """`run` on other arrays than those that are bound."""
        try:
            self._io[:] = self._describe(arrays, repeat)
            return self.run()
        finally:
            self._io[:] = self._bound

    def _describe(self, arrays: Sequence[np.ndarray], repeat: int) -> list[Any]:
        words = [repeat, 0]
        for array, size in zip(arrays, self._program.io_sizes, strict=True):
            if array.nbytes != size * repeat or not array.flags.c_contiguous:
                raise ValueError(f"expected {size * repeat} contiguous bytes, got {array.dtype}{list(array.shape)}")
            words.append(aligned.address(array))
        return words

    def profile(self) -> np.ndarray:
        """Run once, and divide the seconds that it took among the steps by the time that threads spent in each."""
        ticks = np.zeros(len(self._program.steps), np.int64)
        self._io[Io.TICKS] = ticks.ctypes.data
        try:
            start = time.perf_counter()
            self.run()
            seconds = time.perf_counter() - start
        finally:
            self._io[Io.TICKS] = 0
        return ticks * (seconds / max(ticks.sum(), 1))
