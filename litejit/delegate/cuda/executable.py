"""A program behind the back ends' interface. It runs any number of rows, in chunks that fit."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np

from litejit.delegate.cuda.driver import OutOfMemory, open_device
from litejit.delegate.cuda.lanes import Lane, Loaded, StagedLane
from litejit.delegate.cuda.program import Program
from litejit.graph.limits import TooLarge
from litejit.graph.sizes import power_above, power_below

MOST_ROWS = 256  # of a chunk
CHUNK_BYTES = 1 << 30  # of its arena, inputs and outputs, which also keeps each offset within 31 bits
STAGED_BYTES = 1 << 24  # of its inputs and outputs, if they are the host's
LANES = 3  # at once: one being filled, one uploading and one computing

AnyLane = TypeVar("AnyLane", bound=Lane)


class _Pool(Generic[AnyLane]):
    """The lanes that no call is using. Threads share it with no lock, as each use of the list is atomic."""

    def __init__(self, kind: type[AnyLane], most: int) -> None:
        self._kind, self._most = kind, power_below(max(most, 1))
        self.idle: list[AnyLane] = []

    def take(self, loaded: Loaded, rows: int) -> AnyLane:
        """A lane for this many rows, or for as many as memory allows."""
        try:
            lane = self.idle.pop()
        except IndexError:
            lane = None
        capacity = min(power_above(rows), self._most)
        while lane is None or lane.capacity < capacity:
            try:
                return self._kind(loaded, capacity)
            except OutOfMemory:
                if capacity == 1:
                    raise
                capacity //= 2
        return lane


class CudaExecutable:
    max_rows = sys.maxsize  # Python makes each launch, so it sees Ctrl-C
    in_place: tuple[tuple[int, int], ...] = ()

    def __init__(self, program: Program, ordinal: int) -> None:
        self.program = program
        self.device = open_device(ordinal)
        self.steps = program.steps
        self.arena_size = program.arena_size
        self.target, self.segments = f"cuda:{ordinal} ({self.device.name})", (program.weights,)
        self._sizes = *program.input_sizes, *program.output_sizes
        if not program.most_rows:
            raise TooLarge("at these shapes, a kernel would take over 2^32 threads of the GPU")
        most = min(MOST_ROWS, program.most_rows, CHUNK_BYTES // max(program.arena_size + sum(self._sizes), 1))
        self._direct = _Pool(Lane, most)
        self._staged = _Pool(StagedLane, min(most, STAGED_BYTES // max(sum(self._sizes), 1)))

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaExecutable, (self.program, self.device.ordinal)

    @cached_property
    def _loaded(self) -> Loaded:
        return Loaded(self.program, self.device)

    def allocate(self, runner: object = None) -> _Frame:
        """Frames borrow their memory for each run, but a model that has no room for one row fails here."""
        with self.device:
            self._staged.idle.append(self._staged.take(self._loaded, 1))
        return _Frame(self)

    def run_on_device(self, addresses: Sequence[int], rows: int, stream: Any) -> None:
        """Queue a run on the inputs and outputs at these addresses, which are multiples of 16."""
        with self.device:
            lane = self._direct.take(self._loaded, rows)
            for first in range(0, rows, lane.capacity):
                ends = [address + first * size for address, size in zip(addresses, self._sizes, strict=True)]
                lane.run(ends, min(lane.capacity, rows - first), stream)
            self._direct.idle.append(lane)

    def run_on_host(self, arrays: Sequence[np.ndarray], rows: int, seconds: np.ndarray | None = None) -> None:
        """The arrays are the bytes of the inputs and then of the outputs. A lane that meets an error is dropped."""
        running: deque[tuple[StagedLane, list[np.ndarray]]] = deque()
        first, inputs = 0, len(self.program.input_sizes)

        def finish_oldest() -> StagedLane:
            lane, outputs = running.popleft()
            lane.finish(outputs)
            return lane

        with self.device:
            while first < rows:
                try:
                    lane = finish_oldest() if len(running) == LANES else self._staged.take(self._loaded, rows - first)
                except OutOfMemory:
                    if not running:
                        raise
                    lane = finish_oldest()
                stop = min(first + lane.capacity, rows)
                parts = [array[first * size : stop * size] for array, size in zip(arrays, self._sizes, strict=True)]
                lane.start(parts[:inputs], stop - first, seconds)
                running.append((lane, parts[inputs:]))
                first = stop
            # The first to be taken may be the largest, and is the first to be taken again.
            self._staged.idle += sorted((finish_oldest() for _ in range(len(running))), key=lambda lane: lane.capacity)


class _Frame:
    def __init__(self, executable: CudaExecutable) -> None:
        self._executable = executable
        self.unbind()

    def bind(self, arrays: Sequence[np.ndarray], rows: int = 1) -> None:
        program = self._executable.program
        for array, size in zip(arrays, (*program.input_sizes, *program.output_sizes), strict=True):
            if array.nbytes != size * rows or not array.flags.c_contiguous:
                raise ValueError(f"expected {size * rows} contiguous bytes, got {array.dtype}{list(array.shape)}")
        self._arrays, self._rows = [array.reshape(-1).view(np.uint8) for array in arrays], rows

    def unbind(self) -> None:
        self._arrays, self._rows = [], 0

    def run(self) -> int:
        self._executable.run_on_host(self._arrays, self._rows)
        return 0

    def profile(self) -> Sequence[tuple[float, int]]:
        """The kernels' times, without the copies to and from the device."""
        seconds = np.zeros(len(self._executable.steps))
        self._executable.run_on_host(self._arrays, self._rows, seconds)
        return [(time, self._rows) for time in seconds.tolist()]
