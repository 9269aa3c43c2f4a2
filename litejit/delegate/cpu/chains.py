"""Which neighbouring steps run together in bands, and how each such chain is dealt to threads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from litejit.delegate.common.context import Context
from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.driver import WAKING
from litejit.delegate.cpu.steps import Step
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div

# Costs in cycles, tuned on an Ice Lake Xeon.
BARRIER = 1500  # threads meet at the end of a phase
TURNS = 16  # that a loop is taken to make, over which the cost of waking is spread
SPILLED_BYTE = 0.1  # a byte that leaves a core's own caches, or moves to another core's
LONGEST_CHAIN = 6
# A thread's share is cut into several tasks, so that others can take over from a slow or small core.
SPARE_ROUNDS = 4  # up to this many, where they cost next to nothing
SHORTEST_TASK, MOST_REPEATED = 60_000, 0.015  # which means this long, and with this share of the work done twice
LONGEST_TASK = 3_000_000  # longer ones are cut up in any case
CLIPPED_ROUNDS = 4  # and so are those of which a true length may leave only the first with any work


@frozen
class Chain:
    """Steps of which only the last one's outputs are ever whole.

    The last one's grid is cut into parts, and each is a task. A task computes whole rows of the earlier steps.
    """

    steps: Sequence[Step]
    row_parts: int = 1
    column_parts: int = 1
    cycles: float = 0  # an estimate of the time that its busiest thread takes

    @property
    def tasks(self) -> int:
        return self.row_parts * self.column_parts


class Demand:
    """The bytes of each tensor that some rows of a chain's later steps read."""

    def __init__(self, context: Context) -> None:
        self._home, self._span = context.home, context.span
        self._bytes: dict[Tensor, range] = {}

    def add(self, step: Step, rows: range) -> None:
        for tensor in step.inputs if rows else ():
            if new := self._span(tensor, step.needs(tensor, rows)):
                old = self._bytes.get(self._home(tensor), new)
                self._bytes[self._home(tensor)] = range(min(old.start, new.start), max(old.stop, new.stop))

    def rows(self, producer: Step) -> range:
        """The rows of a banded step that hold them."""
        output = producer.outputs[0]
        wanted, size = self._bytes.get(self._home(output), range(0)), output.nbytes // producer.rows
        return range(wanted.start // size, ceil_div(wanted.stop, size))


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
        costs, choices = [0.0], []
        for end in range(1, len(steps) + 1):
            recent = steps[max(0, end - LONGEST_CHAIN) : end]
            options = (chain for grid in _grids(recent[-1], threads) for chain in self._chains(recent, *grid))
            choices.append(best := min(options, key=lambda chain: costs[end - len(chain.steps)] + chain.cycles))
            costs.append(costs[end - len(best.steps)] + best.cycles)

        chains, end = [], len(steps)
        while end:
            chains.append(choices[end - 1])
            end -= len(chains[-1].steps)
        return chains[::-1]

    def with_spare_tasks(self, chain: Chain) -> Chain:
        if chain.row_parts == 1:
            return chain
        last = chain.steps[-1]
        height = ceil_div(last.rows, chain.row_parts)
        needed = max(int(chain.cycles // LONGEST_TASK), CLIPPED_ROUNDS * any(step.clips for step in chain.steps))
        rounds = max(1, min(needed, height // (4 * last.least_rows)))
        least = max(ceil_div(step.least_rows * last.rows, step.rows) for step in chain.steps)
        for more in range(rounds + 1, min(SPARE_ROUNDS, height // least, int(chain.cycles // SHORTEST_TASK)) + 1):
            if self._cycles_a_row(chain.steps, height // more) <= (1 + MOST_REPEATED) * self._cycles_a_row(
                chain.steps, height
            ):
                rounds = more
        return replace(chain, row_parts=chain.row_parts * rounds)

    def _chains(self, steps: Sequence[Step], row_parts: int, column_parts: int) -> Iterator[Chain]:
        """Each chain that the last of these steps can end."""
        last, tasks = steps[-1], row_parts * column_parts
        if last.in_place:
            yield Chain([last])
            return
        cost = SPILLED_BYTE * sum(tensor.nbytes for tensor in last.outputs) / tasks + BARRIER * (tasks > 1)
        portion = ceil_div(last.columns, column_parts) / last.columns
        for count, (step, rows) in enumerate(self._work(steps, ceil_div(last.rows, row_parts)), 1):
            cost += (step.cycles * rows / step.rows + SPILLED_BYTE * step.weight_size) * (portion if count == 1 else 1)
            # Where the columns are cut, a thread reads whole rows of which it made only a part.
            moved = SPILLED_BYTE * sum(x.nbytes for x in step.inputs) / row_parts if column_parts > 1 else 0
            yield Chain(steps[-count:], row_parts, column_parts, cost + moved)

    def _cycles_a_row(self, steps: Sequence[Step], height: int) -> float:
        return sum(step.cycles * rows / step.rows for step, rows in self._work(steps, height)) / height

    def _work(self, steps: Sequence[Step], height: int) -> Iterator[tuple[Step, int]]:
        """How many rows of each step go into so many of the last one's, from the last back while they can be banded."""
        context, top = self.context, (steps[-1].rows - height) // 2
        rows, demand = range(top, top + height), Demand(context)
        for at in reversed(range(len(steps))):
            step, readers = steps[at], steps[at + 1 :]
            if readers:
                if not step.banded or context.is_external(step.outputs[0]) or not (rows := demand.rows(step)):
                    return
                home = context.home(step.outputs[0])
                if (
                    self.writers[home] > 1
                    or self.last_reader[home] not in readers
                    or _read_whole(step, readers, context)
                ):
                    return
            demand.add(step, rows)
            yield step, len(rows)


def _grids(step: Step, threads: int) -> list[tuple[int, int]]:
    """The ways worth trying to cut its rows and its columns, so that no thread gets two parts."""
    widest = {min(threads // columns, step.rows): columns for columns in range(1, min(threads, step.columns) + 1)}
    return sorted({(1, 1), (min(threads, step.rows), 1), *widest.items()})


def _read_whole(producer: Step, readers: Sequence[Step], context: Context) -> bool:
    """Whether one row of some reader already needs all of the producer's output, which leaves nothing to band."""
    output = context.home(producer.outputs[0])
    return any(
        len(context.span(tensor, reader.needs(tensor, range(1)))) == output.nbytes
        for reader in readers
        for tensor in reader.inputs
        if context.home(tensor) is output
    )
