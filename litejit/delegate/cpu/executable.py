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
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu import pool
from litejit.delegate.cpu.driver import PAUSED, Io
from litejit.delegate.cpu.program import Program

_load = lru_cache(maxsize=48)(Library)  # programs for other shapes of one model share their objects
Entry = ctypes.CFUNCTYPE(ctypes.c_int32)  # its pointers are converted beforehand, which halves the cost of a call
_ROWS, _TENSORS = int(Io.ROWS), int(Io.TENSORS)  # an enum's members are slow to look up

# Python handles Ctrl-C only between native calls, so a large batch or a long loop goes in calls of about 0.1 s.
_WORK_PER_CALL = 1 << 32  # multiply-adds
_BYTE_WORK = 8  # and how many of them take about as long as moving a byte
_CYCLES_PER_CALL = 1 << 28  # after which a loop pauses


class CpuExecutable:
    def __init__(self, program: Program) -> None:
        self.program, self.steps, self.arena_size = program, program.steps, program.arena_size
        self.in_place = program.in_place
        work = sum(step.macs + _BYTE_WORK * step.traffic for step in program.steps)
        self.max_rows = max(1, _WORK_PER_CALL // max(work, 1))
        self._libraries = [_load(code) for code in program.objects]
        self._run, self._serve, *kernels = map(self._find, program.symbols)
        # A small segment that has been pickled may lie anywhere.
        self._segments = [aligned.copy(part) if part.ctypes.data % LINE else part for part in program.weights.segments]
        own, *self.shared_weights = (segment.ctypes.data for segment in self._segments)
        self.model = np.array([program.schedule.ctypes.data, own, *kernels], np.uint64)
        self.entry = Entry(self._run)
        self._start_workers(program.threads)

    def _start_workers(self, threads: int) -> None:
        if threads > 1:
            pool.grow(min(threads, pool.available_threads()) - 1, self._serve, self._libraries)

    @property
    def target(self) -> str:
        return self.program.isa

    @property
    def segments(self) -> Sequence[np.ndarray]:
        return self.program.weights.segments

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuExecutable, (self.program,)

    def _find(self, symbol: str) -> int:
        for place, library in enumerate(self._libraries):
            if address := library.address(symbol):
                self._libraries.insert(0, self._libraries.pop(place))  # the next symbol is likely to be there too
                return address
        raise RuntimeError(f"the compiled code lacks {symbol}")

    def allocate(self, runner: object = None) -> CpuFrame:
        # No kernel depends on what the arena holds, and NumPy 1 asks for huge pages only if it need not clear them.
        return CpuFrame(self, aligned.empty((self.arena_size,), np.dtype(np.uint8)))


class CpuFrame:
    """An arena, and the driver's table of inputs and outputs."""

    def __init__(self, executable: CpuExecutable, arena: np.ndarray) -> None:
        self._program = executable.program
        end = Io.TENSORS + len(self._program.io_sizes)
        self._io = (ctypes.c_uint64 * (end + len(executable.shared_weights)))()
        self._io[end:] = [*executable.shared_weights]
        addresses = executable.model.ctypes.data, arena.ctypes.data, ctypes.addressof(self._io), pool.ADDRESS
        call = partial(executable.entry, *map(ctypes.c_void_p.from_param, addresses))
        self._arrays: list[np.ndarray | None] = [None] * len(self._program.io_sizes)
        # The call holds only addresses, and may outlive the frame.
        call.memory = executable, arena, self._io, self._arrays  # type: ignore[attr-defined]
        self.run: Callable[[], int] = call
        if self._program.block_count > 1:
            self._io[Io.PAUSE_AFTER] = _CYCLES_PER_CALL
            self.run = partial(_run_with_pauses, call, self._io)

    def bind(self, arrays: Sequence[np.ndarray], rows: int = 1) -> None:
        """An array that is bound already costs almost nothing, which matters where there are dozens of caches."""
        io, bound, sizes = self._io, self._arrays, self._program.io_sizes
        if len(arrays) != len(sizes):
            raise ValueError(f"expected {len(sizes)} arrays, got {len(arrays)}")
        same_rows, io[_ROWS] = io[_ROWS] == rows, 0  # nothing runs if an array is refused
        for at, array in enumerate(arrays):
            if array is not bound[at] or not same_rows:
                if array.nbytes != sizes[at] * rows or not array.flags.c_contiguous:
                    given = f"{array.dtype}{list(array.shape)}"
                    raise ValueError(f"expected {sizes[at] * rows} contiguous bytes, got {given}")
                io[_TENSORS + at], bound[at] = aligned.address(array), array
        io[_ROWS] = rows

    def unbind(self) -> None:
        self._io[_ROWS] = 0
        self._arrays[:] = [None] * len(self._arrays)

    def profile(self) -> Sequence[tuple[float, int]]:
        """Run once, and divide the seconds that it took among the steps by the time that threads spent in each."""
        counters = np.zeros(len(self._program.steps) + self._program.block_count, np.int64)
        ticks, runs = np.split(counters, [len(self._program.steps)])
        self._io[Io.TICKS] = counters.ctypes.data
        try:
            start = time.perf_counter()
            self.run()
            seconds = time.perf_counter() - start
        finally:
            self._io[Io.TICKS] = 0
        times = ticks * (seconds / max(ticks.sum(), 1))
        return list(zip(times.tolist(), runs[list(self._program.blocks)].tolist(), strict=True))


def _run_with_pauses(call: Callable[[], int], io: ctypes.Array[ctypes.c_uint64]) -> int:
    io[Io.ROW] = io[Io.BLOCK] = 0  # an interrupt may have left them elsewhere
    while (status := call()) == PAUSED:
        pass
    return status
