"""What the softmaxes and the norms share: sum a function of the values of a row, then scale by that sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Vec, f32, i32, i64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.reduction import reducers
from litejit.delegate.cpu.kernels.reduction.batches import BATCH, Batch, batches
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, constant
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.ops.dtypes import INT32

BATCH_VALUES = 2048  # which, with their results and their spare words, stay in the first-level cache


@frozen
class _Int64Sum(reducers.Sum):
    """Of terms up to 2^19."""

    @property
    def total(self) -> Type:
        return i64


@frozen
class Row:
    """One row of a batch."""

    rows: Rows
    number: Vec
    start: Ptr
    spare: Ptr  # a word for each value

    def load(self, index: Vec) -> Vec:
        type = self.rows.kernel.source
        value = (self.start + index * type.size).load(type, self.rows.kernel.lanes)
        return self.rows.isa.convert(value, f32) if type.floating else value

    def word(self, index: Vec, type: Type = i32) -> Vec:
        return (self.spare + index * 4).load(type, self.rows.kernel.lanes)


Term = Callable[[Vec], Vec]  # from an index in a row to the vector that starts there
ByRow = Callable[[Row], Term]


@frozen
class Rows:
    """A batch of the input, as the code of a `Normalize` sees it. A statistic has a lane for each row."""

    kernel: Normalize
    isa: Isa
    batch: Batch
    source: Ptr
    spare: Ptr
    stride: Vec
    count: Vec

    def __getitem__(self, number: Vec) -> Row:
        start = self.source + (self.batch.first + number) * self.stride * self.kernel.source.size
        return Row(self, number, start, self.spare + number * self.stride * 4)

    def keep(self, statistic: Vec) -> Callable[[Row], Vec]:
        lane = self.batch.keep(statistic)
        return lambda row: lane(row.number)

    def largest(self) -> Callable[[Row], Vec]:
        source = self.kernel.source
        return self.keep(self._reduce(reducers.Extreme(source, source, greatest=True), lambda row: row.load))

    def total(self, term: ByRow) -> Vec:
        """An f32, or for i32 terms an i32 if rows are short, and else an i64."""
        if self.kernel.source.floating:
            return self._reduce(reducers.Sum(f32, f32), term)
        return self._reduce(reducers.Sum(i32, i32) if self.kernel.short else _Int64Sum(i32, i64), term)

    def look_up(self, table: Callable[[Row], Ptr], type: Type) -> None:
        """Put in each value's spare word the entry that it indexes. Going through memory beats filling vectors."""
        k, source, lanes = self.count.k, self.kernel.source, self.kernel.lanes
        with k.loop(self.batch.count) as number:
            entries = table(row := self[number])
            with tiles(k, self.count, lanes) as index:
                values, words = row.start + index * source.size, row.spare + index * 4
                for lane in range(lanes):
                    value = (values + lane * source.size).load(source).to(i64)
                    (words + lane * 4).store((entries + value * type.size).load(type).to(i32))

    def _reduce(self, reducer: reducers.Reducer, term: ByRow) -> Vec:
        def by_lane(number: Vec) -> Vec:
            (total,) = reducer.start(self.count.k, self.kernel.lanes, 1)
            reducer.accumulate_run(total, self.count, self.kernel.short, term(self[number]))
            return total.value

        return self.batch.reduce(by_lane, reducer.combine)


@frozen
class Normalize(Kernel):
    source: Type
    target: Type
    lanes: int
    short: bool  # see `accumulate_run`
    cycles: ClassVar[float] = 1  # for each value
    spares: ClassVar[bool] = False  # it uses the rows' spare words
    count_arguments: ClassVar[tuple[int, ...]] = (7,)

    @property
    def least_count(self) -> int:
        return self.lanes

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, parameters, spare = (k.pointer() for _ in range(4))
        self.normalize(isa, source, target, parameters, spare, *(k.integer() for _ in range(4)))

    def normalize(
        self, isa: Isa, source: Ptr, target: Ptr, parameters: Ptr, spare: Ptr, count: Vec, together: Vec, stride: Vec,
        length: Vec,
    ) -> None:  # fmt: skip
        """`count` rows of `length` values, which start `stride` values apart, in batches of `together`."""
        k = count.k
        for batch in batches(count, isa, together):
            rows = Rows(self, isa, batch, source, spare, stride, length)
            results = self.prepare(rows, parameters)
            with k.loop(batch.count) as number:
                vector, start = results(rows[number]), target + (batch.first + number) * stride * self.target.size
                with tiles(k, length, self.lanes) as index:
                    (start + index * self.target.size).store(isa.convert(vector(index), self.target))

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        """Go over the rows, and give their results."""
        raise NotImplementedError


class NormalizeStep(NodeStep):
    banded = True

    def __init__(self, node: Node, kernel: Normalize, parameters: np.ndarray) -> None:
        super().__init__(node)
        self._kernel, self._parameters = kernel, constant(parameters)
        self._count = node.output.shape[-1]
        self.rows = math.prod(node.output.shape[:-1])
        self.least_rows = self._batch = max(1, min(BATCH_VALUES // self._count, BATCH))
        self.scratch = (Tensor("spare words", INT32, (self.least_rows * self._count if kernel.spares else 1,)),)
        self.label = f"normalize x{kernel.lanes}"
        self.cycles = self.rows * (15 + self._count * kernel.cycles)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = *self.starts((self.node.input(), self.node.output), rows, at), self._parameters, at(self.scratch[0])
        yield Call(self._kernel, (*places, len(rows), self._batch, self._count, self._count))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows)


def lanes_for(node: Node, isa: Isa) -> int:
    return min(isa.lanes, power_below(node.output.shape[-1]))


def layout_of(node: Node, context: Context, any_order: bool = False) -> tuple[Type, Type, int, bool]:
    """The first fields of its `Normalize`. `any_order` if floats may be summed in an order that suits their count."""
    lanes, source = lanes_for(node, context.isa), context.stored(node.input())
    short = reducers.is_short(node.output.shape[-1], lanes, any_order or not source.floating)
    return source, context.stored(node.output), lanes, short
