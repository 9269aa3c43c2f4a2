"""The rate of the tensor cores alone, against which a profile rates each step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit.codegen.dsl import Var
from litejit.codegen.dsl.gpu import WARP, Thread
from litejit.codegen.isa.ptx import MatrixUnit
from litejit.delegate.backend import StepInfo
from litejit.delegate.cuda.compiler import generate
from litejit.delegate.cuda.driver import Device
from litejit.delegate.cuda.executable import CudaExecutable
from litejit.delegate.cuda.program import Argument, Grid, Launch, Program
from litejit.delegate.cuda.steps import Kernel

TURNS = 2048
_TILES = 8  # independent sums, which hide the unit's latency
_BLOCKS = 4  # for each multiprocessor


@dataclass(frozen=True)
class Busy(Kernel):
    unit: MatrixUnit
    blocks: int
    turns: int

    @property
    def grid(self) -> Grid:
        return Grid(self.blocks, 1)

    def emit(self, k: Thread) -> None:
        target, word = k.pointer(written=True), self.unit.operand(k.lane)
        tiles = [[Var(k.constant(self.unit.sums, number)) for _ in range(4)] for number in range(_TILES)]
        with k.loop(self.turns):
            for tile in tiles:
                self.unit.accumulate(tile, [word] * 4, [word] * 2)
        first, *rest = (total.value for tile in tiles for total in tile)
        (target + k.place * 4).store(sum(rest, first))


def measure(device: Device, unit: MatrixUnit) -> float:
    """In GMAC/s."""
    kernel = Busy(unit, _BLOCKS * device.multiprocessors, TURNS)
    (symbol, ptx), threads = generate(kernel), kernel.blocks * kernel.threads
    schedule = (Launch(0, symbol, kernel.threads, kernel.grid, (Argument(0, 0, 0),)),)
    program = Program(
        {symbol: ptx}, {1: schedule}, np.zeros(0, np.uint8), 0, (), (4 * threads,), (StepInfo((), (), "", 0),)
    )
    frame = CudaExecutable(program, device.ordinal).allocate()
    frame.bind([np.empty(threads, np.uint32)])
    macs = threads // WARP * TURNS * _TILES * 16 * 8 * 32 // unit.inputs.size
    return macs / min(frame.profile()[0][0] for _ in range(3)) / 1e9
