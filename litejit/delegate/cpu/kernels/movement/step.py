"""The step that fills a tensor by moves."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Axis, Box, Move, View
from litejit.delegate.cpu.kernels.movement.copy import Change, Copy, CopyIfApart
from litejit.delegate.cpu.kernels.movement.tiling import choose
from litejit.delegate.cpu.steps import Address, Call, Locator, Nesting, Step, constant
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node, Tensor, is_8_bit

LEAST_ROW = 512  # bytes
_MOST_OUTER = 8  # times the size of a view, which keeps all of its outer tensor alive


class _Part(NamedTuple):
    tensor: Tensor
    box: Box
    change: Change
    table: tuple[Address, ...]


def change_between(source: Tensor, target: Tensor, context: Context) -> Change:
    before, after = (is_8_bit(x) and shift(x, context.stored(x)) != 0 for x in (source, target))
    return Change.NONE if before == after else Change.FLIP


class MoveStep(Step):
    """Moves into one tensor, in order, which between them write all of it."""

    banded = True

    def __init__(self, nodes: Sequence[Node], moves: Sequence[Move], context: Context) -> None:
        output, self._isa = moves[0].target.tensor, context.isa
        self._parts = [_part(move, context) for move in moves if math.prod(move.target.shape)]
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
        self._row_size = min((size for size in View.of(output).strides if size >= least), default=output.nbytes)
        self.rows = output.nbytes // self._row_size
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


class ViewStep(MoveStep):
    """Moves of which those that are one run of bytes may cost nothing, as in a SPLIT along the first axis."""

    def __init__(self, nodes: Sequence[Node], moves: Sequence[Move], context: Context) -> None:
        super().__init__(nodes, moves, context)
        (output,), found = self.outputs, list[Nesting]()
        once = sum(part.box.size for part in self._parts) == output.nbytes  # no move writes over another
        for part in self._parts if once and not context.is_external(output) else ():
            x, (source, target, axes) = part.tensor, part.box
            if part.change is Change.NONE and axes == [Axis(part.box.size, 1, 1)] and not context.is_external(x):
                if part.box.size == output.nbytes >= x.nbytes / _MOST_OUTER:
                    found.append(Nesting(output, x, source))
                elif part.box.size == x.nbytes >= output.nbytes / _MOST_OUTER:
                    found.append(Nesting(x, output, target))
        if 2 * sum(nesting.inner.nbytes for nesting in found) >= output.nbytes:
            self.nestings, self.banded = tuple(found), False

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        return (Call(copy, arguments) for copy, arguments in self._copies(rows, at) if arguments[0] != arguments[1])

    def needs(self, tensor: Tensor, rows: range) -> range:
        return range(tensor.nbytes) if self.nestings else super().needs(tensor, rows)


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


def _part(move: Move, context: Context) -> _Part:
    source, target = move.source.tensor, move.target.tensor
    if move.table is None:
        return _Part(source, move.box(), change_between(source, target, context), ())
    before, after = (shift(tensor, context.stored(tensor)) & 0x80 for tensor in (source, target))
    table = np.frombuffer(move.table, np.uint8)[np.arange(256) ^ before] ^ np.uint8(after)
    return _Part(source, move.box(), Change.TABLE, (constant(table),))
