"""GATHER and GATHER_ND: runs of bytes from places that indices name."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from litejit import ops
from litejit.codegen.dsl import Function, Type, i64, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.movement.copy import Change, Run
from litejit.delegate.cpu.kernels.movement.step import change_between
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import FIXED_SIZE


@frozen
class Gather(Kernel):
    """target[batch, outer, pick] = source[batch, outer, *indices[batch, pick]], for a range of the target's runs."""

    index: Type
    rank: int  # indices in each pick
    run: Run
    change: Change

    def emit(self, k: Function, isa: Isa) -> None:
        source, indices, target = k.pointer(), k.pointer(), k.pointer()
        start, stop, outer, picks, run_size = (k.integer() for _ in range(5))
        sizes = [k.integer() for _ in range(self.rank)]
        copy = self.run.prepare(k, lambda value: self.change.apply(isa, value))
        with k.loop((stop + picks - 1) // picks, start // picks) as table:
            first, chosen = table * picks, indices + table // outer * picks * (self.rank * self.index.size)
            with k.loop((stop - first).clamp(0, picks), (start - first).clamp(0, picks)) as pick:
                position = table
                for axis, size in enumerate(sizes):
                    index = (chosen + (pick * self.rank + axis) * self.index.size).load(self.index).to(i64)
                    with k.when(index.view(u64) >= size.view(u64)):
                        k.leave(1)
                    position = position * size + index
                copy(source + position * run_size, target + (first + pick) * run_size)


class GatherStep(NodeStep):
    """The source is [batch, outer, *indexed, inner]; each row is one run of `inner` elements."""

    def __init__(self, node: Node, outer: int, indexed: Shape, inner: int, context: Context) -> None:
        super().__init__(node)
        x, indices, run_size = node.input(0), node.input(1), inner * node.output.dtype.itemsize
        run, change = Run.of(run_size, context.isa), change_between(x, node.output, context)
        self._kernel = Gather(context.stored(indices), len(indexed), run, change)
        self.rows = node.output.size // inner
        tables = x.size // inner // math.prod(indexed)
        self._sizes = outer, self.rows // tables, run_size, *indexed, run_size
        self.label = "gather"
        self.cycles = self.rows * (4 + run_size / run.width)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = map(at, (self.node.input(0), self.node.input(1), self.node.output))
        yield Call(self._kernel, (*places, rows.start, rows.stop, *self._sizes))


@lowers(ops.Gather, dtypes=FIXED_SIZE)
def _lower_gather(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    _, outer, size, inner = node.op.layout(node)
    return [GatherStep(node, outer, (size,), inner, context)]


@lowers(ops.GatherNd, dtypes=FIXED_SIZE)
def _lower_gather_nd(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    shape, rank = node.input(0).shape, node.input(1).shape[-1]
    return [GatherStep(node, 1, shape[:rank], math.prod(shape[rank:]), context)]
