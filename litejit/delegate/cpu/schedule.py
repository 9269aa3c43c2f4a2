"""From steps to the tables that the driver walks: the calls in phases and tasks, the weights, and the arena's plan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from litejit.delegate.aligned import LINE
from litejit.delegate.cpu import arena, driver
from litejit.delegate.cpu.bands import Tasks
from litejit.delegate.cpu.chains import form_chains
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.driver import REGION_BITS, Header, Region
from litejit.delegate.cpu.prefetch import with_prefetching
from litejit.delegate.cpu.steps import Address, Buffer, Call, Kernel, Step, constant
from litejit.delegate.cpu.weights import SEGMENT_BITS, WeightStore, gather
from litejit.graph import Tensor
from litejit.graph.limits import check_arena
from litejit.graph.sizes import round_up

Task = list[tuple[Step, Call]]


class Schedule:
    def __init__(self, steps: Sequence[Step], context: Context, store: WeightStore | None = None) -> None:
        self._home = context.home
        io = (*context.graph.inputs, *context.graph.outputs)
        self.io_sizes = tuple(tensor.nbytes for tensor in io)
        self._external = {tensor: Address(Buffer(region=Region.IO + number)) for number, tensor in enumerate(io)}
        self._internal: dict[Tensor, Buffer] = defaultdict(lambda: Buffer(region=Region.ARENA))
        self._step_numbers = {step: number for number, step in enumerate(steps)}
        self.kernels: dict[Kernel, int] = {}  # each with its number
        self.used: dict[Step, set[int]] = defaultdict(set)  # the numbers of each step's kernels

        chains = form_chains(steps, context)
        self.threads = min(context.threads, max((chain.tasks for chain in chains), default=1))
        tasks = [Tasks(chain, context, self._at) for chain in chains]
        scratch = arena.place(self._internal, chains, context.home, driver.job_size(self.threads))
        phases = _join_serial([task.calls for task in tasks])
        self.weights, self._positions = gather(_constants(phases), store)
        # To the driver, each segment but the first is one more input, which all the rows of a batch share.
        self._strides = (*self.io_sizes, *[0] * (len(self.weights.segments) - 1))
        regions = round_up(driver.regions_size(len(self._strides)), LINE)
        scratch_size = max((task.place(regions) for task in tasks), default=regions)
        self.arena_size = scratch + self.threads * scratch_size
        check_arena(self.arena_size)

        for thread in range(self.threads):
            self._prefetch(phases, thread)
        self.words = self._encode(phases)
        self.words[[Header.THREADS, Header.SCRATCH, Header.SCRATCH_SIZE]] = self.threads, scratch, scratch_size

    def _prefetch(self, phases: list[list[Task]], thread: int) -> None:
        tasks = []
        for phase in phases:
            first, end = (driver.first_task(len(phase), number, self.threads) for number in (thread, thread + 1))
            tasks += phase[first:end]
        calls = with_prefetching([call for task in tasks for _, call in task], self._positions)
        for task in tasks:
            task[:] = [(step, next(calls)) for step, _ in task]

    def _at(self, tensor: Tensor) -> Address:
        home = self._home(tensor)
        if home.constant and home not in self._external:
            self._external[home] = constant(home.value)
        return self._external.get(home) or Address(self._internal[home])

    def _encode(self, phases: list[list[Task]]) -> np.ndarray:
        tasks = [[word for step, call in task for word in self._call(step, call)] for phase in phases for task in phase]
        phases_at = len(Header) + len(self._strides)
        tasks_at = phases_at + len(phases)
        header = [0] * len(Header)
        header[Header.IO_COUNT], header[Header.PHASE_COUNT] = len(self._strides), len(phases)
        header[Header.PHASES], header[Header.TASKS] = phases_at, tasks_at
        positions = accumulate(map(len, tasks), initial=tasks_at + len(tasks) + 1)
        calls = (word for task in tasks for word in task)
        return np.array([*header, *self._strides, *accumulate(map(len, phases)), *positions, *calls], np.int64)

    def _call(self, step: Step, call: Call) -> list[int]:
        assert len(call.arguments) <= driver.MAX_ARGUMENTS
        number = self.kernels.setdefault(call.kernel, len(self.kernels))
        self.used[step].add(number)
        return [number, self._step_numbers[step], len(call.arguments), *map(self._argument, call.arguments)]

    def _argument(self, argument: Address | int) -> int:
        if not isinstance(argument, Address):
            return int(argument) << REGION_BITS
        buffer = argument.buffer
        if buffer.data is None and buffer.region != Region.WEIGHTS:
            return (buffer.offset + argument.offset) << REGION_BITS | buffer.region
        position = self._positions.get(buffer, 0) + argument.offset
        segment = (position + (1 << SEGMENT_BITS - 1)) >> SEGMENT_BITS  # the nearest, as an offset may be negative
        region = Region.IO + len(self.io_sizes) + segment - 1 if segment else Region.WEIGHTS
        return (position - (segment << SEGMENT_BITS)) << REGION_BITS | region


def _constants(phases: list[list[Task]]) -> Iterator[Buffer]:
    """In the order of their use."""
    arguments = (argument for phase in phases for task in phase for _, call in task for argument in call.arguments)
    return (at.buffer for at in arguments if isinstance(at, Address) and at.buffer.data is not None)


def _join_serial(phases: list[list[Task]]) -> list[list[Task]]:
    """Neighbouring phases of one task each need no barrier between them."""
    joined: list[list[Task]] = [[[]]]
    for phase in phases:
        if len(phase) == 1 == len(joined[-1]):
            joined[-1][0] += phase[0]
        else:
            joined.append(phase)
    return joined[1:] if len(joined) > 1 and not joined[0][0] else joined
