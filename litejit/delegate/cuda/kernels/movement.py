"""The operators that are moves between views."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit.codegen.dsl import i32, u8, u16, u32, u64
from litejit.codegen.dsl.gpu import WIDEST_ACCESS, Thread, vector_of
from litejit.delegate.common.buffers import constant
from litejit.delegate.common.moves import MOVERS
from litejit.delegate.common.views import Axis, Move
from litejit.delegate.cuda.kernels.indexing import row_stride, unravel
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Argument, Call, Context, Kernel, Step, Within, lowers
from litejit.graph import Node
from litejit.graph.sizes import ceil_div

_UNITS = {1: u8, 2: u16, 4: u32, 8: u64}
_PATCH = (4, 8)  # a warp's threads along the source and along the target, where those differ
_MOST_UNITS = 8  # along each side of a thread's tile


@dataclass(frozen=True)
class Copy(Kernel):
    """A thread moves a tile of units: `reads` that are neighbours in the source, by `writes` that are in the target."""

    axes: tuple[Axis, ...]  # of tiles; the last runs along the target, and the one before it along the source
    row: Axis
    unit: int  # bytes
    read: Axis  # within a tile
    write: Axis
    table: bool

    @property
    def _patch(self) -> tuple[int, ...]:
        """So that both the loads and the stores of a warp use most of the sectors that they touch."""
        sides = _PATCH if self.read.source else (1, 1)
        return tuple(min(side, axis.count) for side, axis in zip(sides, self.axes[-2:], strict=True))

    @property
    def _counts(self) -> list[int]:
        patches = (ceil_div(axis.count, side) for axis, side in zip(self.axes[-2:], self._patch, strict=True))
        return [*(axis.count for axis in self.axes[:-2]), *patches, *self._patch]

    @property
    def grid(self) -> Grid:
        return Grid(math.prod(self._counts), self.threads)

    def emit(self, k: Thread) -> None:
        source, target, table = k.pointer(), k.pointer(written=True), k.pointer() if self.table else None
        *outer, i, j, within_i, within_j = unravel(k.place, *self._counts)
        indices = [*outer, i * self._patch[0] + within_i, j * self._patch[1] + within_j]
        inside = [index < axis.count for index, axis in zip(indices[-2:], self.axes[-2:], strict=True)]
        pairs = list(zip(indices, (self.row, *self.axes), strict=True))
        source += sum((index * axis.source for index, axis in pairs), k.index(0)).to(i32)
        target += sum((index * axis.target for index, axis in pairs), k.index(0))
        with k.when((indices[0] < k.rows) & inside[0] & inside[1]):
            if self.write.source == self.unit and not table:
                size = self.unit * self.write.count
                target.store(source.load(_UNITS[min(size, 4)], ceil_div(size, 4)))
                return
            lines = [
                (source + at * self.write.source).load(_UNITS[self.unit], self.read.count)
                for at in range(self.write.count)
            ]
            for at in range(self.read.count):
                values = vector_of([line.lane(at) for line in lines])
                (target + at * self.read.target).store(table.gather(u8, values) if table else values)


def call(move: Move) -> Call:
    box, source, target = move.box(), move.source.tensor, move.target.tensor
    row = Axis(1, row_stride(source) * source.dtype.itemsize, target.nbytes)
    axes = [axis for axis in box.axes if axis.count > 1]
    run = axes.pop().count if axes and axes[-1][1:] == (1, 1) else 1

    def alignment(side: int, others: Sequence[Axis]) -> int:
        """Of all the addresses that these axes reach, in the source (1) or in the target (2)."""
        return math.gcd(WIDEST_ACCESS, (box.source, box.target)[side - 1], *(axis[side] for axis in (row, *others)))

    unit = 1 if move.table else math.gcd(run, alignment(1, axes), alignment(2, axes), max(_UNITS))
    last = Axis(run // unit, unit, unit) if run > unit or not axes else axes.pop()
    writes = math.gcd(last.count, max(alignment(2, axes) // unit, 1)) if last.target == unit else 1
    along, reads = Axis(1, 0, 0), 1
    if last.source == unit:
        writes = math.gcd(writes, alignment(1, axes) // unit)
    elif last.source and (found := next((axis for axis in axes if axis.source == unit), None)):
        axes.remove(along := found)
        writes = min(writes, _MOST_UNITS)
        reads = math.gcd(along.count, alignment(1, [*axes, last]) // unit, _MOST_UNITS)
    tiles = (Axis(axis.count // n, axis.source * n, axis.target * n) for axis, n in ((along, reads), (last, writes)))
    kernel = Copy(
        (*axes, *tiles), row, unit, along._replace(count=reads), last._replace(count=writes), bool(move.table)
    )
    arguments: list[Argument] = [Within(source, box.source), Within(target, box.target)]
    return Call(kernel, [*arguments, constant(np.frombuffer(move.table, np.uint8))] if move.table else arguments)


def _refusal(node: Node) -> str | None:
    return MOVERS[type(node.op)].refusal(node)


@lowers(*MOVERS, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> Step:
    moves = MOVERS[type(nodes[0].op)].describe(nodes[0])
    return Step.of(nodes, "copy", *(call(move) for move in moves if math.prod(move.target.shape)))
