"""Which neighbouring steps run together in bands, and how each such chain is dealt to threads."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.costs import SPILLED_BYTE, with_weights
from litejit.delegate.cpu.demand import Demand, columns_needed
from litejit.delegate.cpu.driver import WAKING
from litejit.delegate.cpu.steps import Step
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up, share

BARRIER = 1300  # cycles for threads to meet at the end of a phase; timed between distant cores of a Zen 5
TURNS = 16  # that a loop is taken to make, over which the cost of waking is spread
LONGEST_CHAIN = 6
# A thread's share is cut into several tasks, so that others can take over from a slow or small core.
SPARE_ROUNDS = 4  # up to this many, where they cost next to nothing
SHORTEST_TASK, MOST_REPEATED = 60_000, 0.015  # which means this long, and with this share of the work done twice
LONGEST_TASK = 3_000_000  # longer ones are cut up in any case
CLIPPED_ROUNDS = 4  # and so are those of which a true length may leave only the first with any work


class Grid(NamedTuple):
    """Into how many parts a step's rows and its columns are cut."""

    rows: int = 1
    columns: int = 1
    unit: int = 0  # which of the step's `units` the rows are cut at


_SERIAL = Grid()


@frozen
class Chain:
    """Steps of which only the last one's outputs are ever whole.

    Each part of the last one's `grid` is a task, which also computes as much of the earlier steps as it needs.
    """

    steps: Sequence[Step]
    grid: Grid = _SERIAL
    cycles: float = 0  # an estimate of the time that its busiest thread takes

    @property
    def tasks(self) -> int:
        return self.grid.rows * self.grid.columns


class _Candidate(NamedTuple):
    """A chain's costs, of which some depend on the grid of the chain before it."""

    length: int  # in steps
    cycles: float
    read: float = 0  # bytes that a task reads of tensors that may still be in the caches of the cores that wrote them
    readable: int = 0  # the size of those tensors

    def after(self, before: Grid, grid: Grid) -> float:
        if before == grid == _SERIAL:
            return self.cycles
        own = self.readable / (max(before.rows, grid.rows) * max(before.columns, grid.columns))
        return self.cycles + BARRIER + SPILLED_BYTE * max(0, self.read - own)


class _Path(NamedTuple):
    """The cheapest chains up to some step, among those that end on one grid."""

    total: float
    length: int = 0  # of the last chain
    before: Grid = _SERIAL  # the grid of the chain before that


def form_chains(blocks: Sequence[Block], context: Context) -> tuple[dict[Block, list[Chain]], float]:
    """The cheapest way to cut each block's steps into chains, and the cycles that all would take on one thread."""
    last_reader = {context.home(tensor): step for block in blocks for step in block.steps for tensor in step.inputs}
    writers = Counter(context.home(tensor) for block in blocks for step in block.steps for tensor in step.outputs)
    planner, found, cycles_alone = _Planner(last_reader, writers, context), {}, 0.0
    for block in blocks:
        found[block] = alone = planner.cheapest(block.steps, 1)
        cycles_alone += cycles(alone)
        if context.threads > 1:
            shared = planner.cheapest(block.steps, context.threads)
            if cycles(shared) + (WAKING / TURNS + BARRIER if block.loops else WAKING) <= cycles(alone):
                found[block] = list(map(planner.with_spare_tasks, shared))
    return found, cycles_alone


def cycles(chains: Sequence[Chain]) -> float:
    return sum(chain.cycles for chain in chains)


@dataclass
class _Planner:
    last_reader: dict[Tensor, Step]
    writers: Counter[Tensor]
    context: Context

    def cheapest(self, steps: Sequence[Step], threads: int) -> list[Chain]:
        paths = [{_SERIAL: _Path(0)}]
        for end in range(1, len(steps) + 1):
            recent = steps[max(0, end - LONGEST_CHAIN) : end]
            paths.append({})
            for grid in _grids(recent[-1], threads):
                paths[end][grid] = min(
                    _Path(path.total + candidate.after(before, grid), candidate.length, before)
                    for candidate in self._candidates(recent, grid, threads)
                    for before, path in paths[end - candidate.length].items()
                )

        chains, end = [], len(steps)
        grid = min(paths[end], key=paths[end].__getitem__)
        while end:
            total, length, before = paths[end][grid]
            chains.append(Chain(steps[end - length : end], grid, total - paths[end - length][before].total))
            end, grid = end - length, before
        return chains[::-1]

    def with_spare_tasks(self, chain: Chain) -> Chain:
        if chain.grid.rows == 1:
            return chain
        last = chain.steps[-1]
        height = ceil_div(last.rows, chain.grid.rows)
        needed = max(int(chain.cycles // LONGEST_TASK), CLIPPED_ROUNDS * any(step.clips for step in chain.steps))
        rounds = max(1, min(needed, height // (4 * last.least_rows)))
        least = max(ceil_div(step.least_rows * last.rows, step.rows) for step in chain.steps)
        for more in range(rounds + 1, min(SPARE_ROUNDS, height // least, int(chain.cycles // SHORTEST_TASK)) + 1):
            cut, whole = (self._cycles_a_row(chain.steps, rows) for rows in (height // more, height))
            if cut <= (1 + MOST_REPEATED) * whole:
                rounds = more
        parts = min(chain.grid.rows * rounds, ceil_div(last.rows, last.units[chain.grid.unit]))
        return replace(chain, grid=chain.grid._replace(rows=parts))

    def _candidates(self, steps: Sequence[Step], grid: Grid, threads: int) -> Iterator[_Candidate]:
        """Each chain that the last of these steps can end."""
        last, context = steps[-1], self.context
        if last.in_place:
            yield _Candidate(1, 0)
            return
        cost = SPILLED_BYTE * sum(_written(tensor, grid) for tensor in last.outputs)
        demand = Demand(context)
        shares: dict[Tensor, float] = {}  # of the bytes in demand, where a task reads only some channels or makes them
        work = self._work(steps, _busiest_rows(last, grid), demand, repeats=grid != _SERIAL)
        for length, ((step, rows), portion) in enumerate(zip(work, self._portions(steps, grid), strict=False), 1):
            cost += portion * with_weights(step.cost(rows), step.weight_size)
            if threads == 1:
                yield _Candidate(length, cost)
                continue
            if portion < 1 and step.channels_read(range(1)):
                shares[context.home(step.inputs[0])] = portion
            shares.update(dict.fromkeys(map(context.home, step.outputs), 0))
            cached = [x for x in demand.bytes if shares.get(x, 1) and self._may_be_cached(x)]
            read = sum(len(demand.bytes[x]) * shares.get(x, 1) for x in cached)
            yield _Candidate(length, cost, read, sum(x.nbytes for x in cached))

    def _may_repeat(self, step: Step) -> bool:
        """Another task might be updating a variable while this one reads it."""
        return self._may_be_cached(self.context.home(step.outputs[0])) and not any(x.variable for x in step.inputs)

    def _may_be_cached(self, tensor: Tensor) -> bool:
        return not self.context.is_external(tensor) and tensor.nbytes <= self.context.isa.caches.l2

    def _portions(self, steps: Sequence[Step], grid: Grid) -> list[float]:
        """The largest share of each step's columns that a task takes, from the last step back."""
        if grid.columns == 1:
            return [1] * len(steps)
        parts = (share(range(steps[-1].columns), part, grid.columns) for part in range(grid.columns))
        by_step = zip(*(columns_needed(steps, columns, self.context) for columns in parts), strict=True)
        return [max(map(len, columns)) / step.columns for step, columns in zip(steps, by_step, strict=True)][::-1]

    def _cycles_a_row(self, steps: Sequence[Step], height: int) -> float:
        top = (steps[-1].rows - height) // 2
        work = self._work(steps, range(top, top + height), Demand(self.context), repeats=True)
        return sum(step.cost(rows) for step, rows in work) / height

    def _work(self, steps: Sequence[Step], rows: range, demand: Demand, repeats: bool) -> Iterator[tuple[Step, range]]:
        """The rows of each step that go into these of the last one, from the last back while they can be chained.

        A step that is read whole leaves nothing to band, but with `repeats` each task may compute it and save a phase.
        """
        context = self.context
        for at in reversed(range(len(steps))):
            step, readers = steps[at], steps[at + 1 :]
            if readers:
                if not step.banded or context.is_external(step.outputs[0]) or not (rows := demand.rows(step)):
                    return
                home = context.home(step.outputs[0])
                if self.writers[home] > 1 or self.last_reader[home] not in readers:
                    return
                if _read_whole(step, readers, context) and not (repeats and self._may_repeat(step)):
                    return
            demand.add(step, rows)
            yield step, rows


def _grids(step: Step, threads: int) -> list[Grid]:
    """The cuts worth trying, none of which gives a thread two parts."""
    if threads == 1 or step.in_place:
        return [_SERIAL]
    cuts = [
        Grid(min(threads // columns, ceil_div(step.rows, size)), columns, unit)
        for unit, size in enumerate(step.units)
        for columns in range(1, min(threads, step.columns) + 1)
    ]
    cuts = [grid for grid in cuts if grid.rows > 1 or not grid.unit]
    widest = {(grid.rows, grid.unit): grid for grid in cuts}
    # An even cut may match the blocks of the step that makes those channels.
    even = [grid for grid in cuts if step.columns % grid.columns == 0 and step.channels_read(range(1))]
    return sorted({_SERIAL, cuts[0], *widest.values(), *even})


def _busiest_rows(step: Step, grid: Grid) -> range:
    """A longest part near the middle, which has neighbours on the most sides, as badly aligned as any can be."""
    parts, unit, aligned = grid.rows, step.units[grid.unit], step.units[0]
    height = min(round_up(ceil_div(step.rows, parts), unit), step.rows)
    top = step.rows * (parts // 2) // parts // aligned * aligned + aligned - math.gcd(aligned, unit)
    top = min(top, step.rows - height)
    return range(top, top + height)


def _written(tensor: Tensor, grid: Grid) -> float:
    """The bytes that a task moves to write its part. A cache line that two columns share goes back and forth."""
    row = tensor.dtype.itemsize * (tensor.shape[-1] if tensor.shape else 1)
    shared = 2 * LINE if grid.columns > 1 and row % (grid.columns * LINE) else 0
    return tensor.nbytes / grid.rows * (1 / grid.columns + shared / max(row, 2 * LINE))


def _read_whole(producer: Step, readers: Sequence[Step], context: Context) -> bool:
    """Whether one row of some reader already needs all of the producer's output."""
    output = context.home(producer.outputs[0])
    return any(
        len(context.span(tensor, reader.needs(tensor, range(1)))) == output.nbytes
        for reader in readers
        for tensor in reader.inputs
        if context.home(tensor) is output
    )
