"""When each tensor holds a value that may still be read, and which copies that makes needless.

Time counts through the blocks in their order. A chain takes two instants, so that the source of a copy can die at the
first and its target be born at the second. A block's jump takes one more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.chains import Chain
from litejit.delegate.cpu.steps import Step
from litejit.graph import Graph, Tensor

Life = list[range]  # the instants, in order, with gaps between the ranges
Home = Callable[[Tensor], Tensor]


class _Instant(NamedTuple):
    used: list[Tensor]
    born: list[Tensor]  # those of them whose earlier values no longer matter


def find_lives(chains: Mapping[Block, Sequence[Chain]], home: Home) -> dict[Tensor, Life]:
    """By the tensor whose memory it is. Values are followed back from their uses, until loops add no more."""
    written: set[Tensor] = set()
    timelines = {block: list(_instants(block, chains[block], home, written)) for block in chains}
    entering: dict[Block | None, set[Tensor]] = defaultdict(set)
    while True:
        lives: dict[Tensor, Life] = {x: [] for line in timelines.values() for instant in line for x in instant.used}
        now, known = sum(map(len, timelines.values())), sum(map(len, entering.values()))
        for block, timeline in reversed(timelines.items()):
            stops = dict.fromkeys(entering[block.following] | entering[block.taken], now)
            for used, born in reversed(timeline):
                for tensor in used:
                    stops.setdefault(tensor, now)
                now -= 1
                for tensor in born:
                    lives[tensor].append(range(now, stops.pop(tensor)))
            for tensor, stop in stops.items():
                lives[tensor].append(range(now, stop))
            entering[block] = set(stops)
        if known == sum(map(len, entering.values())) or not any(block.loops for block in chains):
            return {tensor: _joined(life) for tensor, life in lives.items()}


def _instants(block: Block, chains: Sequence[Chain], home: Home, written: set[Tensor]) -> Iterator[_Instant]:
    """Several steps may each write a part of one tensor, so only the first of them, or a copy, begins a new value."""
    for chain in chains:
        if pair := chain.steps[0].copies:
            source, target = map(home, pair)
            written.add(target)
            yield from (_Instant([source], []), _Instant([target], [target]))
        else:
            used = [home(x) for step in chain.steps for x in (*step.inputs, *step.outputs)]
            born = list({home(y) for step in chain.steps for y in step.outputs} - written)
            written.update(born)
            yield from (_Instant(used, born), _Instant(used, []))
    yield _Instant([home(block.flag)] if block.flag else [], [])


def coalesce(lives: dict[Tensor, Life], copies: Sequence[Step], home: Home) -> tuple[list[list[Tensor]], set[Step]]:
    """Groups of the tensors that can each be one buffer, and the copies that then have nothing to do.

    The two ends of a copy are joined if no instant needs both. Earlier copies in the list have the first choice. Each
    group's first tensor is left with the life of the whole group.
    """
    groups, needless = {tensor: [tensor] for tensor in lives}, set()
    for step in copies:
        ends = [groups[home(tensor)] for tensor in step.copies or () if home(tensor) in groups]
        if len(ends) < 2:
            continue
        small, large = sorted(ends, key=len)
        if small is not large:
            both = lives[small[0]] + lives[large[0]]
            if sum(map(len, life := _joined(both))) < sum(map(len, both)):
                continue
            lives[large[0]] = life
            large += small
            groups.update(dict.fromkeys(small, large))
        needless.add(step)
    return [group for tensor, group in groups.items() if tensor is group[0]], needless


def in_place(
    partition: Graph, lives: dict[Tensor, Life], copies: Sequence[Step], home: Home
) -> Iterator[tuple[int, int]]:
    """The positions of an input and an output that a caller may make one buffer, as `coalesce` does in the arena."""
    inputs, outputs = ({x: at for at, x in enumerate(ends)} for ends in (partition.inputs, partition.outputs))
    for step in copies:
        source, target = map(home, step.copies or ())
        if source in inputs and target in outputs and lives[source][-1].stop <= lives[target][0].start:
            yield inputs[source], outputs[target]


def _joined(ranges: list[range]) -> Life:
    life: Life = []
    for part in sorted(ranges, key=lambda part: part.start):
        if life and part.start <= life[-1].stop:
            life[-1] = range(life[-1].start, max(life[-1].stop, part.stop))
        else:
            life.append(part)
    return life
