"""TOPK_V2, by a heap of the best keys so far with the worst of them at its root."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from litejit import ops
from litejit.codegen.dsl import Function, Type, i64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.heap import HIGHEST, LOWEST, Heap
from litejit.delegate.cpu.kernels.reduction import reducers
from litejit.delegate.cpu.kernels.reduction.axes import refuse_int64
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node, Tensor
from litejit.ops.dtypes import INT64


@dataclass(frozen=True)
class TopK(Kernel):
    keys: reducers.ArgExtreme
    target: Type

    def emit(self, k: Function, isa: Isa) -> None:
        source, values, indices, memory = (k.pointer() for _ in range(4))
        rows, count, size = k.integer(), k.integer(), k.integer()
        keys, type = self.keys, self.keys.source
        heap = Heap(memory, size)
        with k.loop(rows) as row:
            scores = source + row * count * type.size
            with k.loop(size + 2) as entry:
                heap.entry(entry).store((entry > size).select(entry.like(HIGHEST), LOWEST))
            with k.loop(count) as index:
                key = keys.load(isa, scores + index * type.size, 1, index).lane(0)
                with k.when(key > heap.root):
                    heap.replace(key)
            with k.loop(size) as taken:
                place, index = (row + 1) * size - 1 - taken, keys.index(heap.root)
                (values + place * type.size).store(restore((scores + index * type.size).load(type), self.target))
                (indices + place * keys.target.size).store(index.to(keys.target))
                heap.replace(HIGHEST)


class TopKStep(NodeStep):
    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node)
        x, (values, indices) = node.input(), node.outputs
        keys = reducers.ArgExtreme(context.stored(x), context.stored(indices), True, i64, leading_nan_wins=False)
        self._kernel, self._sizes = TopK(keys, context.stored(values)), (x.shape[-1], values.shape[-1])
        self.rows = x.size // x.shape[-1]
        self.scratch = (Tensor("heap", INT64, (values.shape[-1] + 2,)),)
        self.label = "top"
        self.cycles = 4 * x.size + 200 * values.size

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self.node.input(), *self.outputs), rows, at)
        yield Call(self._kernel, (*places, at(self.scratch[0]), len(rows), *self._sizes))


@lowers(ops.TopkV2, refusal=refuse_int64)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [TopKStep(nodes[0], context)]
