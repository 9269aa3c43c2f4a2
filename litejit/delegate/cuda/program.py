"""A partition, compiled for the GPU. It has no address in it, so the disk cache holds it as it is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litejit.delegate.backend import StepInfo
from litejit.graph.sizes import ceil_div

WEIGHTS, ARENA = -2, -1  # regions; those from 0 on are the partition's inputs, and then its outputs


class Grid(NamedTuple):
    """Each row has `items` pieces of work, and a block takes `per_block` of them, `copies` times over."""

    items: int
    per_block: int
    copies: int = 1

    def blocks(self, rows: int) -> int:
        return ceil_div(rows * self.items, self.per_block) * self.copies


class Argument(NamedTuple):
    """An address. A tensor holds all its rows together, so in the arena `start` counts once for each row."""

    region: int
    start: int
    offset: int


class Launch(NamedTuple):
    step: int
    symbol: str
    threads: int  # of a block
    grid: Grid
    arguments: tuple[Argument, ...]  # after the number of rows

    @property
    def is_inner(self) -> bool:
        """Whether it touches no input and no output, whose addresses change from call to call."""
        return all(argument.region < 0 for argument in self.arguments)


@dataclass(frozen=True, eq=False)
class Program:
    kernels: dict[str, str]  # PTX, by symbol
    schedules: dict[int, tuple[Launch, ...]]  # by the fewest rows that each suits; any of them can run any number
    weights: np.ndarray
    arena_size: int  # for one row, as are the next
    input_sizes: tuple[int, ...]
    output_sizes: tuple[int, ...]
    steps: tuple[StepInfo, ...]

    @property
    def most_rows(self) -> int:
        """For which the threads of every launch can be numbered in 32 bits."""
        threads = (x.grid.blocks(1) * x.threads for schedule in self.schedules.values() for x in schedule)
        return 2**32 // max(threads, default=1)

    def launches(self, rows: int) -> tuple[Launch, ...]:
        return self.schedules[max(least for least in self.schedules if least <= rows)]
