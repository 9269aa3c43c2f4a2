"""TOPK_V2, which keeps the best keys so far: a few in order in vectors, and more in a heap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, boolean, i32, i64, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.heap import HIGHEST, LOWEST, Heap
from litejit.delegate.cpu.kernels.reduction import reducers
from litejit.delegate.cpu.kernels.reduction.axes import refuse_int64
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, OneCall, Step
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_above
from litejit.ops.dtypes import INT64
from litejit.passes.bounds import BoundedTopK

_MOST_VECTORS = 32  # of keys that are kept in order, past which a heap is quicker


class _InHeap:
    """The best keys so far, with the worst of them at the root."""

    def __init__(self, memory: Ptr, size: Vec) -> None:
        self._heap = Heap(memory, size)
        with size.k.loop(size + 2) as entry:
            self._heap.entry(entry).store((entry > size).select(entry.like(HIGHEST), LOWEST))

    @property
    def worst(self) -> Vec:
        return self._heap.root

    def offer(self, key: Vec) -> None:
        with key.k.when(key > self.worst):
            self._heap.replace(key)

    def ranked(self) -> Iterator[tuple[Vec, Vec]]:
        """A loop over each key and its rank."""
        with self._heap.size.k.loop(self._heap.size) as taken:
            yield self.worst, self._heap.size - 1 - taken
            self._heap.replace(HIGHEST)


class _InOrder:
    """The same in falling order in a vector, which takes a key in with no branch."""

    def __init__(self, memory: Ptr, size: int, key: Type) -> None:
        self._memory, self._size, lanes = memory, size, power_above(size)
        self._keys = Var(memory.k.constant(key, key.limits[0], lanes))
        self._top = memory.k.constant(key, key.limits[1], lanes)

    @property
    def worst(self) -> Vec:
        return self._keys.value.lane(self._size - 1)

    def offer(self, key: Vec) -> None:
        keys = self._keys.value
        better = keys.shuffle([len(keys), *range(len(keys) - 1)], self._top)
        self._keys.value = maximum(keys, minimum(better, key))

    def ranked(self) -> Iterator[tuple[Vec, Vec]]:
        self._memory.store(self._keys.value)
        with self._memory.k.loop(self._size) as rank:
            yield (self._memory + rank * self._top.type.size).load(self._top.type), rank


@contextmanager
def _each_lane(chosen: Vec) -> Iterator[Vec]:
    """A loop over the numbers of the lanes in which this holds."""
    k = chosen.k
    left = Var(chosen.view(Type("mask", f"i{len(chosen)}", len(chosen), signed=False)).lane(0).to(i32))
    with k.forever() as leave_if:
        leave_if(left.value.equals(0))
        yield k.intrinsic("llvm.cttz.i32", i32, None, left.value, k.constant(boolean, 1))
        left.value &= left.value - 1


@frozen
class TopK(Kernel):
    keys: reducers.ArgExtreme
    target: Type
    ordered: int  # how many keys to keep in a vector, or 0 for a heap
    given: Type | None = None  # if k is known only at run time; it is then written to a count as well

    def emit(self, k: Function, isa: Isa) -> None:
        source, values, indices, memory = (k.pointer() for _ in range(4))
        rows, count, size = k.integer(), k.integer(), k.integer()
        if self.given:
            size, total = k.pointer().load(self.given).to(i64), k.pointer()
            fits = (size > 0) & (size <= count)
            total.store(fits.select(size, -1))
            with k.when(~fits):
                k.leave(0)
        keys, type, lanes = self.keys, self.keys.source, isa.lanes
        with k.loop(rows) as row:
            scores = source + row * count * type.size
            best = _InOrder(memory, self.ordered, keys.key) if self.ordered else _InHeap(memory, size)
            whole = count & -lanes
            with k.loop(whole, step=lanes) as start:
                found = keys.load(isa, scores + start * type.size, lanes, k.vector(i32, range(lanes)) + start.to(i32))
                (spare := k.stack(lanes * keys.key.size)).store(found)
                with _each_lane(found > best.worst) as lane:
                    best.offer((spare + lane * keys.key.size).load(keys.key))
            with k.loop(count, whole) as index:
                best.offer(keys.load(isa, scores + index * type.size, 1, index).lane(0))
            for key, rank in best.ranked():
                place, index = row * size + rank, keys.index(key).to(i64)
                (values + place * type.size).store(restore((scores + index * type.size).load(type), self.target))
                (indices + place * keys.target.size).store(index.to(keys.target))


def _keys(node: Node, context: Context) -> reducers.ArgExtreme:
    source, index = context.stored(node.input()), context.stored(node.outputs[1])
    return reducers.ArgExtreme(source, index, True, i64, leading_nan_wins=False)


class TopKStep(NodeStep):
    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node)
        x, values = node.input(), node.output
        keys = _keys(node, context)
        self._sizes = count, size = x.shape[-1], values.shape[-1]
        key = i32 if x.dtype.itemsize <= 2 and x.dtype.kind != "f" and count < 2**16 else i64
        if power_above(size) * key.size <= _MOST_VECTORS * context.isa.vector_size:
            self._kernel = TopK(replace(keys, key=key), context.stored(values), size)
        else:
            self._kernel = TopK(keys, context.stored(values), 0)
        self.rows = x.size // x.shape[-1]
        self.scratch = (Tensor("heap", INT64, (2 * size + 2,)),)
        self.label = "top"
        self.cycles = x.size + 100 * values.size

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self.node.input(), *self.outputs), rows, at)
        yield Call(self._kernel, (*places, at(self.scratch[0]), len(rows), *self._sizes))


@lowers(ops.TopkV2, refusal=refuse_int64)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [TopKStep(nodes[0], context)]


@lowers(BoundedTopK, refusal=lambda node: "its k has 8 bits" if is_8_bit(node.input(1)) else refuse_int64(node))
def _lower_bounded(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, size, (values, indices, total) = node.input(0), node.input(1), node.outputs
    kernel = TopK(_keys(node, context), context.stored(values), 0, context.stored(size))
    heap = Tensor("heap", INT64, (x.shape[-1] + 2,))
    arguments = x, values, indices, heap, x.size // x.shape[-1], x.shape[-1], 0, size, total
    return [OneCall(node, "top", kernel, arguments, 4 * x.size, (heap,))]
