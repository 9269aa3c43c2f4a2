"""MEAN, SUM, the other reductions, ARG_MAX and ARG_MIN: folds over whole axes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Vec, i32
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.loops import ONCE, Axis, Nest, cover, flatten, merge
from litejit.delegate.cpu.kernels.reduction import folds
from litejit.delegate.cpu.kernels.reduction.folds import Fold
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.cpu.storage import zero_point
from litejit.graph import Node, Shape, Tensor
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import FLOATS, INDICES, INT64, QUANTIZED


@dataclass(frozen=True)
class Reduce(Kernel):
    """Where the last axis is kept, each lane folds a channel of its own; elsewhere the lanes share a run of values."""

    fold: Fold
    kept: int  # loops over results, the channels aside
    folded: int  # loops over values, the innermost aside
    lanes: int
    channels: int | None  # taken at once, or None where the last axis is folded
    short: bool  # the folded last axis fits in two vectors

    def emit(self, k: Function, isa: Isa) -> None:
        fold, source, target = self.fold, k.pointer(), k.pointer()
        parameters, share = fold.parameters(k.pointer()), 1 / k.integer().to(fold.real)
        results = Nest(k, [1] * self.kept + ([self.channels] if self.channels else []))
        values, count, stride = Nest(k, [1] * self.folded), k.integer(), k.integer()
        starts = cover(self.channels, self.lanes) if self.channels else [0]
        lanes, size = self.lanes, fold.source.size
        with results.walk(source, target) as (source, target):
            totals = fold.start(k, lanes, len(starts))
            if isinstance(fold, folds.Extreme) and fold.starts_from_first:
                totals[0].value = fold.lift(isa, source, 1).lane(0).splat(lanes)
            with values.walk(source, target) as (source, _):

                def channels(index: Vec) -> list[Vec]:
                    return [fold.lift(isa, source + index * stride + start * size, lanes, index) for start in starts]

                def run(start: Vec) -> Vec:
                    return fold.lift(isa, source + start * size, lanes, k.vector(i32, range(lanes)) + start.to(i32))

                if self.channels:
                    fold.accumulate(k, totals, count, channels)
                else:
                    fold.accumulate_run(totals[0], count, self.short, run)
            for start, total in zip(starts, totals, strict=True):
                value = total.value if self.channels else total.value.reduce(fold.combine).splat(1)
                (target + start * fold.target.size).store(fold.finish(isa, value, share, parameters))


class ReduceStep(NodeStep):
    """Folds some axes of the first corner, of size `shape`, of a node's input. Rows are the outermost kept axis."""

    banded = True

    def __init__(
        self, node: Node, shape: Shape, axes: Sequence[int], fold: Fold, parameters: Sequence[float], isa: Isa
    ) -> None:
        super().__init__(node)
        self._parameters = constant(np.array(parameters, fold.total.dtype))
        self._count = math.prod(shape[axis] for axis in axes)
        walk = _walk(node.input(), shape, axes, fold.target.size)
        last = walk[-1] if walk and walk[-1].source == fold.source.size else Axis(1, 0, fold.target.size)
        self._channels = last if last.target else None
        self._kept = [axis for axis in walk if axis.target and axis is not last] or [ONCE]
        self._folded = [axis for axis in walk if not axis.target] or [ONCE]

        lanes, block = fold.lanes(isa, last.count), fold.block(isa, last.count) if last.target else None
        short = not block and last.count < 2 * lanes
        self._kernel = Reduce(fold, len(self._kept), len(self._folded) - 1, lanes, block, short)
        self.rows, self.columns = self._kept[0].count, ceil_div(last.count, block) if block else 1
        self.label = f"reduce {type(fold).__name__.lower()} x{block or lanes}"
        self.cycles = node.output.size * (self._count / lanes + (1 if block else 15))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        parts = [(self._kept[0], rows), *((axis, range(axis.count)) for axis in self._kept[1:])]
        if self._channels and (block := self._kernel.channels):
            # Columns share the channels out as evenly as whole blocks allow; the first takes what is left over.
            surplus = self.columns * block - self._channels.count
            start, stop = max(columns.start * block - surplus, 0), max(columns.stop * block - surplus, block)
            parts.append((self._channels, range(start, stop)))
        source = at(self.node.input()) + sum(axis.source * indices.start for axis, indices in parts)
        target = at(self.outputs[0]) + sum(axis.target * indices.start for axis, indices in parts)
        loops = flatten([*(axis._replace(count=len(indices)) for axis, indices in parts), *self._folded])
        yield Call(self._kernel, (source, target, self._parameters, self._count, *loops))

    def needs(self, tensor: Tensor, rows: range) -> range:
        stride = self._kept[0].source
        return range(rows.start * stride, tensor.nbytes - (self.rows - rows.stop) * stride)


def _walk(source: Tensor, shape: Shape, folded: Sequence[int], target_size: int) -> list[Axis]:
    """A folded axis is one that stands still in the target."""
    axes, source_stride, target_stride = [], source.dtype.itemsize, target_size
    for axis in reversed(range(len(shape))):
        axes.append(Axis(shape[axis], source_stride, 0 if axis in folded else target_stride))
        source_stride *= source.shape[axis]
        target_stride *= 1 if axis in folded else shape[axis]
    return merge(reversed(axes))


def _missing_fold(node: Node) -> str | None:
    dtype = node.input().dtype
    missing = {ops.Mean: INDICES, ops.ReduceProd: QUANTIZED}.get(type(node.op), ())
    return f"{node.op.name} has no kernel for {dtype}" if dtype in missing else None


@lowers(
    *(ops.Mean, ops.Sum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceAny, ops.ReduceAll),
    refusal=_missing_fold,
)
def _lower_reduction(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    return [ReduceStep(node, node.input().shape, node.op.axes(node), *_fold(node, context), context.isa)]


def _fold(node: Node, context: Context) -> tuple[Fold, Sequence[float]]:
    op, x, y = node.op, node.input(), node.output
    source, target = context.stored(x), context.stored(y)
    if isinstance(op, ops.ReduceProd):
        return folds.Product(source, target), ()
    if not isinstance(op, ops.Sum):
        greatest = isinstance(op, ops.ReduceMax | ops.ReduceAny)
        if not source.floating or op.starts_from_first(node):
            return folds.Extreme(source, target, greatest, source.floating), source.limits
        return folds.Extreme(source, target, greatest), sorted([op.initial(node), np.inf if greatest else -np.inf])
    if x.dtype in QUANTIZED:
        offset = (2**31 - op.count(node) * (zero_point(x, source))) % 2**32 - 2**31  # sums wrap too
        return folds.RescaledSum(source, target), (offset, *op.multiplier(node), zero_point(y, target))
    if isinstance(op, ops.Mean) and x.dtype in FLOATS:
        return folds.Average(source, target), (*source.limits, 0, 0)
    return folds.Sum(source, target), ()


def too_wide_for_keys(node: Node) -> str | None:
    return f"{node.op.name} has no kernel for int64" if node.input().dtype == INT64 else None


@lowers(ops.ArgMax, ops.ArgMin, refusal=too_wide_for_keys)
def _lower_position(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, axis, greatest = node.input(), node.op.axis(node), isinstance(node.op, ops.ArgMax)
    fold = folds.Position.of(context.stored(x), context.stored(node.output), greatest, max(x.shape[axis], 2))
    return [ReduceStep(node, x.shape, [axis], fold, (), context.isa)]
