"""The kernel of a `RowFunction`, such as a quantized norm. A batch of rows passes through all of its stages.

A stage sums an expression of each value, or makes one statistic from others, or gives the results. Only the statistics
are kept between stages, with a lane for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, concat, i16, i32, minimum, type_of
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.reduction.axes import rescaled_sum
from litejit.delegate.cpu.kernels.reduction.batches import BATCH, Batch, batches
from litejit.delegate.cpu.kernels.reduction.reducers import RescaledSum
from litejit.delegate.cpu.kernels.rules import RULES, lowers
from litejit.delegate.cpu.steps import Address, Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas import fusion
from litejit.delegate.formulas.expression import Expression
from litejit.graph import Node, Tensor, is_8_bit, is_scalar
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_above
from litejit.passes.row_functions import RowFunction, Varies

_UNROLLED = 4  # vectors of a row
_BATCH_SIZE = 16 * 1024  # bytes of the rows of a batch, which stay in the first-level cache from stage to stage


class Operand(NamedTuple):
    """An input, or the table in which a stage leaves its statistic."""

    type: Type
    varies: Varies


class Stage(NamedTuple):
    expression: Expression
    operands: tuple[int, ...]  # positions among the inputs, followed by the results of the stages
    result: Operand
    reducer: RescaledSum | None


@frozen
class ApplyToRows(Kernel):
    """Takes the inputs, the output, each stage's constants and reducer's parameters, and the rows, all and at once."""

    inputs: tuple[Operand, ...]
    stages: tuple[Stage, ...]
    columns: int
    lanes: int

    def emit(self, k: Function, isa: Isa) -> None:
        *inputs, output = (k.pointer() for _ in range(len(self.inputs) + 1))
        constants = [(k.pointer(), k.pointer()) for _ in self.stages]
        for batch in batches(k.integer(), isa, k.integer()):
            known = [
                (at + batch.first * self._row_size(kind), kind) for at, kind in zip(inputs, self.inputs, strict=True)
            ]
            for stage, (words, parameters) in zip(self.stages, constants, strict=True):
                operands, type = [known[at] for at in stage.operands], stage.result.type
                rows = _Rows(self, isa, batch, stage.expression, isa.hold(words), operands)
                if stage.result.varies is Varies.BY_BOTH:
                    rows.store(output + batch.first * self._row_size(stage.result), type)
                    continue
                if stage.reducer:
                    totals = rows.totals(stage.reducer.source)
                    values = stage.reducer.finish(isa, totals, totals, stage.reducer.parameters(parameters))
                else:
                    values = stage.expression.apply(isa, words, [at.load(kind.type, BATCH) for at, kind in operands])
                known.append((k.stack(BATCH * type.size), stage.result))
                known[-1][0].store(values)

    def _row_size(self, operand: Operand) -> int:
        return self.columns * operand.type.size * (operand.varies is Varies.BY_BOTH)


class _Rows:
    """An expression of each value of a batch. The ends of several rows, past their whole vectors, share one vector."""

    def __init__(
        self, kernel: ApplyToRows, isa: Isa, batch: Batch, expression: Expression, constants: Ptr,
        operands: Sequence[tuple[Ptr, Operand]],
    ) -> None:  # fmt: skip
        self._k, self._isa, self._batch, self._operands = batch.count.k, isa, batch, operands
        self._apply: Callable[[Sequence[Vec]], Vec] = lambda values: expression.apply(isa, constants, values)
        self._columns, self._lanes, self._rest = kernel.columns, kernel.lanes, kernel.columns % kernel.lanes
        self._whole = self._columns - self._rest
        self._width = max(power_above(self._rest), self._lanes // 4)  # of a row's share of such a vector

    def store(self, target: Ptr, type: Type) -> None:
        with self._k.loop(self._batch.count) as row:
            for start, values in self._vectors(row):
                (target + row * (self._columns * type.size) + start * type.size).store(values)
        for row, values in self._ends():
            (target + row * (self._columns * type.size) + self._whole * type.size).store(values, self._rest)

    def totals(self, type: Type) -> Vec:
        ends = self._k.stack(BATCH * self._width * type.size)
        for row, values in self._ends():
            (ends + row * (self._width * type.size)).store(values)

        def partial(row: Vec) -> Vec:
            total = Var(self._k.constant(i32, 0, self._isa.lanes))
            for _, values in self._vectors(row):
                total.value = _add_up(self._isa, total.value, values)
            if self._rest:
                end = (ends + row * (self._width * type.size)).load(type, self._lanes, self._rest)
                total.value = _add_up(self._isa, total.value, end)
            return total.value

        return self._batch.reduce(partial, Vec.__add__)

    def _vectors(self, row: Vec) -> Iterator[tuple[int | Vec, Vec]]:
        loads = [self._loader(*operand, row, self._lanes) for operand in self._operands]
        if self._whole <= _UNROLLED * self._lanes:
            for first in range(0, self._whole, self._lanes):
                yield first, self._apply([load(first, None) for load in loads])
        else:
            with self._k.loop(self._whole, step=self._lanes) as start:
                yield start, self._apply([load(start, None) for load in loads])

    def _ends(self) -> Iterator[tuple[Vec, Vec]]:
        if not self._rest:
            return
        together, count = self._lanes // self._width, self._batch.count
        with self._k.loop(count, step=together) as first:
            rows = [minimum(first + number, count - 1) for number in range(together)]
            loads = ([self._loader(*operand, row, self._width) for row in rows] for operand in self._operands)
            values = self._apply([concat([load(self._whole, self._rest) for load in own]) for own in loads])
            for number, row in enumerate(rows):
                yield row, values.part(number * self._width, self._width)

    def _loader(self, place: Ptr, operand: Operand, row: Vec, lanes: int) -> Callable[[int | Vec, int | None], Vec]:
        type, varies = operand
        if varies is Varies.BY_ROW:
            repeated = (place + row * type.size).broadcast(type, lanes)
            return lambda start, count: repeated
        first = place + row * (self._columns * type.size) if varies is Varies.BY_BOTH else place
        return lambda start, count: (first + start * type.size).load(type, lanes, count)


def _add_up(isa: Isa, total: Vec, values: Vec) -> Vec:
    """The total plus the values, in any of its lanes."""
    if values.type is isa.dot.inputs and len(values) == isa.lanes * isa.dot.depth:
        return isa.dot.accumulate(total, values, total.k.constant(isa.dot.weights, 1, len(values)))
    for start in range(0, len(values), 2 * isa.lanes):
        pairs = values.part(start, 2 * isa.lanes).to(i16)
        total = isa.pair_dot(total, pairs, pairs.like(1))
    return total


class RowFunctionStep(NodeStep):
    banded, label = True, "row function"

    def __init__(self, node: Node[RowFunction], context: Context) -> None:
        super().__init__(node)
        op, y, self._context = node.op, node.output, context
        columns, self._makers = y.shape[-1], {part.output: part for part in op.nodes}
        self._known = {x: Operand(context.stored(node.input(at)), varies) for at, (x, varies) in enumerate(op.sources)}
        inputs, self._stages, self._constants = tuple(self._known.values()), list[Stage](), list[Address]()
        # A statistic that only other statistics read needs no table.
        for part in op.nodes:
            if isinstance(part.op, ops.Sum):
                self._add_stage(part)
            elif part.output not in op.statistics:
                for x in (x for x in part.operands if x in op.statistics and x not in self._known):
                    self._add_stage(self._makers[x], Varies.BY_ROW)
        self._add_stage(op.nodes[-1], Varies.BY_BOTH, context.stored(y))

        narrowest = min(stage.reducer.source.size for stage in self._stages if stage.reducer)
        self._kernel = ApplyToRows(inputs, tuple(self._stages), columns, context.isa.vector_size // narrowest)
        self.rows = y.size // columns
        self.least_rows = max(1, min(_BATCH_SIZE * self.rows // y.nbytes, BATCH))
        passes = [stage for stage in self._stages if stage.reducer or stage is self._stages[-1]]
        self.cycles = y.size / self._kernel.lanes * sum(stage.expression.cost + 2 for stage in passes) / 2

    def _add_stage(self, last: Node, varies: Varies = Varies.BY_ROW, type: Type | None = None) -> None:
        """The one that gives this node's result."""
        parameters: Sequence[int] = ()
        result, reducer = Operand(type or self._held(last.output), varies), None
        made = last.input() if isinstance(last.op, ops.Sum) else last.output
        if made is not last.output:
            reducer, parameters = rescaled_sum(last, self._held(made), result.type)
        nodes, operands = _needed(made, self._makers, self._known)
        types = {x: self._known[x].type for x in operands}
        fused = fusion.fuse_values(nodes, self._context.isa, types, reducer.source if reducer else result.type)
        self._stages.append(Stage(fused.expression, tuple(map(list(self._known).index, operands)), result, reducer))
        self._constants += fused.constants, constant(np.array(parameters, np.int32))
        self._known[last.output] = result

    def _held(self, tensor: Tensor) -> Type:
        return self._context.isa.byte if is_8_bit(tensor) else type_of(tensor.dtype)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        node, kinds = self.node, (*self._kernel.inputs, self._stages[-1].result)
        ends = zip(filter(None, (*node.inputs, node.output)), kinds, strict=True)
        places = (at(x) + self.part(x, rows).start * (kind.varies is Varies.BY_BOTH) for x, kind in ends)
        yield Call(self._kernel, (*places, *self._constants, len(rows), self.least_rows))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows) if tensor.size == self.node.output.size else range(tensor.nbytes)


def _needed(y: Tensor, makers: dict[Tensor, Node], known: Mapping[Tensor, Operand]) -> tuple[list[Node], list[Tensor]]:
    """The nodes that compute it from the known tensors, in running order, and which of those they read."""
    wanted, nodes = {y}, list[Node]()
    for node in reversed(makers.values()):
        if node.output in wanted and node.output not in known:
            nodes.insert(0, node)
            wanted.update(x for x in filter(None, node.inputs) if not is_scalar(x))
    return nodes, [x for x in known if x in wanted]


def _refusal(node: Node[RowFunction]) -> str | None:
    parts = (RULES.refusal(part) if isinstance(part.op, ops.Sum) else fusion.refusal(part) for part in node.op.nodes)
    return next(filter(None, parts), None)


@lowers(RowFunction, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [RowFunctionStep(nodes[0], context)]
