"""Which weights each call fetches ahead of their use.

A network's weights outgrow a core's own cache, and one core pulls them from the shared cache more slowly than the
layers with few pixels consume them. So calls that are busy with arithmetic fetch what their thread will need next.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from litejit.codegen.dsl import Function, Ptr, Var
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.driver import Region
from litejit.delegate.cpu.steps import Address, Buffer, Call
from litejit.graph.sizes import ceil_div

CACHED_SHARE = 1.075  # of the second-level cache: so many weights are mostly still there when they are read again
WINDOW_SHARE = 1 / 4  # how far ahead; further pushes a float layer's tensors out of that cache
NEAR = 4 * 1024  # bytes that a call asks for before a prefetch could arrive

_WEIGHTS = Address(Buffer(region=Region.WEIGHTS))


class Prefetcher:
    """A kernel's side of it. It takes the first two arguments."""

    def __init__(self, k: Function, lines: int) -> None:
        self._address, self._pace, self._lines = Var(k.integer()), k.integer(), lines

    def slot(self) -> None:
        start = Ptr.at(self._address.value)
        for line in range(self._lines):
            (start + line * LINE).prefetch()
        self._address.value += self._pace


@dataclass
class _Run:
    """A stretch of the weights that a thread reads in order, after `position` bytes of earlier stretches."""

    offset: int
    position: int
    end: int  # a position


def with_prefetching(calls: Sequence[Call], offsets: Mapping[Buffer, int], l2: int) -> Iterator[Call]:
    """One thread's calls, with the two arguments that those with slots take. `offsets` places the constants."""
    capacity, window = int(CACHED_SHARE * l2), int(WINDOW_SHARE * l2)
    runs, reads = _runs(calls, offsets, capacity)
    cached = not runs or runs[-1].end < capacity  # from one run of the model to the next
    fetched, current = 0, 0
    for call, read in zip(calls, reads, strict=True):
        if not call.stream or not call.stream.slots:
            yield call
            continue
        lead = call.stream.lead if read else 0
        fetched = max(fetched, min(read.start + max(NEAR, lead), read.stop))
        while current + 1 < len(runs) and runs[current].end <= fetched + NEAR:
            current += 1
        run = runs[current]
        fetched = max(fetched, run.position)
        wanted = 0 if cached else max(0, min(read.stop + max(window, lead), run.end + lead) - fetched)
        pace = min(LINE * call.stream.lines, ceil_div(wanted, call.stream.slots))
        if not pace and call.stream.spare:
            address, size = call.stream.spare
            yield call._replace(arguments=(address, min(LINE, ceil_div(size, call.stream.slots)), *call.arguments))
            continue
        start = run.offset + fetched - run.position if pace else 0
        yield call._replace(arguments=(_WEIGHTS + start, pace, *call.arguments))
        fetched += min(wanted, pace * call.stream.slots)


def _runs(calls: Sequence[Call], offsets: Mapping[Buffer, int], capacity: int) -> tuple[list[_Run], list[range]]:
    """All that the calls read from outside the cache, and each call's positions in it."""
    runs: list[_Run] = []
    reads, position = [], 0
    last_read: dict[int, int] = {}
    for call in calls:
        first = position
        if call.stream:
            offset = offsets[call.stream.weights.buffer] + call.stream.weights.offset
            if position - last_read.get(offset, -capacity) >= capacity:
                gap = offset - (runs[-1].offset + position - runs[-1].position) if runs else NEAR
                if abs(gap) >= NEAR:
                    runs.append(_Run(offset, position, position))
                    gap = 0
                last_read[offset] = position
                runs[-1].end = position = position + gap + call.stream.size
        reads.append(range(first, position))
    return runs, reads
