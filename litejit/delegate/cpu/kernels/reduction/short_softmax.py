"""8-bit SOFTMAX of many short rows, such as each pixel's classes. They are transposed, so that each takes one lane."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Var, Vec, i32, i64, maximum, minimum, u8, u16
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Axis
from litejit.delegate.cpu.kernels.movement import tiling
from litejit.delegate.cpu.kernels.movement.copy import Change, Copy
from litejit.delegate.cpu.kernels.reduction.normalization import Normalize, NormalizeStep
from litejit.delegate.cpu.steps import Call, Locator, constant
from litejit.delegate.formulas.binary_fma import narrow_sources
from litejit.delegate.formulas.rescale import reciprocal
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import UINT8

_WIDEST = 256  # bytes of the rows that are transposed as one
_PLANES = 4 * 256  # where the powers' bytes lie among the parameters, after the powers


@frozen
class ShortSoftmax(Normalize):
    """Takes the power for each distance below a row's maximum, and then a table for each byte of those.

    A tile is a vector's worth of groups of `together` rows, and a call has at least one. The arguments of the two
    transpositions come last.
    """

    there: Copy
    back: Copy

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, parameters, spare = (k.pointer() for _ in range(4))
        rows, together, stride, count = (k.integer() for _ in range(4))
        size = isa.vector_size
        columns = spare + stride * (4 * size)
        with k.loop(rows, step=together * size) as first:
            offset = minimum(first, rows - together * size) * stride
            self.there.move(k, isa, source + offset, columns)
            with k.loop(together) as number:
                self._columns(isa, parameters, columns + number * stride * size, count, spare)
            self.back.move(k, isa, columns, target + offset)

    def _columns(self, isa: Isa, parameters: Ptr, columns: Ptr, count: Vec, powers: Ptr) -> None:
        k, size = count.k, isa.vector_size
        top = Var(columns.load(self.source, size))
        with k.loop(count * size, size, size) as at:
            top.value = maximum(top.value, (columns + at).load(self.source, size))
        with k.loop(count * size, step=size) as at:
            _look_up(isa, parameters, (top.value - (columns + at).load(self.source, size)).view(u8), powers + at * 4)

        total = Var(k.constant(i32, 0, size))
        with k.loop(count * size, step=size) as at:
            total.value += (((powers + at * 4).load(i32, size) >> 11) + 1) >> 1
        inverse, length = reciprocal(isa, total.value)
        with k.loop(count * size, step=size) as at:
            shares = ((isa.high_multiply((powers + at * 4).load(i32, size), inverse) >> (length + 2)) + 1) >> 1
            quarters = [shares.part(start, isa.lanes) for start in range(0, size, isa.lanes)]
            (columns + at).store(restore(isa.narrow(quarters)[0], self.target))


def _look_up(isa: Isa, tables: Ptr, distances: Vec, powers: Ptr) -> None:
    """Store the powers in the order that `narrow` undoes."""
    k, size, order = distances.k, isa.vector_size, narrow_sources(isa)
    if 4 * size < 256:  # a table takes so many registers that a load for each value is quicker
        (spare := k.stack(size)).store(distances)
        opaque = spare.opaque()  # or LLVM would take the vector apart in registers
        for lane, place in enumerate(chain(*order)):
            (powers + lane * 4).store((tables + (opaque + place).load(u8).to(i64) * 4).load(i32))
        return
    planes = [isa.lookup(tables + _PLANES + 256 * number, distances) for number in range(4)]
    for first in 0, 2:
        half = sorted(order[first] + order[first + 1])
        low, high = (_zip(planes[number], planes[number + 1], half).view(u16) for number in (0, 2))
        for quarter in first, first + 1:
            (powers + quarter * size).store(_zip(low, high, [half.index(pick) for pick in order[quarter]]))


def _zip(a: Vec, b: Vec, picks: Sequence[int]) -> Vec:
    return a.shuffle([lane for pick in picks for lane in (pick, len(a) + pick)], b)


class ShortSoftmaxStep(NormalizeStep):
    """Calls with too few rows for a tile take `kernel`."""

    def __init__(self, node: Node, kernel: Normalize, parameters: np.ndarray, context: Context) -> None:
        super().__init__(node, kernel, parameters)
        isa, count = context.isa, self._count
        size, powers = isa.vector_size, node.op.exponentials(node).astype("<i4")

        def transpositions(together: int) -> list[tiling.Tiling]:
            width = together * count
            boxes = (Axis(width, 1, size), Axis(size, width, 1)), (Axis(size, 1, width), Axis(width, size, 1))
            return [tiling.choose(box, isa) for box in boxes]

        choices = [together for together in (1, 2, 4, 8, 16, 32) if together == 1 or together * count <= _WIDEST]
        self._together = min(choices, key=lambda together: sum(way.cycles for way in transpositions(together)))
        self._tile = self._together * size
        if self.rows >= self._tile:
            ways = transpositions(self._together)
            copies = (Copy(way.widths, way.tile, Change.NONE) for way in ways)
            self._short = ShortSoftmax(kernel.source, kernel.target, 1, True, *copies)
            self._tables = constant(np.append(powers.view(np.uint8), powers.view(np.uint8).reshape(-1, 4).T))
            self._loops = [argument for way in ways for argument in way.arguments]
            self.scratch += (Tensor("columns", UINT8, ((4 * size + self._tile) * count,)),)
            self.least_rows = 4 * self._tile
            self.cycles = node.output.size * 24 / size
            self.label = "normalize by lanes"

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        if len(rows) < self._tile:
            yield from super().calls(rows, columns, at)
            return
        places = *self.starts((self.node.input(), self.node.output), rows, at), self._tables, at(self.scratch[1])
        yield Call(self._short, (*places, len(rows), self._together, self._count, self._count, *self._loops))
