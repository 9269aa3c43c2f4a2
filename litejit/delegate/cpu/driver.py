"""The native code that walks a schedule, alone or with the pool's workers.

    int32 run(model, arena, io, pool)

`model` points at the addresses of the schedule, the weights and each kernel. `io` has the words of `Io`. `pool` may be
null. The result is 0, 1 + the number of the first step that failed, or `PAUSED`. No call starts after a failure.

A schedule is int64 words: a `Header`, the size of each input and output, each `Block`, the number of tasks before each
phase and in all, the position of each task's first call and of the end of the last, and the calls. A call is its
kernel, its step and the count of its arguments, then each as `offset << REGION_BITS | region`.

The calling thread alone follows the jumps between blocks. It offers a block to the workers if that has work for them.

A phase ends when its tasks are done, not when every thread has arrived, so a worker that wakes late or never costs
nothing: the others take its tasks.

Exports from different versions may share a pool, so one's `serve` must understand another's `run`. All that they have
in common is `MAX_THREADS`, `Pool`, `Worker`, a worker's states and `Ticket`. None of those may change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TypeVar

from litejit.codegen.dsl import Function, Ptr, Var, Vec, boolean, i64, maximum, u8
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE

Number = TypeVar("Number", int, Vec)

RUN, SERVE, _WORK = "litejit_run", "litejit_serve", "litejit_work"
REGION_BITS = 20  # room for a region for each tensor that a file may have
MAX_ARGUMENTS = 64
MAX_THREADS = 64
WAKING = 30_000  # the least cycles that threads must save for a call to be worth offering to them

Region = IntEnum("Region", "NUMBER WEIGHTS ARENA SCRATCH IO", start=0)  # IO + i is input or output i
Header = IntEnum("Header", "THREADS IO_COUNT STEP_COUNT BLOCKS PHASES TASKS SCRATCH SCRATCH_SIZE", start=0)
Model = IntEnum("Model", "SCHEDULE WEIGHTS KERNELS", start=0)
Pool = IntEnum("Pool", "COUNT WAIT POST YIELD WORKERS", start=0)  # three functions, then the workers' addresses
Worker = IntEnum("Worker", "STATE SIGNAL POOL", start=0)


class Ticket(IntEnum):
    """What a worker is offered. It adds 1 to the `COUNT`, and calls `WORK` with the ticket and the sum."""

    WORK = 3
    COUNT = 6


class Block(IntEnum):
    FIRST_PHASE = 0
    END_PHASE = 1
    FIRST_CALL = 2  # a position
    END_CALL = 3
    SHARED = 4  # whether any phase has several tasks
    CYCLES = 5  # a rough cost
    FLAG = 6  # the offset in the arena of the byte that chooses the next block
    IF_TRUE = 7  # a block's number, or `END`
    IF_FALSE = 8


class Io(IntEnum):
    PAUSE_AFTER = 0  # cycles, or 0 for never
    ROW = 1  # where to start, which a pause sets to where it stopped
    BLOCK = 2
    TICKS = 3  # null, or the address of a profile's counters: the time of each step, then the runs of each block
    ROWS = 4  # how many times to run, each on the next row of every input and output
    TENSORS = 5  # from here on, the address of each input and output


END = PAUSED = -1

# A worker's state is one of these, the address of a ticket that it is offered, or that address + 1 while it helps.
# Only an exported pool retires its workers.
IDLE, ASLEEP, RETIRED = 0, 2, 4

# The arena begins with the job. Each thread then has two cache lines: `_ticket` with `_cursor`, and `_tally`.
Job = IntEnum("Job", "MODEL IO POOL ROW BLOCK STATUS", start=0)

_SPINS_BEFORE_STEALING = 32  # under a microsecond, in which an owner that is awake begins its share
_SPINS_BEFORE_SLEEP = 8000  # some hundreds of microseconds, enough to bridge calls in a loop
_SPINS_BEFORE_YIELD = 1000


def job_size(threads: Number) -> Number:
    return threads * (2 * LINE) + LINE


def io_header(rows: int) -> list[int]:
    """The words of `io` before the addresses, for a plain run."""
    return [rows if field is Io.ROWS else 0 for field in Io if field < Io.TENSORS]


def write_io(io: Ptr, rows: int, tensors: Sequence[Ptr]) -> None:
    for index, value in enumerate([*map(io.k.index, io_header(rows)), *(tensor.address for tensor in tensors)]):
        (io + 8 * index).store(value)


def regions_size(io_count: int) -> int:
    """Each thread's scratch memory begins with the addresses of the regions."""
    return 8 * (Region.IO + io_count)


def first_task(count: Number, thread: Number, threads: Number) -> Number:
    """Where a thread's own share of a phase's `count` tasks begins."""
    return (count * thread + threads - 1) // threads


def word(table: Ptr, index: int | Vec) -> Vec:
    return (table + index * 8).load(i64)


def link(table: Ptr, index: int | Vec) -> Ptr:
    return (table + index * 8).pointer()


def kernel_address(arena: Ptr, number: Vec) -> Ptr:
    return link(link(arena, Job.MODEL), number + Model.KERNELS)


def _spin_until(
    k: Function, isa: Isa, pool: Ptr, ready: Callable[[], Vec], meanwhile: Callable[[Vec], None] = lambda spins: None
) -> None:
    spins = Var(k.index(0))
    with k.forever() as leave_if:
        leave_if(ready())
        meanwhile(spins.value)
        isa.pause(k)
        spins.value += 1
        with k.when(spins.value > _SPINS_BEFORE_YIELD):  # whoever we wait for may need this core
            k.call(link(pool, Pool.YIELD))


class _Thread:
    """One thread's view of the job."""

    def __init__(self, k: Function, job: Ptr, number: Vec) -> None:
        self.k, self.job = k, job
        self.model, self.io = link(job, Job.MODEL), link(job, Job.IO)
        self.schedule = schedule = link(self.model, Model.SCHEDULE)
        self.ticks = link(self.io, Io.TICKS)
        self.regions = job + word(schedule, Header.SCRATCH) + number * word(schedule, Header.SCRATCH_SIZE)
        for region, address in enumerate([k.index(0), word(self.model, Model.WEIGHTS), job.address]):
            (self.regions + 8 * region).store(address)
        (self.regions + 8 * Region.SCRATCH).store(self.regions.address)

    def go_to_row(self, row: Vec) -> None:
        with self.k.loop(word(self.schedule, Header.IO_COUNT)) as index:
            start = word(self.io, index + Io.TENSORS) + row * word(self.schedule, index + len(Header))
            (self.regions + (index + Region.IO) * 8).store(start)

    def first_task(self, phase: Vec) -> Vec:
        return word(self.schedule, word(self.schedule, Header.PHASES) + phase)

    def first_call(self, task: Vec) -> Vec:
        return word(self.schedule, word(self.schedule, Header.TASKS) + task)

    def run_calls(self, start: Vec, stop: Vec) -> None:
        k, schedule = self.k, self.schedule
        arguments, position = k.stack(8 * MAX_ARGUMENTS), Var(start)
        profiling = self.ticks.address.differs(0)
        with k.forever() as leave_if:
            leave_if((position.value >= stop) | (self.job + 8 * Job.STATUS).acquire().differs(0))
            call = schedule + position.value * 8
            kernel, step, count = (word(call, index) for index in range(3))
            with k.loop(count) as index:
                packed = word(call, index + 3)
                region = word(self.regions, packed & ((1 << REGION_BITS) - 1))
                (arguments + index * 8).store(region + (packed >> REGION_BITS))
            self._count_ticks(profiling, step, -1)
            with k.when(k.call(link(self.model, kernel + Model.KERNELS), arguments).differs(0)):
                (self.job + 8 * Job.STATUS).exchange_if(0, step + 1)
            self._count_ticks(profiling, step, 1)
            position.value += count + 3

    def _count_ticks(self, profiling: Vec, step: Vec, sign: int) -> None:
        with self.k.when(profiling):
            (self.ticks + step * 8).fetch_add(self.k.intrinsic("llvm.readcyclecounter", i64, None) * sign)


def _ticket(job: Ptr, thread: Vec) -> Ptr:
    return job + job_size(thread)


def job_and_thread(k: Function) -> tuple[Ptr, Vec]:
    """In a function that is a ticket's `WORK`."""
    ticket, thread = (parameter.address for parameter in k.parameters)
    return Ptr.at(ticket - job_size(thread)), thread


def _cursor(job: Ptr, thread: Vec) -> Ptr:
    """The next task of a thread's own share. It only grows. It is a word that the ticket leaves free."""
    return _ticket(job, thread)


def _tally(job: Ptr, thread: Vec) -> Ptr:
    """How many of the block's tasks a thread has done. With one count for all, threads would queue for its line."""
    return _cursor(job, thread) + LINE


def _work(isa: Isa) -> Function:
    """work(ticket, number): take tasks, one's own share of each phase first, until the block is done."""
    k = Function(_WORK, 2)
    job, number = job_and_thread(k)
    thread, block = _Thread(k, job, number), link(job, Job.BLOCK)
    thread.go_to_row(word(job, Job.ROW))
    threads, first_phase = word(thread.schedule, Header.THREADS), word(block, Block.FIRST_PHASE)
    earlier, tally, patience = thread.first_task(first_phase), Var(k.index(0)), Var(k.index(_SPINS_BEFORE_STEALING))
    with isa.float_mode(k), k.loop(word(block, Block.END_PHASE), first_phase) as phase:
        begin, end = thread.first_task(phase), thread.first_task(phase + 1)

        def all_done() -> Vec:
            total = Var(earlier)
            with k.loop(threads) as other:
                total.value += _tally(job, other).acquire()
            return total.value >= end

        def take_share(owner: Vec) -> None:
            first, stop = (begin + first_task(end - begin, n, threads) for n in (owner, owner + 1))
            with k.forever() as leave_if:
                seen = _cursor(job, owner).acquire()
                task = maximum(seen, first)
                leave_if(task >= stop)
                with k.when(_cursor(job, owner).exchange_if(seen, task + 1)):
                    thread.run_calls(thread.first_call(task), thread.first_call(task + 1))
                    tally.value += 1
                    _tally(job, number).release(tally.value)

        def steal_when_due(spins: Vec) -> None:
            """A task's data is in its owner's cache, so wait before stealing, unless the last try found work."""
            with k.when(spins.equals(patience.value)):
                before = tally.value
                with k.loop(threads, 1) as distance:
                    take_share((number + distance) % threads)
                patience.value = (tally.value > before).select(k.index(0), k.index(_SPINS_BEFORE_STEALING))

        take_share(number)
        _spin_until(k, isa, link(job, Job.POOL), all_done, steal_when_due)
    return k


def _share(k: Function, isa: Isa, thread: _Thread, row: Vec, block: Ptr) -> None:
    """Run one row's block with the help of the pool."""
    job, threads = thread.job, word(thread.schedule, Header.THREADS)
    with k.loop(threads) as owner:
        for counter in _cursor(job, owner), _tally(job, owner):
            counter.store(k.index(0))
    (job + 8 * Job.ROW).store(row)
    (job + 8 * Job.BLOCK).store(block.address)
    with_workers(k, isa, job, threads, _WORK)


def begin_job(job: Ptr, model: Ptr, io: Ptr, pool: Ptr) -> None:
    for field, value in ((Job.MODEL, model), (Job.IO, io), (Job.POOL, pool)):
        (job + 8 * field).store(value.address)
    (job + 8 * Job.STATUS).store(job.k.index(0))


def with_workers(k: Function, isa: Isa, job: Ptr, threads: Vec, work: str) -> None:
    """Offer a job to free workers, work on it as thread 0, and see that all have let go of it.

    They are numbered in the pool's order, so each gets the same tasks in every run, and finds their weights in cache.
    """
    pool = link(job, Job.POOL)
    workers, number = (pool + 8 * Pool.COUNT).acquire(), Var(k.index(1))
    with k.loop(workers) as index, k.when(number.value < threads):
        worker = link(pool, index + Pool.WORKERS)
        state = worker.acquire()
        free = state.equals(IDLE) | state.equals(ASLEEP)
        with k.when(free):
            ticket = _ticket(job, number.value)
            (ticket + 8 * Ticket.WORK).store(Ptr(k, f"@{work}").address)
            (ticket + 8 * Ticket.COUNT).store(number.value - 1)
            with k.when(worker.exchange_if(state, ticket.address)):
                number.value += 1
                with k.when(state.equals(ASLEEP)):
                    k.call(link(pool, Pool.POST), link(worker, Worker.SIGNAL))
    k.call(work, _ticket(job, k.index(0)), Ptr.at(k.index(0)))

    def ours(state: Vec) -> Vec:
        return (state > job.address) & (state < _ticket(job, number.value).address)

    with k.loop(workers) as index:
        worker = link(pool, index + Pool.WORKERS)
        state = worker.acquire()
        with k.when(ours(state) & (state & 1).equals(0)):
            worker.exchange_if(state, IDLE)
        _spin_until(k, isa, pool, lambda: ~ours(worker.acquire()))


def _run(isa: Isa) -> Function:
    k = Function(RUN, 4)
    model, job, io, pool = k.parameters
    begin_job(job, model, io, pool)
    thread = _Thread(k, job, k.index(0))
    schedule, rows, pause_after = thread.schedule, word(io, Io.ROWS), word(io, Io.PAUSE_AFTER)
    blocks = schedule + word(schedule, Header.BLOCKS) * 8
    row, number, spent = Var(word(io, Io.ROW)), Var(word(io, Io.BLOCK)), Var(k.index(0))
    with isa.float_mode(k), k.forever() as stop_if:
        stop_if(row.value >= rows)
        thread.go_to_row(row.value)
        with k.forever() as end_row_if:
            block = blocks + number.value * (8 * len(Block))
            shared = word(block, Block.SHARED).differs(0) & pool.address.differs(0)
            with k.when(shared):
                _share(k, isa, thread, row.value, block)
            with k.when(~shared):
                thread.run_calls(word(block, Block.FIRST_CALL), word(block, Block.END_CALL))
            with k.when(thread.ticks.address.differs(0)):
                (thread.ticks + (word(schedule, Header.STEP_COUNT) + number.value) * 8).fetch_add(1)
            stop_if(word(job, Job.STATUS).differs(0))
            flag = (job + word(block, Block.FLAG)).load(u8).differs(0)
            number.value = flag.select(word(block, Block.IF_TRUE), word(block, Block.IF_FALSE))
            end_row_if(number.value.equals(END))
            spent.value += word(block, Block.CYCLES)
            with k.when(pause_after.differs(0) & (spent.value > pause_after)):
                (io + 8 * Io.ROW).store(row.value)
                (io + 8 * Io.BLOCK).store(number.value)
                (job + 8 * Job.STATUS).store(k.index(PAUSED))
                stop_if(k.constant(boolean, True))
        row.value += 1
        number.value = 0
    k.leave(word(job, Job.STATUS))
    return k


def _serve(isa: Isa) -> Function:
    """serve(worker): a worker thread's whole life."""
    k = Function(SERVE)
    worker = k.parameters[0]
    spins = Var(k.index(0))
    with k.forever() as leave_if:
        state = worker.acquire()
        leave_if(state.equals(RETIRED))
        with k.when(state.differs(IDLE)), k.when(worker.exchange_if(state, state + 1)):
            ticket = Ptr.at(state)
            k.call(link(ticket, Ticket.WORK), ticket, Ptr.at((ticket + 8 * Ticket.COUNT).fetch_add(1) + 1))
            worker.release(IDLE)
            spins.value = 0
        isa.pause(k)
        spins.value += 1
        with k.when(spins.value > _SPINS_BEFORE_SLEEP), k.when(worker.exchange_if(IDLE, ASLEEP)):
            # Whoever ends this state posts exactly once.
            k.call(link(link(worker, Worker.POOL), Pool.WAIT), link(worker, Worker.SIGNAL), k.index(1))
            spins.value = 0
    return k


def functions(isa: Isa) -> list[Function]:
    """`RUN`, `SERVE`, and the function that both call."""
    return [_run(isa), _serve(isa), _work(isa)]
