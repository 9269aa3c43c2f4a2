"""Operators that fill a tensor and then write or accumulate values, in order, at places that indices name."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, i64, maximum, minimum, type_of, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.moves import filler_of
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Kernel, OneCall, Step
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.ops.dtypes import BOOL, FLOAT32, INDICES, NUMBERS, QUANTIZED
from litejit.ops.scattering import Segmented
from litejit.passes.bounds import BoundedSegmentSum

_COMBINE: dict[str, Callable[[Vec, Vec], Vec]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "fmax": maximum,
    "fmin": minimum,
    "replace": lambda old, new: new,
}
_ACCUMULATED = (FLOAT32, *QUANTIZED, *INDICES, BOOL)  # float16 would be rounded after each value


class Placement(NamedTuple):
    """target[outer, *indices[outer, pick], :] takes values[pick, :], or the one value that there is."""

    indices: Tensor
    values: Tensor
    rest: Tensor  # the scalar that the target starts as
    indexed: Shape
    run: int = 1
    combine: str = "replace"
    skips: str = ""  # which indices are left out rather than refused: "negative" or "outside"
    inner: int = 0  # if not 0, the indices are [outer, inner], and each names a place in a column of its own
    total: Tensor | None = None  # if the target ends after the largest index, where its number of runs is written


@frozen
class Scatter(Kernel):
    own: Type
    stored: tuple[Type, Type, Type, Type]  # of the indices, the values, the rest and the target
    rank: int
    run: int
    combine: str
    skips: str
    counts: bool

    def emit(self, k: Function, isa: Isa) -> None:
        indices, values, rest, target = (k.pointer() for _ in range(4))
        total, outer, inner, outer_step, inner_step, place_step, value_step = (k.integer() for _ in range(7))
        sizes = [k.integer() for _ in range(self.rank)]
        if self.counts:
            largest = _largest(indices, self.stored[0], inner, isa.lanes)
            fits, total = largest < sizes[0], (largest + 1) * self.run
            k.pointer().store(fits.select(largest + 1, -1))
            with k.when(~fits):
                k.leave(0)
        (index_type, _, rest_type, stored), lanes = self.stored, max(isa.vector_size // self.own.size, 1)
        filler = restore(rest.load(rest_type), stored).splat(lanes)
        for start, count in vectors(k, total, lanes):
            (target + start * stored.size).store(filler, count)
        with k.loop(outer) as row, k.loop(inner) as column:
            pick, place, wanted = row * inner + column, k.index(0), k.index(0).equals(0)
            for axis, size in enumerate(sizes):
                index = (indices + (pick * self.rank + axis) * index_type.size).load(index_type).to(i64)
                inside, place = index.view(u64) < size.view(u64), place * size + index
                wanted &= inside
                if self.skips != "outside":
                    with k.when(index >= size if self.skips else ~inside):
                        k.leave(1)
            with k.when(wanted):
                first = row * outer_step + column * inner_step + place * place_step
                self._join(k, values + pick * value_step, target + first * stored.size, lanes)

    def _join(self, k: Function, source: Ptr, target: Ptr, lanes: int) -> None:
        """In whole vectors of falling widths: a load that follows a masked store of its bytes waits for the cache."""
        done = 0
        while done < self.run:
            width = min(lanes, power_below(self.run - done))
            stop = self.run - (self.run - done) % width
            with k.loop(stop, done, width) as start:
                at = start * self.own.size
                old, new = (target + at).load(self.stored[3], width), (source + at).load(self.stored[1], width)
                result = _COMBINE[self.combine](restore(old, self.own), restore(new, self.own))
                (target + at).store(restore(result, self.stored[3]))
            done = stop


def _largest(indices: Ptr, type: Type, count: Vec, lanes: int) -> Vec:
    """Or -1, if that is larger."""
    k, whole = count.k, count & -lanes
    largest = Var(k.constant(type, -1, lanes))
    for start, stop, step in (0, whole, lanes), (whole, count, None):
        with k.loop(stop, start, step or 1) as at:
            largest.value = maximum(largest.value, (indices + at * type.size).load(type, step))
    return largest.value.reduce(maximum).to(i64)


def _scatter(node: Node, how: Placement, context: Context) -> Step:
    y, rank, places, own = node.output, len(how.indexed), math.prod(how.indexed), type_of(node.output.dtype)
    indices, values, rest, target = map(context.stored, tensors := (how.indices, how.values, how.rest, y))
    kernel = Scatter(own, (indices, values, rest, target), rank, how.run, how.combine, how.skips, bool(how.total))
    picks, inner = how.indices.size // rank, how.inner
    walk = (picks // inner, inner, places * inner, 1, inner) if inner else (1, picks, 0, 0, how.run)
    sizes = y.size, *walk, how.run * own.size * (how.values.size > 1), *how.indexed
    cycles = (y.nbytes + how.values.nbytes) / context.isa.vector_size + 6 * picks
    return OneCall(node, "scatter", kernel, (*tensors, *sizes, *filter(None, [how.total])), cycles)


@lowers(ops.ScatterNd, dtypes=_ACCUMULATED)
def _lower_scatter(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    y, rank = node.output, node.input(0).shape[-1]
    combine = "fmax" if y.dtype == BOOL else "add"
    how = Placement(
        node.input(0), node.input(1), filler_of(0, y).tensor, y.shape[:rank], math.prod(y.shape[rank:]), combine
    )
    return [_scatter(node, how, context)]


@lowers(ops.SparseToDense, dtypes=(*NUMBERS, BOOL))
def _lower_sparse(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    return [_scatter(node, Placement(node.input(0), node.input(2), node.input(3), node.output.shape), context)]


@lowers(*(kind for kind in ops.OPERATORS.values() if issubclass(kind, Segmented)), dtypes=_ACCUMULATED)
def _lower_segments(nodes: Sequence[Node[Segmented]], context: Context) -> list[Step]:
    (node,) = nodes
    y, rest = node.output, filler_of(node.op.start(node.output.dtype), node.output).tensor
    how = Placement(node.input(1), node.input(0), rest, y.shape[:1], y.size // y.shape[0], node.op.function.__name__)
    return [_scatter(node, how._replace(skips="negative"), context)]


@lowers(BoundedSegmentSum, dtypes=_ACCUMULATED)
def _lower_segment_sum(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    y, count = node.outputs
    how = Placement(node.input(1), node.input(0), filler_of(0, y).tensor, y.shape[:1], y.size // y.shape[0], "add")
    return [_scatter(node, how._replace(skips="negative", total=count), context)]


@lowers(ops.OneHot, dtypes=(*NUMBERS, BOOL))
def _lower_one_hot(nodes: Sequence[Node[ops.OneHot]], context: Context) -> list[Step]:
    (node,) = nodes
    depth, *inner = node.output.shape[node.op.axis :]
    how = Placement(node.input(0), node.input(2), node.input(3), (depth,), skips="outside", inner=math.prod(inner))
    return [_scatter(node, how, context)]
