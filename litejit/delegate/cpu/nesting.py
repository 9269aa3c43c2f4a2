"""Which tensors lie inside others, so that the slices and joins between them copy nothing.

A part that is one run of bytes suits any step. Some of the channels of every pixel suit only the steps that can go from
pixel to pixel by a pitch, which each rule lists.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

from litejit.delegate.common.context import Context, Place
from litejit.delegate.common.views import Axis, Move
from litejit.delegate.cpu.kernels import RULES
from litejit.graph import Node, Tensor, is_8_bit

Group = Sequence[Node]

_MOST_OUTER = 8  # times the size of a part, which keeps all of its outer tensor alive
_LEAST_PIXEL = 16  # bytes, from which reading and writing at a pitch is as quick as without


def nest(groups: Sequence[Group], context: Context) -> None:
    """Joins come first, from the last, and then slices, from the first. So a tensor is placed before its parts are."""
    by_target: dict[Tensor, list[Move]] = defaultdict(list)
    for first, *_ in groups:
        for move in RULES[type(first.op)].moves(first):
            by_target[move.target.tensor].append(move)
    if not by_target:
        return
    nester = _Nester(groups, context)
    for whole, moves in reversed(by_target.items()):
        if sum(move.target.nbytes for move in moves) <= whole.nbytes:  # or else one writes over another
            parts = dict(found for move in moves for found in nester.find(move, joins=True))
            # What is left to copy can no longer stay in cache for its reader, so most of it must go.
            if 2 * sum(part.nbytes for part in parts) >= whole.nbytes or context.is_external(whole):
                context.places.update(parts)
    for moves in by_target.values():
        context.places.update(nester.find(moves[0], joins=False) if len(moves) == 1 else ())


class _Nester:
    def __init__(self, groups: Sequence[Group], context: Context) -> None:
        self._context, self._group_of = context, {node: tuple(group) for group in groups for node in group}
        # A join or a split is asked once for each of its parts, and goes over all of them to answer.
        self._pitched = cache(lambda group: RULES[type(group[0].op)].pitched(group))
        in_place = (first for first, *_ in groups if RULES[type(first.op)].in_place)
        self._overwritten = {context.owner(x) for node in in_place for x in (node.input(), node.output)}

    def find(self, move: Move, joins: bool) -> Iterator[tuple[Tensor, Place]]:
        """Any place for the move's source in its target if it `joins`, and otherwise for its target in its source."""
        context = self._context
        inside, outside = (move.source, move.target) if joins else (move.target, move.source)
        inner, outer = inside.tensor, outside.tensor
        if move.table or inside.shape != outside.shape or not self._may_hold(outer, inner):
            return
        start, first, axes = Move(context.spaced(outside), inside).box()
        *loops, (run, *steps) = axes or [Axis(1, 1, 1)]
        # The move must take all of the inner tensor in its own order, as one run of bytes or as evenly spaced ones.
        if (
            inside.nbytes != inner.nbytes
            or first
            or steps != [1, 1]
            or [loop.target for loop in loops] not in ([], [run])
        ):
            return
        pitch = loops[0].source if loops else 0
        if not loops or (pitch > run == inner.shape[-1] * inner.dtype.itemsize >= _LEAST_PIXEL and self._spaces(inner)):
            offset = context.offset(outer) + start
            yield context.owner(inner), Place(context.home(outer), offset, pitch // inner.dtype.itemsize)

    def _may_hold(self, outer: Tensor, inner: Tensor) -> bool:
        context, home = self._context, self._context.home(outer)
        if context.is_external(inner) or context.owner(inner) in context.places or home.constant or home.variable:
            return False
        if inner.dtype != outer.dtype or not self._overwritten.isdisjoint((context.owner(inner), home)):
            return False
        # Outside the arena, bytes may have the other signedness, which every other reader would have to change.
        flips = is_8_bit(inner) and context.stored(inner) is not context.stored(outer)
        if flips and outer not in self._only_feeds(inner):
            return False
        return inner.nbytes < outer.nbytes and (context.is_external(home) or home.nbytes <= _MOST_OUTER * inner.nbytes)

    def _only_feeds(self, tensor: Tensor) -> Sequence[Tensor]:
        readers = self._context.graph.consumers[tensor]
        return readers[0].outputs if len(readers) == 1 else ()

    def _spaces(self, tensor: Tensor) -> bool:
        """Whether every step that reads or writes it can leave room between its pixels. A reshape has no step."""
        graph = self._context.graph
        groups = map(self._group_of.get, (graph.producers[tensor], *graph.consumers[tensor]))
        return all(group and tensor in self._pitched(group) for group in groups)
