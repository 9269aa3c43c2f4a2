"""From steps to the tables that the driver walks: the calls in blocks, phases and tasks, and where data lies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from litejit.delegate.aligned import LINE
from litejit.delegate.common import arena
from litejit.delegate.common.context import Context
from litejit.delegate.cpu import driver, liveness
from litejit.delegate.cpu.bands import Tasks
from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.chains import Chain, cycles, form_chains
from litejit.delegate.cpu.clipping import clipped
from litejit.delegate.cpu.driver import REGION_BITS, Header, Region
from litejit.delegate.cpu.prefetch import with_prefetching
from litejit.delegate.cpu.sharing import Sharing
from litejit.delegate.cpu.steps import Address, Buffer, Call, Kernel, Step, constant
from litejit.delegate.cpu.weights import SEGMENT_BITS, WeightStore, gather
from litejit.graph import Tensor
from litejit.graph.limits import check_arena
from litejit.graph.sizes import round_up

# Bytes, at most, between two threads' scratch memory. A core that follows a long stride prefetches far past the end of
# its own, and would take the next thread's lines: 400 KB past, on a Zen 5 with Winograd's products.
SCRATCH_GAP = 2**20

Task = list[tuple[Step, Call]]
Phase = list[Task]

_CALL_CYCLES = 30  # what the driver spends on a step, or on a jump


class Schedule:
    def __init__(self, blocks: Sequence[Block], context: Context, store: WeightStore | None = None) -> None:
        self._home, self._offset = context.home, context.offset
        io = (*context.graph.inputs, *context.graph.outputs)
        self.io_sizes = tuple(tensor.nbytes for tensor in io)
        self._external = {tensor: Address(Buffer(region=Region.IO + number)) for number, tensor in enumerate(io)}
        self._internal: dict[Tensor, Address] = {}
        self._arena: dict[Buffer, tuple[int, range]] = {}  # the size and the life of each
        self.kernels: dict[Kernel, int] = {}  # each with its number
        self.used: dict[Step, set[int]] = defaultdict(set)  # the numbers of each step's kernels
        self.clipped: dict[Step, list[bool]] = defaultdict(list)  # whether each call is, for a step that `clips`

        chains, self.cycles_alone = form_chains(blocks, context)
        self.cycles = sum(map(cycles, chains.values()))
        chains = self._share_buffers(chains, context)
        self.blocks = {block: number for number, block in enumerate(blocks)}
        self.steps = {step: block for block in blocks for chain in chains[block] for step in chain.steps}
        self._step_numbers = {step: number for number, step in enumerate(self.steps)}
        self.threads = min(context.threads, max((chain.tasks for some in chains.values() for chain in some), default=1))
        tasks = {block: [Tasks(chain, context, self._at) for chain in chains[block]] for block in blocks}
        scratch = arena.place(self._arena, driver.job_size(self.threads))
        phases = {block: _join_serial([task.calls for task in tasks[block]]) for block in blocks}
        self.weights, self._positions = gather(_constants(p for some in phases.values() for p in some), store)
        # To the driver, each segment but the first is one more input, which all the rows of a batch share.
        self._strides = (*self.io_sizes, *[0] * (len(self.weights.segments) - 1))
        regions = round_up(driver.regions_size(len(self._strides)), LINE)
        scratch_size = max((task.place(regions) for some in tasks.values() for task in some), default=regions)
        gap = min(2 * scratch_size, SCRATCH_GAP)
        scratch_size += gap
        self.arena_size = scratch + self.threads * scratch_size - gap
        check_arena(self.arena_size)

        for some in phases.values():
            for thread in range(self.threads):
                self._prefetch(some, thread, context.isa.caches.l2)
        calls = (call for some in phases.values() for phase in some for task in phase for call in task)
        self._sharing = Sharing(calls, context.isa)
        self.words = self._encode(phases)
        self.words[[Header.THREADS, Header.SCRATCH, Header.SCRATCH_SIZE]] = self.threads, scratch, scratch_size

    def _share_buffers(self, chains: dict[Block, list[Chain]], context: Context) -> dict[Block, list[Chain]]:
        """Give each tensor in the arena its buffer. Gives the chains, less the copies from a buffer to itself."""
        banded = {
            self._home(step.outputs[0]) for some in chains.values() for chain in some for step in chain.steps[:-1]
        }
        lives = liveness.find_lives(chains, self._home)
        innermost_first = sorted(chains, key=lambda block: -block.loops)
        copies = [step for block in innermost_first for step in block.steps if step.copies]
        self.in_place = tuple(liveness.in_place(context.graph, lives, copies, self._home))
        lives = {x: life for x, life in lives.items() if x not in banded and not context.is_external(x)}
        groups, needless = liveness.coalesce(lives, copies, self._home)
        for group in groups:
            buffer, life = Buffer(region=Region.ARENA), lives[group[0]]
            self._internal.update(dict.fromkeys(group, Address(buffer)))
            self._arena[buffer] = group[0].nbytes, range(life[0].start, life[-1].stop)
        return {block: [chain for chain in some if chain.steps[0] not in needless] for block, some in chains.items()}

    def _prefetch(self, phases: list[Phase], thread: int, l2: int) -> None:
        tasks = []
        for phase in phases:
            first, end = (driver.first_task(len(phase), number, self.threads) for number in (thread, thread + 1))
            tasks += phase[first:end]
        calls = with_prefetching([call for task in tasks for _, call in task], self._positions, l2)
        for task in tasks:
            task[:] = [(step, next(calls)) for step, _ in task]

    def _at(self, tensor: Tensor) -> Address:
        home = self._home(tensor)
        if home.constant and home not in self._external:
            self._external[home] = constant(home.value)
        return (self._external.get(home) or self._internal[home]) + self._offset(tensor)

    def _encode(self, by_block: dict[Block, list[Phase]]) -> np.ndarray:
        phases = [phase for some in by_block.values() for phase in some]
        tasks = [[word for step, call in task for word in self._call(step, call)] for phase in phases for task in phase]
        blocks_at = len(Header) + len(self._strides)
        phases_at = blocks_at + len(by_block) * len(driver.Block)
        tasks_at = phases_at + len(phases) + 1
        header = [0] * len(Header)
        header[Header.IO_COUNT], header[Header.STEP_COUNT] = len(self._strides), len(self.steps)
        header[Header.BLOCKS], header[Header.PHASES], header[Header.TASKS] = blocks_at, phases_at, tasks_at
        first_tasks = list(accumulate(map(len, phases), initial=0))
        positions = list(accumulate(map(len, tasks), initial=tasks_at + len(tasks) + 1))

        blocks, first = [], 0
        for block, some in by_block.items():
            end = first + len(some)
            blocks += self._block(block, some, first, end, *(positions[first_tasks[at]] for at in (first, end)))
            first = end
        calls = (word for task in tasks for word in task)
        return np.array([*header, *self._strides, *blocks, *first_tasks, *positions, *calls], np.int64)

    def _block(self, block: Block, phases: list[Phase], *bounds: int) -> list[int]:
        """The words of a `driver.Block`."""
        shared = any(len(phase) > 1 for phase in phases)
        cost = _CALL_CYCLES + sum(int(step.cycles) + _CALL_CYCLES for step in block.steps if step in self.steps)
        flag = self._internal[self._home(block.flag)].buffer.offset if block.flag else 0
        ways = block.taken or block.following, block.following
        return [*bounds, shared, cost, flag, *(self.blocks[way] if way else driver.END for way in ways)]

    def _call(self, step: Step, call: Call) -> list[int]:
        assert len(call.arguments) <= driver.MAX_ARGUMENTS
        call = self._sharing.shared(call)
        number = self.kernels.setdefault(call.kernel, len(self.kernels))
        self.used[step].add(number)
        if step.clips:
            self.clipped[step].append(call.clip is not None)
            call = clipped(call, number)
            number = self.kernels.setdefault(call.kernel, len(self.kernels))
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


def _constants(phases: Iterable[Phase]) -> Iterator[Buffer]:
    """In the order of their use."""
    arguments = (argument for phase in phases for task in phase for _, call in task for argument in call.arguments)
    return (at.buffer for at in arguments if isinstance(at, Address) and at.buffer.data is not None)


def _join_serial(phases: list[Phase]) -> list[Phase]:
    """Neighbouring phases of one task each need no barrier between them."""
    joined: list[Phase] = [[[]]]
    for phase in phases:
        if len(phase) == 1 == len(joined[-1]):
            joined[-1][0] += phase[0]
        else:
            joined.append(phase)
    return joined[1:] if len(joined) > 1 and not joined[0][0] else joined
