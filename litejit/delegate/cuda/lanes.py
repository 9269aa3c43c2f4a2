"""A program on a device, and the lanes in which it runs. A lane is the memory for one chunk of rows.

All of a lane's work is in order, so nothing in it needs to be synchronized. Lanes overlap with each other.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from litejit.delegate.cuda.driver import Device, KernelCall, Owner, call, download, upload
from litejit.delegate.cuda.program import ARENA, WEIGHTS, Argument, Launch, Program
from litejit.graph.lru import Lru
from litejit.graph.sizes import ceil_div, round_up

_ALIGNMENT = 256  # of the driver's own allocations
_REPLAYS_KEPT = 8  # numbers of rows
_HELPERS = 4  # threads, which copy to pinned memory and wait for the driver's compiler
_LEAST_SHARE = 1 << 20  # bytes that repay handing a copy to one


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_HELPERS, "litejit-cuda")


class _Module(Owner):
    def __init__(self, device: Device, ptx: str, symbol: str) -> None:
        super().__init__(device)
        with device:
            self.entry = self.function(ptx, symbol)


_modules: WeakValueDictionary[tuple[Device, str], _Module] = WeakValueDictionary()


class Loaded(Owner):
    """A program's weights on a device, and the kernels that it has needed so far."""

    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(device)
        self.program, self.device = program, device
        self._modules: dict[str, _Module] = {}
        self.weights, stream = self.memory(program.weights.size), self.stream()
        upload(self.weights, program.weights, stream)
        call("cuStreamSynchronize", stream)
        self.functions(1)

    def functions(self, rows: int) -> dict[str, Any]:
        """Those of the schedule for this many rows, by symbol."""
        symbols = dict.fromkeys(launch.symbol for launch in self.program.launches(rows))
        if missing := [symbol for symbol in symbols if symbol not in self._modules]:
            for symbol, module in zip(missing, _helpers().map(self._load, missing), strict=True):
                self._modules.setdefault(symbol, module)  # another thread may have run the one that is there
        return {symbol: self._modules[symbol].entry for symbol in symbols}

    def _load(self, symbol: str) -> _Module:
        key = self.device, self.program.kernels[symbol]
        return _modules.get(key) or _modules.setdefault(key, _Module(*key, symbol))


class _Replay(Owner):
    """A schedule for one number of rows. Each run of inner launches is a graph, and the others are made one by one."""

    def __init__(self, lane: Lane, rows: int) -> None:
        super().__init__(lane.loaded.device)
        self.functions = lane.loaded.functions(rows)
        self.parts: list[Any] = []
        for inner, run in groupby(lane.loaded.program.launches(rows), lambda launch: launch.is_inner):
            launches = list(run)
            if inner and len(launches) > 1:
                self.parts.append(self.graph(lane.bind(launch, self.functions, rows, ()) for launch in launches))
            else:
                self.parts += launches


class Lane:
    """It runs on inputs and outputs that are on the device already, in the caller's stream."""

    def __init__(self, loaded: Loaded, capacity: int) -> None:
        self.loaded, self.capacity, self._owner = loaded, capacity, Owner(loaded.device, loaded)
        self._arena, self._done = self._owner.memory(loaded.program.arena_size * capacity), self._owner.event()
        self._replays: Lru[_Replay] = Lru(_REPLAYS_KEPT)

    def bind(self, launch: Launch, functions: dict[str, Any], rows: int, ends: Sequence[int]) -> KernelCall:
        def address(argument: Argument) -> int:
            region, start, offset = argument
            if region == ARENA:
                return self._arena + start * self.capacity + offset
            return (self.loaded.weights if region == WEIGHTS else ends[region]) + start + offset

        arguments = rows, *map(address, launch.arguments)
        return KernelCall(functions[launch.symbol], launch.grid.blocks(rows), launch.threads, arguments)

    def run(self, ends: Sequence[int], rows: int, stream: Any) -> None:
        """Queue the kernels, given the addresses of the inputs and then the outputs."""
        replay = self._replays.get(rows) or self._replays.put(rows, _Replay(self, rows))
        call("cuStreamWaitEvent", stream, self._done, 0)  # the last run may have been in another
        try:
            for part in replay.parts:
                if isinstance(part, Launch):
                    self.bind(part, replay.functions, rows, ends).launch(stream)
                else:
                    call("cuGraphLaunch", part, stream)
        finally:
            call("cuEventRecord", self._done, stream)


class StagedLane(Lane):
    """It runs on arrays of the host's, through pinned memory, in a stream of its own."""

    def __init__(self, loaded: Loaded, capacity: int) -> None:
        super().__init__(loaded, capacity)
        sizes = *loaded.program.input_sizes, *loaded.program.output_sizes
        starts = list(accumulate((round_up(size * capacity, _ALIGNMENT) for size in sizes), initial=0))
        memory = self._owner.memory(starts[-1])
        pinned = self._owner.pinned(starts[-1])
        self._stream = self._owner.stream()
        self._ends = [memory + start for start in starts[:-1]]
        self._pinned = [pinned[start:stop] for start, stop in pairwise(starts)]

    def start(self, inputs: Sequence[np.ndarray], rows: int, seconds: np.ndarray | None = None) -> None:
        """The inputs are bytes. With `seconds`, wait, and add the time of each step to that."""
        for source, pinned, address in zip(inputs, self._pinned, self._ends, strict=False):
            _copy(pinned[: source.size], source)
            upload(address, pinned[: source.size], self._stream)
        if seconds is None:
            self.run(self._ends, rows, self._stream)
        else:
            self._time(rows, seconds)
        for at, size in enumerate(self.loaded.program.output_sizes, len(inputs)):
            download(self._pinned[at][: size * rows], self._ends[at], self._stream)

    def finish(self, outputs: Sequence[np.ndarray]) -> None:
        call("cuStreamSynchronize", self._stream)
        for target, pinned in zip(outputs, self._pinned[-len(outputs) :], strict=False):
            _copy(target, pinned[: target.size])

    def _time(self, rows: int, seconds: np.ndarray) -> None:
        """With the events inside one graph, the times leave out Python's."""
        owner = Owner(self.loaded.device)
        launches = self.loaded.program.launches(rows)
        functions = self.loaded.functions(rows)
        events = [owner.event(timed=True) for _ in range(len(launches) + 1)]

        def nodes() -> Iterator[Any]:
            yield events[0]
            for launch, event in zip(launches, events[1:], strict=True):
                yield from (self.bind(launch, functions, rows, self._ends), event)

        call("cuGraphLaunch", owner.graph(nodes()), self._stream)
        call("cuStreamSynchronize", self._stream)
        for launch, (before, after) in zip(launches, pairwise(events), strict=True):
            seconds[launch.step] += call("cuEventElapsedTime", before, after) / 1000


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """One thread copies several times slower than the GPU fetches."""
    if source.size < 2 * _LEAST_SHARE:
        target[...] = source
        return
    share = max(ceil_div(source.size, _HELPERS), _LEAST_SHARE)
    parts = [slice(start, start + share) for start in range(0, source.size, share)]
    list(_helpers().map(lambda part: np.copyto(target[part], source[part]), parts))
