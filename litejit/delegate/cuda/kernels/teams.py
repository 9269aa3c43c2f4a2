"""Threads of one block that share a reduction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from litejit.codegen.dsl import Vec
from litejit.codegen.dsl.gpu import WARP, Thread
from litejit.delegate.cuda.steps import THREADS
from litejit.graph.sizes import power_below

_MOST_THREADS = 512
_NEIGHBOURS = 8  # teams whose loads, of at least four bytes each, fill a sector
_ENOUGH = 8192  # threads for one row


@dataclass(frozen=True)
class Teams:
    """They follow from the shape alone, so a row's floats are added in the same order in any batch."""

    size: int  # threads, a power of two
    adjacent: bool  # a team's threads are neighbours; otherwise the teams are, and their threads lie apart

    @classmethod
    def of(cls, count: int, loads: int, adjacent: bool) -> Teams:
        """For `count` results in a row, which each take this many loads."""
        most = _MOST_THREADS if adjacent else _MOST_THREADS // _NEIGHBOURS
        wanted = max(_ENOUGH // count, WARP if adjacent else 1)
        return cls(power_below(max(min(loads // 2, wanted, most), 1)), adjacent)

    @property
    def threads(self) -> int:
        return max(THREADS, self.size * (1 if self.adjacent else _NEIGHBOURS))

    @property
    def per_block(self) -> int:
        return self.threads // self.size

    def position(self, k: Thread) -> tuple[Vec, Vec]:
        """The number of this thread's team among all, and its own within that."""
        if self.adjacent:
            return k.place // self.size, k.thread % self.size
        return k.block * self.per_block + k.thread % self.per_block, k.thread // self.per_block

    def combine(self, k: Thread, value: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """All of the team's values, in each of its threads. Every thread of the block must call it."""
        nearest, size = 1 if self.adjacent else self.per_block, len(value) * value.type.size
        board = k.shared(self.threads * size) if nearest * self.size > WARP and self.size > 1 else None
        for distance in (nearest << bit for bit in range(self.size.bit_length() - 1)):
            if board is None or distance < WARP:
                other = k.exchange(value, distance)
            else:
                (board + k.thread * size).store(value)
                k.barrier()
                other = (board + (k.thread ^ distance) * size).load(value.type, value.lanes)
                k.barrier()
            value = combine(value, other)
        return value
