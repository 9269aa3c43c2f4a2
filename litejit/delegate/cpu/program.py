"""A compiled partition as plain data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.delegate.backend import StepInfo
from litejit.delegate.cpu.weights import Weights


@dataclass(frozen=True, eq=False)
class Program:
    """Code, constants and the schedule that ties them together. It holds no addresses."""

    isa: str
    threads: int  # how many threads the schedule can keep busy
    cycles: float  # an estimate of one run's time with those
    cycles_alone: float  # and with the best schedule of the same steps for one thread
    objects: tuple[bytes, ...]  # relocatable object files that define `symbols`
    symbols: tuple[str, ...]  # the driver's functions, then the kernels in the order that `schedule` numbers them
    weights: Weights
    schedule: np.ndarray  # int64; see `litejit.delegate.cpu.driver`
    arena_size: int
    io_sizes: tuple[int, ...]  # bytes of each of the partition's inputs, then of each output
    in_place: tuple[tuple[int, int], ...]  # see `Executable`
    steps: tuple[StepInfo, ...]
    blocks: tuple[int, ...]  # the number of each step's block
    block_count: int
