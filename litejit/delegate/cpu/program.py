"""A compiled partition as plain data, which the JIT loads, the cache stores and the exporter writes out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class StepInfo:
    """What a profile or a listing says about one step."""

    nodes: tuple[int, ...]  # the file's indices of the nodes that it covers
    operators: tuple[str, ...]  # their names
    kernel: str  # the kernel and its schedule, in words
    symbols: tuple[str, ...]  # the functions that it calls
    macs: int
    traffic: int  # bytes read and written
    integer: bool  # whether its multiply-adds are 8-bit


@dataclass(frozen=True, eq=False)
class Program:
    """Code, constants and the schedule that ties them together. It holds no addresses."""

    isa: str
    threads: int  # how many threads the schedule can keep busy
    objects: tuple[bytes, ...]  # relocatable object files that define `symbols`
    symbols: tuple[str, ...]  # the driver's functions, then the kernels in the order that `schedule` numbers them
    weights: np.ndarray  # uint8
    schedule: np.ndarray  # int64; see `litejit.delegate.cpu.driver`
    arena_size: int
    io_sizes: tuple[int, ...]  # bytes of each of the partition's inputs, then of each output
    steps: tuple[StepInfo, ...]
