"""Where in the arena each tensor lives."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Mapping

from litejit.delegate.aligned import LINE
from litejit.delegate.common.buffers import Buffer
from litejit.graph.sizes import round_up


class _Space:
    """A first-fit allocator. Memory that was just freed, and is still in cache, is soon used again."""

    def __init__(self, start: int) -> None:
        self.end = self._top = start
        self._gaps: list[tuple[int, int]] = []  # (start, stop), sorted, and none touching another or the top

    def take(self, size: int) -> int:
        for index, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        self._top += size
        self.end = max(self.end, self._top)
        return self._top - size

    def give(self, start: int, size: int) -> None:
        gaps, stop = self._gaps, start + size
        index = bisect(gaps, (start, stop))
        if index < len(gaps) and gaps[index][0] == stop:
            stop = gaps.pop(index)[1]
        if index and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        if stop == self._top:
            self._top = start
        else:
            gaps.insert(index, (start, stop))


def place(buffers: Mapping[Buffer, tuple[int, range]], start: int) -> int:
    """Give offsets from `start` on to buffers of these sizes and lives, such that none overlap; gives their end."""
    events = [(life.start, True, buffer) for buffer, (_, life) in buffers.items()]
    events += [(life.stop, False, buffer) for buffer, (_, life) in buffers.items()]
    space = _Space(start)
    for _, born, buffer in sorted(events, key=lambda event: event[:2]):
        size = round_up(buffers[buffer][0], LINE) + LINE
        if born:
            buffer.offset = space.take(size)
        else:
            space.give(buffer.offset, size)
    return space.end
