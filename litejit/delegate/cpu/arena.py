"""Where in the arena each tensor lives."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.chains import Chain
from litejit.delegate.cpu.steps import Buffer
from litejit.graph import Tensor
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


def place(
    buffers: Mapping[Tensor, Buffer], chains: Sequence[Chain], home: Callable[[Tensor], Tensor], start: int
) -> int:
    """Give the buffers offsets from `start` on, such that tensors alive in one chain never overlap; gives their end."""
    lives: dict[Tensor, list[int]] = defaultdict(list)
    for number, chain in enumerate(chains):
        for tensor in (home(tensor) for step in chain.steps for tensor in (*step.inputs, *step.outputs)):
            if tensor in buffers:
                lives[tensor].append(number)
    events = [(life[0], False, tensor) for tensor, life in lives.items()]
    events += [(life[-1], True, tensor) for tensor, life in lives.items()]

    space = _Space(start)
    for _, dies, tensor in sorted(events, key=lambda event: event[:2]):
        size = round_up(tensor.nbytes, LINE) + LINE
        if dies:
            space.give(buffers[tensor].offset, size)
        else:
            buffers[tensor].offset = space.take(size)
    return space.end
