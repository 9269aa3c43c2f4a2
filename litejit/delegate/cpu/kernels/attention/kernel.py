"""The loops of every attention kernel. The numbers of heads, queries and keys are arguments.

A row is one query of one head. Neighbouring rows that have the same keys and values, as grouped heads do, are a group.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, f32, i32, i64, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.reduction.batches import BATCH, Combine, batches
from litejit.delegate.cpu.steps import Kernel
from litejit.delegate.formulas.expression import Expression
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up

QUERIES, KEYS, VALUES = range(3)
# Converters write -infinity in a mask as the lowest finite float. A key at or under this has a probability of 0, if the
# row has another key above half of it.
_HIDDEN = -(2.0**126)


class Operand(NamedTuple):
    type: Type
    expression: Expression  # from the stored values to those that are multiplied
    depth: int


class Sizes(NamedTuple):
    """The bytes of each part of a thread's working memory, and two strides that follow from the number of keys."""

    queries: int
    scores: int
    results: int
    row_terms: int  # a word for each row of the block, as its arithmetic needs
    probabilities: int = 0
    staged: int = 0  # a few keys or values on their way to be packed
    keys: int = 0
    values: int = 0
    key_terms: int = 0
    value_terms: int = 0
    score_stride: int = 0  # from row to row, of the probabilities too
    value_stride: int = 0  # from one block of channels to the next


PARTS = Sizes._fields[:-2]


class Frame:
    """A call's arguments, and the group and the block at hand."""

    count: Vec  # of the rows in the block
    live: Vec  # the keys that they attend to
    _first: Vec
    _group: Ptr

    def __init__(self, k: Function, isa: Isa, kernel: Attend) -> None:
        self.k, self.isa, self._operands = k, isa, kernel.operands
        self._by_row = [k.pointer() for _ in range(2 + len(kernel.masks))]  # the queries, the result and the masks
        self._by_group, self.strides = [k.pointer(), k.pointer()], [k.integer(), k.integer()]
        self._rows, self._groups = k.pointer(), k.pointer()  # tables of the offsets into those
        self.constants, self.parameters = [k.pointer() for _ in range(5)], k.pointer()  # of the expressions; the rest
        self.key_count = k.pointer().load(i32).to(i64).clamp(1, k.integer())
        self._query_count, self._head_rows = k.pointer().load(i32).to(i64), k.integer()
        self.queries, self.scores, self.results, self.row_terms, self.probabilities = (k.pointer() for _ in range(5))
        self.staged, self.keys, self.values, self.key_terms, self.value_terms = (k.pointer() for _ in range(5))
        self.score_stride, self.value_stride = k.integer(), k.integer()

    def groups(self) -> Iterator[tuple[Vec, Vec]]:
        """The call's rows in each group."""
        start, stop, length = (self.k.integer() for _ in range(3))
        with self.k.loop((stop + length - 1) // length, start // length) as group:
            self._group = self._groups + group * 16
            yield maximum(group * length, start), minimum(group * length + length, stop)

    def blocks(self, start: Vec, stop: Vec, size: int) -> Iterator[None]:
        """From the last, which under a causal mask has most keys. Those with only a bucket's spare rows are left."""
        last = (stop - start - 1) // size * size
        with self.k.loop(stop - start, step=size) as done:
            self._first = start + last - done
            self.count = minimum(stop - self._first, size)
            query = self._first % self._head_rows
            with self.k.when((query < self._query_count) | (query + self.count > self._head_rows)):
                yield

    def row(self, row: Vec, tensor: int) -> Ptr:
        """Of the block, in the queries (0), the result (1) or a mask."""
        return self._by_row[tensor] + (self._rows + (self._first + row) * 8 * len(self._by_row) + 8 * tensor).load(i64)

    def reduce(self, count: Vec, partial: Callable[[Vec], Vec], combine: Combine) -> Iterator[tuple[Vec, Vec]]:
        """For each batch of so many rows or keys: the first one, and a lane for each, combined from its `partial`."""
        for batch in batches(count, self.isa):
            yield batch.first, batch.reduce(lambda number: partial(batch.first + number), combine)  # noqa: B023

    def source(self, operand: int, index: Vec) -> Ptr:
        if operand == QUERIES:
            return self.row(index, 0)
        start = self._by_group[operand - 1] + (self._group + 8 * (operand - 1)).load(i64)
        return start + index * self.strides[operand - 1]

    def load(self, operand: int, source: Ptr, start: int | Vec, count: int | Vec | None, fill: Vec | int = 0) -> Vec:
        """One vector of a row of an operand. Lanes past `count` get `fill`."""
        type, expression, _ = self._operands[operand]
        lanes = self.isa.vector_size // type.size
        values = (source + start * type.size).load(type, lanes, count)
        values = expression.apply(self.isa, self.constants[operand], [values])
        return (
            values
            if count is None
            else (self.k.vector(i32, range(lanes)) < self.k.index(count).to(i32)).select(values, fill)
        )

    def copy(self, operand: int, index: Vec, target: Ptr, type: Type, fill: Vec | int = 0) -> None:
        """A row of an operand as `type`, padded to whole vectors."""
        source, (stored, _, depth) = self.source(operand, index), self._operands[operand]
        for start, count in vectors(self.k, depth, self.isa.vector_size // stored.size):
            (target + start * type.size).store(self.load(operand, source, start, count, fill).to(type))


@frozen
class Attend(Kernel):
    operands: tuple[Operand, ...]
    adjustment: Expression | None  # of the scores and the masks
    shift: Expression | None  # of the adjusted scores and their row's greatest
    masks: tuple[tuple[Type, bool], ...]  # and whether each varies from key to key
    hiding: int | None  # the mask that is added last, which can hide keys
    target: Type

    @abstractmethod
    def block(self, isa: Isa) -> int:
        """The rows that it takes at once."""

    @abstractmethod
    def score_type(self) -> Type: ...

    @abstractmethod
    def score(self, f: Frame) -> None:
        """From the queries to the scores, of which there may be more than the live ones."""

    @abstractmethod
    def softmax(self, f: Frame) -> None: ...

    @abstractmethod
    def weigh(self, f: Frame) -> None:
        """From the probabilities to the results."""

    @abstractmethod
    def finish(self, f: Frame, row: Vec, target: Ptr) -> None: ...

    def prepare(self, f: Frame, ready: Var) -> None:
        """Do what the group's keys and values need. `ready` starts at 0 in each group."""

    def row_size(self, isa: Isa) -> int:
        """The bytes of a query, a key, a value or a result in working memory."""
        return 4 * round_up(max(operand.depth for operand in self.operands), isa.vector_size)

    def sizes(self, isa: Isa, keys: int) -> Sizes:
        # Rows have room for two vectors of padding, and an odd number of cache lines, which spreads them over its sets.
        stride = round_up(keys * max(self.score_type().size, 2) + 4 * isa.vector_size, 128) + 64
        block, rows = self.block(isa), self.block(isa) * self.row_size(isa)
        terms = 4 * round_up(block, BATCH)
        return Sizes(queries=rows, scores=block * stride, results=rows, row_terms=terms, score_stride=stride)

    def emit(self, k: Function, isa: Isa) -> None:
        f = Frame(k, isa, self)
        for start, stop in f.groups():
            ready = Var(k.index(0))
            for _ in f.blocks(start, stop, self.block(isa)):
                f.live = f.key_count if self.hiding is None else self._live_keys(f, 2 + self.hiding)
                self.prepare(f, ready)
                self.score(f)
                if self.adjustment:
                    with k.loop(f.count) as row:
                        self._adjust(f, row, self.adjustment)
                if self.shift:
                    self._shift(f, self.shift)
                self.softmax(f)
                self.weigh(f)
                with k.loop(f.count) as row:
                    self.finish(f, row, f.row(row, 1))

    def _live_keys(self, f: Frame, mask: int) -> Vec:
        """Up to the last key that some row of the block does not hide, and at least one."""
        k, lanes, total = f.k, f.isa.lanes, f.key_count
        floor = _HIDDEN if len(self.masks) == 1 else -math.inf  # another mask could lower the other keys as far
        live = Var(k.index(1))
        with k.loop(f.count) as done, k.when(live.value < total):
            source = f.row(f.count - 1 - done, mask)  # under a causal mask, the last row settles it
            first = source.load(f32)
            known = (first > floor / 2).select(live.value, 0)
            ends, top = Var(k.constant(i32, 0, lanes)), Var(first.splat(lanes))
            for start, count in vectors(k, total - known, lanes):
                stops = k.vector(i32, range(1, lanes + 1)) + (known + start).to(i32)
                values = (source + (known + start) * 4).load(f32, lanes, count)
                values = values if count is None else (stops <= total.to(i32)).select(values, -math.inf)
                ends.value, top.value = (~(values <= floor)).select(stops, ends.value), maximum(top.value, values)
            highest = top.value.reduce(maximum)
            all_low = (highest > -math.inf) & (highest <= floor / 2)
            live.value = maximum(live.value, all_low.select(total, ends.value.reduce(maximum).to(i64)))
        return live.value

    def _shift(self, f: Frame, expression: Expression) -> None:
        type, k = self.score_type(), f.k
        lanes = f.isa.vector_size // type.size
        with k.loop(f.count) as row:
            scores, top = f.scores + row * f.score_stride, Var(k.constant(type, type.limits[0], lanes))
            (scores + f.live * type.size).store(top.value)
            with k.loop(f.live * type.size, step=f.isa.vector_size) as at:
                top.value = maximum(top.value, (scores + at).load(type, lanes))
            greatest = top.value.reduce(maximum).splat(lanes)
            with k.loop(f.live * type.size, step=f.isa.vector_size) as at:
                (scores + at).store(
                    expression.apply(f.isa, f.constants[4], [(scores + at).load(type, lanes), greatest])
                )

    def _adjust(self, f: Frame, row: Vec, expression: Expression) -> None:
        type, scores = self.score_type(), f.scores + row * f.score_stride
        lanes, masks = f.isa.vector_size // type.size, [f.row(row, 2 + number) for number in range(len(self.masks))]
        # Rather than read part of a mask's vector, go on to the vector's end wherever the mask has those keys.
        for start, count in vectors(f.k, minimum((f.live + lanes - 1) & -lanes, f.key_count), lanes):
            others = [
                (mask + start * own.size).load(own, lanes, count) if varies else mask.load(own).splat(lanes)
                for mask, (own, varies) in zip(masks, self.masks, strict=True)
            ]
            place = scores + start * type.size
            place.store(expression.apply(f.isa, f.constants[3], [place.load(type, lanes), *others]))
