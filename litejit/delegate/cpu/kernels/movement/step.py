"""The step that fills a tensor by moves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Box, Move, View
from litejit.delegate.cpu.kernels.movement.copy import Change, Copy, CopyIfApart
from litejit.delegate.cpu.kernels.movement.tiling import choose
from litejit.delegate.cpu.steps import Address, Call, Locator, Step, constant
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node, Tensor, is_8_bit

LEAST_ROW = 512  # bytes


class _Part(NamedTuple):
    tensor: Tensor
    box: Box
    change: Change
    table: tuple[Address, ...]


def change_between(source: Tensor, target: Tensor, context: Context) -> Change:
    before, after = (is_8_bit(x) and shift(x, context.stored(x)) != 0 for x in (source, target))
    return Change.NONE if before == after else Change.FLIP


class MoveStep(Step):
    """Moves into one tensor, in order. They write all of it, but for any parts that other steps make in place."""

    def __init__(self, nodes: Sequence[Node], moves: Sequence[Move], context: Context) -> None:
        output, self._isa = moves[0].target.tensor, context.isa
        self._parts = [_part(move, context) for move in moves if move.target.nbytes]
        self._boxes: dict[Tensor, list[Box]] = defaultdict(list)
        for part in self._parts:
            self._boxes[part.tensor].append(part.box)
        self.nodes, self.outputs = tuple(nodes), (output,)
        self.inputs = tuple(tensor for tensor in self._boxes if not tensor.constant)
        # A variable is read in one go, before any step that follows can assign to it.
        self.banded = not any(tensor.variable for tensor in self.inputs)

        tilings = [choose(tuple(part.box.axes), self._isa) for part in self._parts]
        self.label = "copy " + "+".join(sorted({type(tiling.tile).__name__.lower() for tiling in tilings}))
        self.cycles = sum(t.cycles * part.box.size for t, part in zip(tilings, self._parts, strict=True))
        # Rows must not cut between items that are neighbours in the source: a tile takes several of those at once.
        planes = [axis.target for part in self._parts for axis in part.box.axes if axis.source == output.dtype.itemsize]
        least = max([LEAST_ROW, *planes])
        strides, extent = context.spaced(View.of(output)).strides, context.extent(output)
        self._row_size = min((size for size in strides if size >= least), default=extent)
        self.rows = extent // self._row_size
        self.least_rows = 16 if least > LEAST_ROW else 1

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        return (Call(copy, arguments) for copy, arguments in self._copies(rows, at))

    def _copies(self, rows: range, at: Locator) -> Iterator[tuple[Copy, tuple[Address | int, ...]]]:
        for part in self._parts:
            for box in part.box.clip(rows.start * self._row_size, rows.stop * self._row_size):
                tiling = choose(tuple(box.axes), self._isa)
                places = at(part.tensor) + box.source, at(self.outputs[0]) + box.target
                yield Copy(tiling.widths, tiling.tile, part.change), (*places, *part.table, *tiling.arguments)

    def needs(self, tensor: Tensor, rows: range) -> range:
        def read(start: int, stop: int) -> list[range]:
            window = start * self._row_size, stop * self._row_size
            return [part.sources for box in self._boxes[tensor] for part in box.clip(*window)]

        # The lowest byte that any later row reads and the highest that any earlier one does can only grow.
        later, earlier = read(rows.start, self.rows), read(0, rows.stop)
        return range(min(r.start for r in later), max(r.stop for r in earlier)) if later and earlier else range(0)


class CopyStep(MoveStep):
    """A copy of a node's first input to its output, which the schedule drops if the two can be one buffer."""

    def __init__(self, node: Node, context: Context) -> None:
        source, target = self.copies = node.input(), node.output
        super().__init__([node], [Move(View.of(source, target.shape), View.of(target))], context)
        self.banded, self.in_place = False, not (context.is_external(source) or context.is_external(target))
        self._may_coincide = context.is_external(source) and context.is_external(target)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        for copy, arguments in self._copies(rows, at):
            yield Call(CopyIfApart(copy) if self._may_coincide else copy, arguments)

    def needs(self, tensor: Tensor, rows: range) -> range:
        return range(tensor.nbytes)  # which keeps it out of chains


def move_steps(nodes: Sequence[Node], moves: Iterable[Move], context: Context) -> list[Step]:
    """One for each tensor that some of the moves are needed for."""
    by_target: dict[Tensor, list[Move]] = defaultdict(list)
    for move in moves:
        if move.target.nbytes and not context.is_needless(move):
            by_target[move.target.tensor].append(move)
    return [MoveStep(nodes, own, context) for own in by_target.values()]


def _part(move: Move, context: Context) -> _Part:
    source, target, box = move.source.tensor, move.target.tensor, context.box(move)
    if move.table is None:
        return _Part(source, box, change_between(source, target, context), ())
    before, after = (shift(tensor, context.stored(tensor)) & 0x80 for tensor in (source, target))
    table = np.frombuffer(move.table, np.uint8)[np.arange(256) ^ before] ^ np.uint8(after)
    return _Part(source, box, Change.TABLE, (constant(table),))
