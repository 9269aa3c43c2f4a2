"""WHERE, UNIQUE and HASHTABLE_LOOKUP."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, i32, i64, type_of, u8, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.movement.copy import UNITS, Change, Run
from litejit.delegate.cpu.kernels.movement.step import change_between
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Kernel, OneCall, Step, constant
from litejit.delegate.formulas.storage import restore, shift
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_above
from litejit.ops.dtypes import FIXED_SIZE, INT32
from litejit.passes.bounds import BoundedUnique, BoundedWhere

_GOLDEN = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, for Fibonacci hashing
_PROBES = 16  # for each value on average, past which the values were made to collide


def _load_bits(source: Ptr, type: Type) -> tuple[Vec, Vec]:
    """A value's bits, and the same with -0.0 as 0.0. Unlike floats, they are not flushed to zero."""
    bits = source.load(UNITS[type.size])
    return bits, (bits << 1).equals(0).select(bits.like(0), bits) if type.floating else bits


@frozen
class Coordinates(Kernel):
    """It writes every element's, and moves on only past those that count, so that no branch depends on values."""

    type: Type
    zero: int  # as it is stored
    rank: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, total = k.pointer(), k.pointer(), k.pointer()
        sizes, count, place = [k.integer() for _ in range(self.rank)], Var(k.index(0)), k.index(0)
        with ExitStack() as loops:
            indices = []
            for size in sizes:
                indices.append(loops.enter_context(k.loop(size)))
                place = place * size + indices[-1]
            row = target + count.value * (8 * self.rank)
            for axis, index in enumerate(indices):
                (row + 8 * axis).store(index)
            count.value += _load_bits(source + place * self.type.size, self.type)[1].differs(self.zero).to(i64)
        total.store(count.value)


@lowers(BoundedWhere)
def _lower_where(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, type = node.input(), context.stored(node.input())
    kernel = Coordinates(type, shift(x, type), len(x.shape))
    return [OneCall(node, "coordinates", kernel, (x, *node.outputs, *x.shape), x.size * (1 + len(x.shape)))]


@frozen
class Distinct(Kernel):
    """A hash table with linear probing holds, for each value that has been met, 1 + its place among the results."""

    source: Type
    target: Type
    index: Type

    def emit(self, k: Function, isa: Isa) -> None:
        source, values, places, total, table = (k.pointer() for _ in range(5))
        length, bits, size = k.integer(), k.integer(), self.source.size
        slots, count, probes = k.index(1) << bits, Var(k.index(0)), Var(k.index(0))
        for start, used in vectors(k, slots, isa.lanes):
            (table + 4 * start).store(k.constant(i32, 0, isa.lanes), used)
        with k.loop(length) as at:
            value, key = _load_bits(source + at * size, self.source)
            if self.source.size == 1:
                value = key = restore(value.view(self.source), self.target).view(u8)
            slot = Var(((key.to(u64) * _GOLDEN) >> (64 - bits).view(u64)).view(i64))
            with k.forever() as leave_if:
                entry = (table + slot.value * 4).load(i32).to(i64)
                leave_if(entry.equals(0))
                leave_if(_load_bits(values + (entry - 1) * size, self.target)[1].equals(key))
                slot.value, probes.value = (slot.value + 1) & (slots - 1), probes.value + 1
                with k.when(probes.value > length * _PROBES):
                    total.store(k.index(-1))
                    k.leave(0)
            place = Var(entry - 1)
            with k.when(entry.equals(0)):
                place.value, count.value = count.value, count.value + 1
                (values + place.value * size).store(value)
                (table + slot.value * 4).store(self._is_number(value).select(count.value, 0).to(i32))
            (places + at * self.index.size).store(place.value.to(self.index))
        total.store(count.value)

    def _is_number(self, bits: Vec) -> Vec:
        """NaN equals nothing, so it is not entered in the table."""
        infinity = int(np.array(np.inf, self.source.dtype).view(bits.type.dtype)) if self.source.floating else -1
        return (bits << 1) <= bits.like(infinity) << 1


@lowers(BoundedUnique)
def _lower_unique(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, (values, places, _) = node.input(), node.outputs
    table = Tensor("table", INT32, (power_above(2 * min(x.size, 256**x.dtype.itemsize)),))
    kernel = Distinct(*map(context.stored, (x, values, places)))
    sizes = x.size, table.size.bit_length() - 1
    return [OneCall(node, "distinct values", kernel, (x, *node.outputs, table, *sizes), 8 * x.size, (table,))]


def count_reached(entries: Ptr, type: Type, count: Vec, value: Vec, strictly: bool = False) -> Vec:
    """How many of a positive count of sorted entries `value` reaches, or passes, by a bisection with no branch."""
    k, first, left = count.k, Var(count.like(0)), Var(count)

    def reached(place: Vec) -> Vec:
        entry = (entries + place * type.size).load(type)
        return (entry < value if strictly else entry <= value).to(i64)

    with k.forever() as leave_if:
        leave_if(left.value <= 1)
        half = left.value >> 1
        first.value, left.value = first.value + (half & -reached(first.value + half - 1)), left.value - half
    return first.value + reached(first.value)


@frozen
class Lookup(Kernel):
    run: Run
    change: Change
    hit: Type

    def emit(self, k: Function, isa: Isa) -> None:
        wanted, keys, order, rows, blank, target, hits = (k.pointer() for _ in range(7))
        length, count, size = k.integer(), k.integer(), k.integer()
        copy = self.run.prepare(k, lambda value: self.change.apply(isa, value))
        with k.loop(length) as at:
            key = (wanted + 4 * at).load(i32)
            place = count_reached(keys, i32, count, key, strictly=True).clamp(0, count - 1)
            found, row = (keys + 4 * place).load(i32).equals(key), rows + (order + 4 * place).load(i32).to(i64) * size
            copy(Ptr.at(found.select(row.address, blank.address)), target + at * size)
            (hits + at).store(restore(found.to(u8), self.hit))


@lowers(
    ops.HashtableLookup,
    refusal=lambda node: None if node.input(1).constant else "its keys are known only at run time",
    dtypes=FIXED_SIZE,
)
def _lower_lookup(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    (wanted, keys, rows), (found, hits) = map(node.input, range(3)), node.outputs
    order, size = np.argsort(keys.value, kind="stable").astype(INT32), rows.nbytes // keys.size
    flipped = rows.dtype.itemsize == 1 and rows.dtype.kind in "iu" and context.stored(rows) is not type_of(rows.dtype)
    tables = constant(keys.value[order]), constant(order), rows, constant(np.full(size, 0x80 * flipped, np.uint8))
    kernel = Lookup(Run.of(size, context.isa), change_between(rows, found, context), context.stored(hits))
    arguments = wanted, *tables, found, hits, wanted.size, keys.size, size, size
    return [OneCall(node, "lookup", kernel, arguments, wanted.size * (8 * keys.size.bit_length() + size / 16))]
