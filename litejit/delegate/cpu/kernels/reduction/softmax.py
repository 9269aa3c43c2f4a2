"""SOFTMAX and LOG_SOFTMAX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Vec, concat, f32, i16, i32, i64, maximum, minimum, u32
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.reduction.batches import FEW
from litejit.delegate.cpu.kernels.reduction.byte_softmax import RowSoftmax
from litejit.delegate.cpu.kernels.reduction.normalization import (
    ByRow,
    Normalize,
    NormalizeStep,
    Row,
    Rows,
    Term,
    layout_of,
)
from litejit.delegate.cpu.kernels.reduction.short_softmax import ShortSoftmaxStep
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.rescale import ON_I64, reciprocal
from litejit.graph import Node, is_8_bit
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember
from litejit.graph.sizes import power_above
from litejit.ops import fixed_point
from litejit.ops.dtypes import FLOATS, INT16
from litejit.ops.fixed_point import high_multiply, saturate
from litejit.ops.lookup import STEPS, interpolate
from litejit.ops.normalization import int16_tables
from litejit.ops.transcendental import logarithm

_FEW_LANES = 4  # up to which a vector of entries is filled from loads, and not by way of memory
_LONG_ROW = 64  # values, from which an 8-bit softmax repays its tables; no ISA has a longer vector


@frozen
class FloatSoftmax(Normalize):
    """Takes beta."""

    logarithmic: bool
    spares = True

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        largest, beta = rows.largest(), parameters.load(f32)

        def powers(row: Row) -> Term:
            top = largest(row)

            def power(index: Vec) -> Vec:
                grown = maths.exp(exponent := (row.load(index) - top) * beta)
                (row.spare + index * 4).store(exponent if self.logarithmic else grown)
                return grown

            return power

        total = rows.total(powers)
        statistic = rows.keep(maths.log(total) if self.logarithmic else 1 / total)

        def results(row: Row) -> Term:
            own = statistic(row)
            return lambda index: row.word(index, f32) - own if self.logarithmic else row.word(index, f32) * own

        return results


def _by_distance(table: Ptr, entries: int, size: int, largest: Callable[[Row], Vec]) -> Callable[[Row], Ptr]:
    """Where a row's values index a table whose last entry is for the largest of them."""
    return lambda row: table + (entries - 1 - largest(row).to(i64)) * size


def _entries(rows: Rows, table: Ptr, largest: Callable[[Row], Vec], reach: int = 256) -> ByRow:
    """Each byte's word of a table by distance, in which distances past `reach` - 1 may count as that.

    It may use the rows' spare words.
    """
    lanes, lookup, places = rows.kernel.lanes, rows.isa.lookup_words, _by_distance(table, 256, 4, largest)

    def permuted(row: Row) -> Term:
        assert lookup
        offset, words = reach - 1 - largest(row).to(i32), table + 4 * (256 - reach)
        return lambda index: lookup(
            words, maximum(row.load(index).to(i32) + offset, 0).part(0, rows.isa.lanes), reach
        ).part(0, lanes)

    def gathered(row: Row) -> Term:
        first, type = places(row), rows.kernel.source
        return lambda index: concat(
            [(first + (row.start + index + lane).load(type).to(i64) * 4).load(i32, 1) for lane in range(lanes)]
        )

    if lookup and reach <= 32 * lanes:
        return permuted
    if lanes <= _FEW_LANES:
        return gathered
    rows.look_up(places, i32)
    return lambda row: row.word


def _sum_of_powers(rows: Rows, table: Ptr, largest: Callable[[Row], Vec], reach: int = 256) -> Vec:
    """With 19 fraction bits. The powers are left in the spare words."""
    entries = _entries(rows, table, largest, reach)

    def terms(row: Row) -> Term:
        def term(index: Vec) -> Vec:
            (row.spare + index * 4).store(power := powers(index))
            return ((power.view(u32) + 2**11) >> 12).view(i32)

        powers = entries(row)
        return term

    return rows.total(terms)


@frozen
class ByteSoftmax(Normalize):
    """Takes the 256 exponentials, from the greatest distance below the row's maximum to the least."""

    reach: int
    cycles, spares = 1.5, True

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        inverses, lengths = reciprocal(rows.isa, _sum_of_powers(rows, parameters, rows.largest(), self.reach))
        inverse, shift = rows.keep(inverses), rows.keep(minimum(lengths + (10 - self.target.bits), 31))
        low, high = self.target.limits

        def results(row: Row) -> Term:
            factor, bits = inverse(row).splat(self.lanes), shift(row)
            return lambda index: minimum(
                (((rows.isa.high_multiply(row.word(index), factor) >> bits) + 1) >> 1) + low, high
            )

        return results


@frozen
class ByteLogSoftmax(Normalize):
    """Takes the exponentials as `ByteSoftmax` does, and then their exponents."""

    cycles, spares = 3, True

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        largest, (low, high) = rows.largest(), self.target.limits
        logarithms = rows.keep(logarithm(_sum_of_powers(rows, parameters, largest).to(i64), ON_I64).to(i32))
        exponents = _entries(rows, parameters + 4 * 256, largest)

        def results(row: Row) -> Term:
            offset, exponent = 2**21 - 1 - logarithms(row), exponents(row)  # results are negative, so ties round down
            return lambda index: maximum((exponent(index).apply("sadd.sat", offset) >> 22) + high, low)

        return results


@frozen
class LongByteSoftmax(Normalize):
    """Takes the parameters of its `RowSoftmax`. The stride must hold a vector, but the count need not."""

    method: RowSoftmax
    cycles = 0.5

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, parameters, _ = (k.pointer() for _ in range(4))
        rows, _, stride, count = (k.integer() for _ in range(4))
        self.method.emit(isa, parameters, (source, stride, self.source), (target, stride, self.target), rows, count)


@frozen
class Int16Softmax(Normalize):
    """Takes the samples of 1 / (1 + x), and then the power for each of the 65,536 distances, from the greatest."""

    cycles, spares = 1.5, True

    @classmethod
    def of(cls, node: Node[ops.Softmax], context: Context) -> tuple[Int16Softmax, np.ndarray]:
        """With its parameters."""
        return cls(*layout_of(node, context)), remember(node.input().quant, node.op, lambda: _int16_parameters(node))

    def prepare(self, rows: Rows, parameters: Ptr) -> ByRow:
        rows.look_up(_by_distance(parameters + 4 * (STEPS + 1), 2**16, 2, rows.largest()), i16)
        totals = rows.keep(rows.total(lambda row: row.word))

        def results(row: Row) -> Term:
            length = ON_I64.bit_length(total := totals(row).to(i64))
            normal = ((total << 17) + (length.like(1) << (length - 1))) >> length
            inverse, bits = _interpolate(parameters, normal - 3 * 2**15).to(i32), minimum(length - 2, 31).to(i32)
            return lambda index: ((((row.word(index) * inverse) >> bits) + 1) >> 1).clamp(0, 32767)

        return results


def _interpolate(samples: Ptr, x: Vec) -> Vec:
    """`lookup.interpolate` for one i64, which is first saturated."""
    x = x.clamp(*i16.limits)
    place = samples + (x >> 7) * 4 + 4 * (STEPS // 2)
    below, above = place.load(i32).to(i64), (place + 4).load(i32).to(i64)
    return below + high_multiply(above - below, x & 127, 7)


@lowers(ops.Softmax, ops.LogSoftmax)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    kernel, parameters = _choose(node, context)
    if (
        isinstance(kernel, ByteSoftmax)
        and is_8_bit(node.output)
        and 1 < node.output.shape[-1] < context.isa.vector_size
    ):
        return [ShortSoftmaxStep(node, kernel, parameters, context)]
    return [NormalizeStep(node, kernel, parameters)]


def _choose(node: Node, context: Context) -> tuple[Normalize, np.ndarray]:
    op, x, layout = node.op, node.input(), layout_of(node, context)
    if x.dtype in FLOATS:
        logarithmic = isinstance(op, ops.LogSoftmax)
        return FloatSoftmax(*layout, logarithmic), np.array(1 if logarithmic else op.beta, np.float32)
    if isinstance(op, ops.LogSoftmax):
        return ByteLogSoftmax(*layout), np.flip([op.exponentials(node), op.exponents(node)], 1).astype(np.int32)
    if x.dtype == INT16:
        return Int16Softmax.of(node, context)
    if is_8_bit(node.output) and x.shape[-1] >= _LONG_ROW:
        method, parameters = RowSoftmax.of(node, context.isa)
        method = replace(method, batch=FEW) if x.size <= FEW * x.shape[-1] else method
        return LongByteSoftmax(*layout[:3], False, method), parameters
    powers = remember(x.quant, op, lambda: op.exponentials(node)[::-1].astype(np.int32))
    reach = min(max(power_above(int((powers >= 2**11).sum()) + 1), 32), 256) if context.isa.lookup_words else 256
    return ByteSoftmax(*layout, reach), powers


def _int16_parameters(node: Node[ops.Softmax]) -> np.ndarray:
    exponents = fixed_point.rescale(np.arange(2**16) - 65535, *node.op.multiplier(node))
    powers = interpolate(int16_tables()[0], saturate(exponents + 32767, 16)).astype(np.int16)
    return np.concatenate([int16_tables()[1].astype(np.int32).view(np.int16), powers])
