"""Which neighbouring steps run together in bands, and how each such chain is dealt to threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from litejit.delegate.common.context import Context
from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.steps import Step
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div

# Costs in cycles, tuned on an Ice Lake Xeon.
BARRIER = 1500  # threads meet at the end of a phase
WAKING = 30_000  # the least that threads must save for a call to be worth offering to them
TURNS = 16  # that a loop is taken to make, over which the cost of waking is spread
SPILLED_BYTE = 0.1  # a byte that leaves a core's own caches, or moves to another core's
LONGEST_TASK = 3_000_000  # larger shares are cut up, so that a slow thread's work can be taken over
CLIPPED_ROUNDS = 4  # and so are those of which a true length may leave only the first with any work
LONGEST_CHAIN = 6


@dataclass(frozen=True)
class Chain:
    """Steps of which only the last one's outputs are ever whole. The last one's rows, or columns, make `tasks`."""

    steps: Sequence[Step]
    tasks: int = 1
    by_columns: bool = False


class Demand:
    """The bytes of each tensor that some rows of a chain's later steps read."""

    def __init__(self, home: Callable[[Tensor], Tensor]) -> None:
        self._home = home
        self._bytes: dict[Tensor, range] = {}

    def add(self, step: Step, rows: range) -> None:
        for tensor in step.inputs if rows else ():
            if new := step.needs(tensor, rows):
                old = self._bytes.get(self._home(tensor), new)
                self._bytes[self._home(tensor)] = range(min(old.start, new.start), max(old.stop, new.stop))

    def rows(self, producer: Step) -> range:
        """The rows of a banded step that hold them."""
        output = producer.outputs[0]
        wanted, size = self._bytes.get(self._home(output), range(0)), output.nbytes // producer.rows
        return range(wanted.start // size, ceil_div(wanted.stop, size))


def form_chains(blocks: Sequence[Block], context: Context) -> dict[Block, list[Chain]]:
    """The cheapest way to cut each block's steps into chains."""
    last_reader = {context.home(tensor): step for block in blocks for step in block.steps for tensor in step.inputs}
    found = {}
    for block in blocks:
        cost, found[block] = _cheapest(block.steps, last_reader, context, context.threads)
        if context.threads > 1:
            cost_alone, chains_alone = _cheapest(block.steps, last_reader, context, 1)
            if cost_alone < cost + (WAKING / TURNS + BARRIER if block.loops else WAKING):
                found[block] = chains_alone
    return found


def _cheapest(
    steps: Sequence[Step], last_reader: dict[Tensor, Step], context: Context, threads: int
) -> tuple[float, list[Chain]]:
    costs, choices = [0.0], []
    for end in range(len(steps)):
        options = (
            (costs[end + 1 - len(chain.steps)] + cost, chain)
            for width in {1, threads}
            for cost, chain in _chains_ending_at(steps, end, width, last_reader, context)
        )
        cost, chain = min(options, key=lambda option: option[0])
        costs.append(cost)
        choices.append(chain)

    chains, end = [], len(steps)
    while end:
        chains.append(choices[end - 1])
        end -= len(chains[-1].steps)
    return costs[-1], chains[::-1]


def _chains_ending_at(
    steps: Sequence[Step], end: int, threads: int, last_reader: dict[Tensor, Step], context: Context
) -> Iterator[tuple[float, Chain]]:
    """Each possible chain, with the time that its busiest thread takes, rows that neighbours also compute included."""
    last = steps[end]
    if last.in_place:
        yield 0, Chain([last])
        return
    fixed = SPILLED_BYTE * sum(tensor.nbytes for tensor in last.outputs) / threads + BARRIER * (threads > 1)
    if threads > 1 and last.columns > 1:
        parts = min(threads, last.columns)
        portion = ceil_div(last.columns, parts) / last.columns
        moved = SPILLED_BYTE * sum(tensor.nbytes for tensor in last.inputs)
        yield fixed + moved + portion * _cycles(last, last.rows), Chain([last], parts, by_columns=True)

    parts = min(threads, last.rows)
    height = ceil_div(last.rows, parts)
    top = (last.rows - height) // 2
    rows, cost, demand = range(top, top + height), 0.0, Demand(context.home)
    for first in range(end, max(-1, end - LONGEST_CHAIN), -1):
        step = steps[first]
        if first < end:
            if not step.banded or context.is_external(step.outputs[0]) or not (rows := demand.rows(step)):
                return
            readers = steps[first + 1 : end + 1]
            if last_reader[context.home(step.outputs[0])] not in readers or _read_whole(step, readers, context):
                return
        demand.add(step, rows)
        cost += _cycles(step, len(rows))
        wanted = max(int(cost // LONGEST_TASK), CLIPPED_ROUNDS * any(step.clips for step in steps[first : end + 1]))
        rounds = 1 if parts == 1 else max(1, min(wanted, height // (4 * last.least_rows)))
        yield fixed + cost, Chain(steps[first : end + 1], parts * rounds)


def _cycles(step: Step, rows: int) -> float:
    return step.cycles * rows / step.rows + SPILLED_BYTE * step.weight_size


def _read_whole(producer: Step, readers: Sequence[Step], context: Context) -> bool:
    """Whether one row of some reader already needs all of the producer's output, which leaves nothing to band."""
    output = context.home(producer.outputs[0])
    return any(
        len(reader.needs(tensor, range(1))) == output.nbytes
        for reader in readers
        for tensor in reader.inputs
        if context.home(tensor) is output
    )
