"""A batch whose rows are dealt to threads. Each runs whole rows of a one-thread program, in an arena of its own.

Threads then never meet and compute nothing twice, so this scales further than sharing each row does.

    int32 deal(table, arena, io, pool)

stands in for the driver's `run`, and calls it. The arena has a job, and then each thread's copy of `io` and its arena.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from functools import cache

import numpy as np

from litejit.codegen import isa as isas
from litejit.codegen.dsl import Function, Ptr, maximum, minimum
from litejit.codegen.dsl.machine import Library
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.backend import Executable
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.driver import WAKING, Io, Job, link, word
from litejit.delegate.cpu.executable import CpuExecutable, Entry
from litejit.delegate.cpu.program import Program
from litejit.graph.sizes import ceil_div, round_up

_DEAL, _TAKE = "litejit_deal", "litejit_take"
_Table = IntEnum("_Table", "RUN MODEL THREADS IO_WORDS IO_SIZE STRIDE", start=0)
_NEXT_ROW = driver.job_size(driver.MAX_THREADS)  # an offset in the arena
_FIRST_THREAD = _NEXT_ROW + LINE

_CHUNKS = 32  # of rows, that a thread takes of a long batch: few enough to cost nothing, and enough to finish together
_MOST_MEMORY = 1 << 30  # for the arenas of all threads


def for_batch(shared: Executable, rows: int, threads: int, alone: Callable[[], Executable]) -> Executable:
    """The faster way to run so many rows of an executable with no state. `alone` gives its form for one thread."""
    if not isinstance(shared, CpuExecutable) or shared.program.block_count > 1:  # a loop must be able to pause
        return shared
    program, threads = shared.program, min(threads, rows)
    dealt = dealt_cycles(program.cycles_alone, rows, threads)
    if dealt >= rows * program.cycles or threads * shared.arena_size > _MOST_MEMORY:
        return shared
    single = shared if program.threads == 1 else alone()
    assert isinstance(single, CpuExecutable)
    return DealtExecutable(single.program, threads)


def dealt_cycles(alone: float, rows: int, threads: int) -> float:
    return ceil_div(rows, threads) * alone + WAKING


class DealtExecutable(CpuExecutable):
    def __init__(self, program: Program, threads: int) -> None:
        super().__init__(program)
        io_words = Io.TENSORS + len(program.io_sizes) + len(self.shared_weights)
        io_size = round_up(8 * io_words, LINE)
        stride = round_up(io_size + program.arena_size, 2 * LINE)
        self._single = self.model
        self.model = np.array([self._run, self._single.ctypes.data, threads, io_words, io_size, stride], np.uint64)
        self.entry = Entry(_library(isas.select(program.isa)).address(_DEAL))
        self.arena_size, self.max_rows = _FIRST_THREAD + threads * stride, threads * self.max_rows
        self._start_workers(threads)


@cache
def _library(isa: Isa) -> Library:
    return Library(isa.machine().object([_deal(isa), _take()]))


def _deal(isa: Isa) -> Function:
    k = Function(_DEAL, 4)
    table, job, io, pool = k.parameters
    driver.begin_job(job, table, io, pool)
    (job + _NEXT_ROW).store(k.index(0))
    driver.with_workers(k, isa, job, minimum(word(table, _Table.THREADS), word(io, Io.ROWS)), _TAKE)
    k.leave(word(job, Job.STATUS))
    return k


def _take() -> Function:
    """take(ticket, number): run rows until none are left, or one has failed."""
    k = Function(_TAKE, 2)
    job, number = driver.job_and_thread(k)
    table, io, status = link(job, Job.MODEL), link(job, Job.IO), job + 8 * Job.STATUS
    own_io = job + _FIRST_THREAD + number * word(table, _Table.STRIDE)
    with k.loop(word(table, _Table.IO_WORDS)) as index:
        (own_io + index * 8).store(word(io, index))
    rows = word(io, Io.ROWS)
    chunk = maximum(rows // (word(table, _Table.THREADS) * _CHUNKS), 1)
    with k.forever() as leave_if:
        first = (job + _NEXT_ROW).fetch_add(chunk)
        leave_if((first >= rows) | status.acquire().differs(0))
        (own_io + 8 * Io.ROW).store(first)
        (own_io + 8 * Io.ROWS).store(minimum(first + chunk, rows))
        arena = own_io + word(table, _Table.IO_SIZE)
        failed = k.call(link(table, _Table.RUN), link(table, _Table.MODEL), arena, own_io, Ptr.at(k.index(0)))
        with k.when(failed.differs(0)):
            status.exchange_if(0, failed)
    return k
