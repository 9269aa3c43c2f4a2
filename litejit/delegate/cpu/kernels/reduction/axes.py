"""Reductions over whole axes: MEAN, SUM and their kin, ARG_MAX and ARG_MIN."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Vec, i32, type_of
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Axis, merge
from litejit.delegate.cpu.kernels.loops import ONCE, Nest, cover, flatten
from litejit.delegate.cpu.kernels.reduction import reducers
from litejit.delegate.cpu.kernels.reduction.batches import BATCH, batches
from litejit.delegate.cpu.kernels.reduction.reducers import Reducer
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import FLOATS, INT64, QUANTIZED


@frozen
class Reduce(Kernel):
    """If the last axis is kept, each lane reduces a channel of its own. Otherwise vectors run along that axis."""

    reducer: Reducer
    kept: int  # loops over results, the channels aside
    reduced: int  # loops over values, the innermost aside
    lanes: int
    channels: int | None  # taken at once, or None where the last axis is reduced
    short: bool  # of a reduced last axis; see `accumulate_run`
    count_arguments: ClassVar[tuple[int, ...]] = (3, -3)  # where the values are one run

    @property
    def least_count(self) -> int:
        return 1 if self.channels else self.lanes

    def emit(self, k: Function, isa: Isa) -> None:
        reducer, source, target = self.reducer, k.pointer(), k.pointer()
        parameters, inverse_count = reducer.parameters(k.pointer()), 1 / k.integer().to(reducer.real)
        if not self.channels and self.kept == 1:
            rows, stride, _ = (k.integer() for _ in range(3))
            totals = self._totals(k, isa)
            for batch in batches(rows, isa):
                first = source + batch.first * stride
                total = batch.reduce(lambda row: totals(first + row * stride)[0], reducer.combine)  # noqa: B023
                values = reducer.finish(isa, total, inverse_count, parameters)
                (target + batch.first * reducer.target.size).store(values, batch.count)
            return
        results = Nest(k, [1] * self.kept + ([self.channels] if self.channels else []))
        totals = self._totals(k, isa)
        with results.walk(source, target) as (source, target):
            for start, total in zip(self._starts, totals(source), strict=True):
                value = total if self.channels else total.reduce(reducer.combine).splat(1)
                (target + start * reducer.target.size).store(reducer.finish(isa, value, inverse_count, parameters))

    @property
    def _starts(self) -> list[int]:
        return cover(self.channels, self.lanes) if self.channels else [0]

    def _totals(self, k: Function, isa: Isa) -> Callable[[Ptr], list[Vec]]:
        """Take the last arguments, and give what reduces the values of one result, or of one block of channels."""
        values, count, stride = Nest(k, [1] * self.reduced), k.integer(), k.integer()
        reducer, lanes, size = self.reducer, self.lanes, self.reducer.source.size

        def reduce(source: Ptr) -> list[Vec]:
            totals = reducer.start(k, lanes, len(self._starts))
            if isinstance(reducer, reducers.Extreme) and reducer.starts_from_first:
                totals[0].value = reducer.load(isa, source, 1).lane(0).splat(lanes)
            with values.walk(source, source) as (source, _):

                def channels(index: Vec) -> list[Vec]:
                    return [reducer.load(isa, source + index * stride + at * size, lanes, index) for at in self._starts]

                def run(start: Vec) -> Vec:
                    return reducer.load(isa, source + start * size, lanes, k.vector(i32, range(lanes)) + start.to(i32))

                if self.channels:
                    reducer.accumulate(k, totals, count, channels)
                else:
                    reducer.accumulate_run(totals[0], count, self.short, run)
            return [total.value for total in totals]

        return reduce


class ReduceStep(NodeStep):
    """Reduces some axes of the input, which is first cropped to `shape`. Rows are the outermost kept axis."""

    banded = True

    def __init__(
        self, node: Node, shape: Shape, axes: Sequence[int], reducer: Reducer, parameters: Sequence[float], isa: Isa
    ) -> None:
        super().__init__(node)
        self._parameters = constant(np.array(parameters, reducer.total.dtype))
        self._count = math.prod(shape[axis] for axis in axes)
        walk = _walk(node.input(), shape, axes, reducer.target.size)
        last = walk[-1] if walk and walk[-1].source == reducer.source.size else Axis(1, 0, reducer.target.size)
        self._channels = last if last.target else None
        self._kept = [axis for axis in walk if axis.target and axis is not last] or [ONCE]
        self._reduced = [axis for axis in walk if not axis.target] or [ONCE]

        lanes, block = reducer.lanes(isa, last.count), reducer.block(isa, last.count) if last.target else None
        short = not block and reducers.is_short(last.count, lanes, not reducer.source.floating)
        self._kernel = Reduce(reducer, len(self._kept), len(self._reduced) - 1, lanes, block, short)
        # All that decides the order in which values are combined, but for their number.
        self.grouping = len(self._reduced), bool(block), reducers.VECTORS // ceil_div(block, lanes) if block else lanes
        self.rows, self.columns = self._kept[0].count, ceil_div(last.count, block) if block else 1
        self.least_rows = 1 if block else min(BATCH, ceil_div(2048, self._count))
        self.label = f"reduce {type(reducer).__name__.lower()} x{block or lanes}"
        self.cycles = node.output.size * (self._count / lanes + (1 if block else 8))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        parts = [(self._kept[0], rows), *((axis, range(axis.count)) for axis in self._kept[1:])]
        if self._channels and (channels := self.channels_read(columns)):
            parts.append((self._channels, channels))
        source = at(self.node.input()) + sum(axis.source * indices.start for axis, indices in parts)
        target = at(self.outputs[0]) + sum(axis.target * indices.start for axis, indices in parts)
        loops = flatten([*(axis._replace(count=len(indices)) for axis, indices in parts), *self._reduced])
        yield Call(self._kernel, (source, target, self._parameters, self._count, *loops))

    def channels_read(self, columns: range) -> range | None:
        """Columns share the channels out as evenly as whole blocks allow; the first takes what is left over."""
        if not self._channels or not (block := self._kernel.channels):
            return None
        surplus = self.columns * block - self._channels.count
        return range(max(columns.start * block - surplus, 0), max(columns.stop * block - surplus, block))

    def needs(self, tensor: Tensor, rows: range) -> range:
        stride = self._kept[0].source
        return range(rows.start * stride, tensor.nbytes - (self.rows - rows.stop) * stride)


def _walk(source: Tensor, shape: Shape, reduced: Sequence[int], target_size: int) -> list[Axis]:
    """The loops over the input, merged where they can be. A reduced axis has a target stride of 0."""
    axes, source_stride, target_stride = [], source.dtype.itemsize, target_size
    for axis in reversed(range(len(shape))):
        axes.append(Axis(shape[axis], source_stride, 0 if axis in reduced else target_stride))
        source_stride *= source.shape[axis]
        target_stride *= 1 if axis in reduced else shape[axis]
    return merge(reversed(axes))


@lowers(ops.Mean, ops.Sum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceAny, ops.ReduceAll)
def _lower_reduction(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, axes = node.input(), node.op.axes(node)
    if isinstance(node.op, ops.ReduceProd) and node.op.is_quantized(node):
        from litejit.delegate.cpu.kernels.folds import rescaled_product

        return [rescaled_product(node, _walk(x, x.shape, axes, x.dtype.itemsize), context)]
    return [ReduceStep(node, x.shape, axes, *_reduce(node, context), context.isa)]


def _reduce(node: Node, context: Context) -> tuple[Reducer, Sequence[float]]:
    op, x, y = node.op, node.input(), node.output
    source, target, own = context.stored(x), context.stored(y), type_of(x.dtype)
    if isinstance(op, ops.ReduceProd):
        return reducers.Product(source, target, own), ()
    if not isinstance(op, ops.Sum) or x.dtype == bool:
        greatest = isinstance(op, ops.ReduceMax | ops.ReduceAny | ops.Sum)
        if not source.floating or op.starts_from_first(node):
            return reducers.Extreme(source, target, greatest, source.floating), source.limits
        return reducers.Extreme(source, target, greatest), sorted([op.initial(node), np.inf if greatest else -np.inf])
    if op.is_quantized(node) and x.dtype in QUANTIZED:
        return rescaled_sum(node, source, target)
    if isinstance(op, ops.Mean) and x.dtype in FLOATS:
        return reducers.Average(source, target), (*source.limits, 0, 0)
    if isinstance(op, ops.Mean) or x.dtype in QUANTIZED:
        return reducers.PlainSum(source, target, own, isinstance(op, ops.Mean)), ()
    return reducers.Sum(source, target), ()


def rescaled_sum(node: Node[ops.Sum], source: Type, target: Type) -> tuple[reducers.RescaledSum, Sequence[int]]:
    """For a quantized SUM or MEAN, with its parameters."""
    offset = (2**31 - node.op.count(node) * zero_point(node.input(), source)) % 2**32 - 2**31  # sums wrap too
    return reducers.RescaledSum(source, target), (offset, *node.op.multiplier(node), zero_point(node.output, target))


def refuse_int64(node: Node) -> str | None:
    """An `ArgExtreme` key has no room for both an int64 and its index."""
    return f"{node.op.name} has no kernel for int64" if node.input().dtype == INT64 else None


@lowers(ops.ArgMax, ops.ArgMin, refusal=refuse_int64)
def _lower_arg_extreme(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, axis, greatest = node.input(), node.op.axis(node), isinstance(node.op, ops.ArgMax)
    reducer = reducers.ArgExtreme.of(context.stored(x), context.stored(node.output), greatest, max(x.shape[axis], 2))
    return [ReduceStep(node, x.shape, [axis], reducer, (), context.isa)]
