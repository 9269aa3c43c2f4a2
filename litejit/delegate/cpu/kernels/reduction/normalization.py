"""The softmaxes and the norms: sum a function of the values of a row, then scale by that sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Vec, concat, f32, fma, i16, i32, i64, maximum, minimum, u16, u32
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.reduction import reducers
from litejit.delegate.cpu.kernels.reduction.byte_softmax import RowSoftmax
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.rescale import ON_I64, rescale
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.memo import remember
from litejit.graph.sizes import power_below
from litejit.ops import fixed_point
from litejit.ops.dtypes import FLOATS, INT16
from litejit.ops.fixed_point import high_multiply, saturate
from litejit.ops.lookup import STEPS, interpolate
from litejit.ops.normalization import int16_tables
from litejit.ops.transcendental import inverse_sqrt, logarithm, reciprocal
from litejit.passes.norms import RowNorm

_LONG_ROW = 64  # values, from which an 8-bit softmax repays its tables; no ISA has a longer vector


@dataclass(frozen=True)
class _Int64Sum(reducers.Sum):
    """Of terms below 2^23."""

    @property
    def total(self) -> Type:
        return i64


@dataclass(frozen=True)
class Row:
    """One row of the input, as the code of a `Normalize` sees it."""

    isa: Isa
    type: Type
    start: Ptr
    count: Vec
    lanes: int
    short: bool  # it fits in two vectors

    def load(self, index: Vec, lanes: int) -> Vec:
        value = (self.start + index * self.type.size).load(self.type, lanes)
        return self.isa.convert(value, f32) if self.type.floating else value

    def largest(self) -> Vec:
        reducer = reducers.Extreme(self.type, self.type, greatest=True)
        return self._reduce(reducer, self.lanes, lambda index: self.load(index, self.lanes))

    def total(self, term: Callable[[Vec, int], Vec], lanes: int) -> Vec:
        """The sum of `term(index, lanes)` over the row: an f32, or for i32 terms an i64."""
        reducer = reducers.Sum(f32, f32) if self.type.floating else _Int64Sum(i32, i64)
        return self._reduce(reducer, lanes, lambda index: term(index, lanes))

    def _reduce(self, reducer: reducers.Reducer, lanes: int, load: Callable[[Vec], Vec]) -> Vec:
        (total,) = reducer.start(self.count.k, lanes, 1)
        reducer.accumulate_run(total, self.count, self.short and lanes == self.lanes, load)
        return total.value.reduce(reducer.combine)


@dataclass(frozen=True)
class Normalize(Kernel):
    source: Type
    target: Type
    lanes: int
    short: bool
    cycles: ClassVar[float] = 1  # for each value
    count_arguments: ClassVar[tuple[int, ...]] = (-1,)

    @property
    def least_count(self) -> int:
        return self.lanes

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, parameters, rows = k.pointer(), k.pointer(), k.pointer(), k.integer()
        stride, count = k.integer(), k.integer()
        with k.loop(rows * stride, step=stride) as first:
            row = Row(isa, self.source, source + first * self.source.size, count, self.lanes, self.short)
            results = self.prepare(row, parameters)
            with tiles(k, count, self.lanes) as index:
                (target + (first + index) * self.target.size).store(isa.convert(results(index), self.target))

    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        """Go over the row, and give the function from an index to the vector of results that starts there."""
        raise NotImplementedError


@dataclass(frozen=True)
class FloatSoftmax(Normalize):
    """Takes beta."""

    logarithmic: bool

    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        largest, beta = row.largest(), parameters.load(f32)

        def exponent(index: Vec) -> Vec:
            return (row.load(index, self.lanes) - largest) * beta

        total = row.total(lambda index, _: maths.exp(exponent(index)), self.lanes)
        if self.logarithmic:
            offset = maths.log(total.splat(self.lanes))
            return lambda index: exponent(index) - offset
        inverse = 1 / total
        return lambda index: maths.exp(exponent(index)) * inverse


def _by_distance(row: Row, largest: Vec, table: Ptr, type: Type) -> Callable[[Vec], Vec]:
    """From an index in a row of bytes to its entry in a table of 256 words, whose last is for the `largest` value."""
    start = table + (255 - largest.to(i64)) * 4
    return lambda index: (start + (row.start + index).load(row.type).to(i64) * 4).load(type, 1)


def _sum_of_powers(row: Row, power: Callable[[Vec], Vec]) -> Vec:
    """With 19 fraction bits."""
    return row.total(lambda index, _: ((power(index) + 2**11) >> 12).view(i32), 1)


@dataclass(frozen=True)
class ByteSoftmax(Normalize):
    """Takes the 256 exponentials, from the greatest distance below the row's maximum to the least."""

    cycles = 4

    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        power = _by_distance(row, row.largest(), parameters, u32)
        inverse, length = reciprocal(_sum_of_powers(row, power), ON_I64)
        bits = length + (11 - self.target.bits)
        half = bits.like(1) << (bits - 1)
        low, high = self.target.limits

        def results(index: Vec) -> Vec:
            powers = concat([power(index + lane) for lane in range(self.lanes)]).to(i64)
            shares = (high_multiply(powers, inverse.to(u32).splat(self.lanes).to(i64)) + half) >> bits
            return minimum(shares.to(i32) + low, high)

        return results


@dataclass(frozen=True)
class ByteLogSoftmax(Normalize):
    """Takes the exponentials as `ByteSoftmax` does, and then their exponents."""

    cycles = 4

    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        largest, (low, high) = row.largest(), self.target.limits
        total = _sum_of_powers(row, _by_distance(row, largest, parameters, u32))
        exponent = _by_distance(row, largest, parameters + 4 * 256, i32)
        offset = 2**21 - 1 - logarithm(total, ON_I64)  # the results are negative, so their ties round down

        def results(index: Vec) -> Vec:
            exponents = concat([exponent(index + lane) for lane in range(self.lanes)]).to(i64)
            return maximum(((exponents + offset) >> 22).to(i32) + high, low)

        return results


@dataclass(frozen=True)
class LongByteSoftmax(Normalize):
    """Takes the parameters of its `RowSoftmax`. The stride must hold a vector, but the count need not."""

    method: RowSoftmax
    cycles = 1

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, parameters, rows = k.pointer(), k.pointer(), k.pointer(), k.integer()
        stride, count = k.integer(), k.integer()
        self.method.emit(isa, parameters, (source, stride, self.source), (target, stride, self.target), rows, count)


@dataclass(frozen=True)
class Int16Softmax(Normalize):
    """Takes the samples of 1 / (1 + x), and then the power for each of the 65,536 distances below a maximum."""

    cycles = 3

    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        largest, powers = row.largest(), parameters + 4 * (STEPS + 1)

        def power(index: Vec, lanes: int) -> Vec:
            return powers.gather(i16, (largest.splat(lanes) - row.load(index, lanes)).view(u16)).to(i32)

        total = row.total(power, self.lanes)
        length = ON_I64.bit_length(total)
        normal = ((total << 17) + (length.like(1) << (length - 1))) >> length
        inverse, bits = _interpolate(parameters, normal - 3 * 2**15).to(i32), minimum(length - 2, 31).to(i32)
        return lambda index: ((((power(index, self.lanes) * inverse) >> bits) + 1) >> 1).clamp(0, 32767)


def _interpolate(samples: Ptr, x: Vec) -> Vec:
    """`lookup.interpolate` for one i64, which is first saturated."""
    x = x.clamp(*i16.limits)
    place = samples + (x >> 7) * 4 + 4 * (STEPS // 2)
    below, above = place.load(i32).to(i64), (place + 4).load(i32).to(i64)
    return below + high_multiply(above - below, x & 127, 7)


@dataclass(frozen=True)
class FloatL2(Normalize):
    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        inverse = 1 / maximum(row.total(lambda *at: _square(row.load(*at)), self.lanes).apply("sqrt"), 1e-6)
        return lambda index: row.load(index, self.lanes) * inverse


@dataclass(frozen=True)
class FloatNorm(Normalize):
    """Layer norm, or RMS norm if it is not `centred`. Takes epsilon, and then any gamma and beta for each value."""

    centred: bool
    affine: bool
    cycles = 0.4

    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        share = 1 / row.count.to(f32)
        mean = row.total(row.load, self.lanes) * share if self.centred else None

        def centred(index: Vec, lanes: int) -> Vec:
            return row.load(index, lanes) if mean is None else row.load(index, lanes) - mean

        inverse = maths.rsqrt(row.total(lambda *at: _square(centred(*at)), self.lanes) * share + parameters.load(f32))

        def results(index: Vec) -> Vec:
            normal, gamma = centred(index, self.lanes) * inverse, parameters + 4 + index * 4
            if not self.affine:
                return normal
            return fma(normal, gamma.load(f32, self.lanes), (gamma + row.count * 4).load(f32, self.lanes))

        return results


@dataclass(frozen=True)
class ByteL2(Normalize):
    """Takes the stored zero point."""

    unsigned: bool  # the tensor's own type, for which the reference shifts before it multiplies

    def prepare(self, row: Row, parameters: Ptr) -> Callable[[Vec], Vec]:
        def centred(index: Vec, lanes: int) -> Vec:
            return row.load(index, lanes).to(i32) - parameters.load(i32)

        squares = row.total(lambda *at: _square(centred(*at)), self.lanes)
        mantissa, exponent = (part.to(i32) for part in inverse_sqrt(squares, ON_I64))
        early = 7 * self.unsigned

        def results(index: Vec) -> Vec:
            values = centred(index, self.lanes).part(0, row.isa.lanes) << early
            scaled = rescale(row.isa, values, mantissa, exponent + (7 - early)).part(0, self.lanes)
            return scaled.clamp(-128, 127) + (0 if self.target.signed else 128)

        return results


def _square(x: Vec) -> Vec:
    return x * x


class NormalizeStep(NodeStep):
    banded = True

    def __init__(self, node: Node, kernel: Normalize, parameters: np.ndarray) -> None:
        super().__init__(node)
        self._kernel, self._parameters = kernel, constant(parameters)
        self._count = node.output.shape[-1]
        self.rows = math.prod(node.output.shape[:-1])
        self.label = f"normalize x{kernel.lanes}"
        self.cycles = self.rows * (50 + self._count * kernel.cycles)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self.node.input(), self.node.output), rows, at)
        yield Call(self._kernel, (*places, self._parameters, len(rows), self._count, self._count))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows)


@lowers(ops.Softmax, ops.LogSoftmax, ops.L2Normalization, RowNorm)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    return [NormalizeStep(node, *_choose(node, context))]


def lanes_for(node: Node, isa: Isa) -> int:
    return min(isa.lanes, power_below(node.output.shape[-1]))


def _choose(node: Node, context: Context) -> tuple[Normalize, np.ndarray]:
    op, x, count = node.op, node.input(), node.output.shape[-1]
    lanes = lanes_for(node, context.isa)
    source, target = context.stored(x), context.stored(node.output)
    layout = source, target, lanes, count < 2 * lanes
    if isinstance(op, RowNorm):
        parameters = np.append(op.epsilon, () if op.affine is None else op.affine).astype(np.float32)
        return FloatNorm(*layout, op.centred, op.affine is not None), parameters
    if isinstance(op, ops.L2Normalization):
        if x.dtype in FLOATS:
            return FloatL2(*layout), np.zeros(1)
        return ByteL2(*layout, x.dtype.kind == "u"), np.array(zero_point(x, source), np.int32)
    if x.dtype in FLOATS:
        logarithmic = isinstance(op, ops.LogSoftmax)
        return FloatSoftmax(*layout, logarithmic), np.array(1 if logarithmic else op.beta, np.float32)
    if isinstance(op, ops.LogSoftmax):
        return ByteLogSoftmax(*layout), np.flip([op.exponentials(node), op.exponents(node)], 1).astype(np.int32)
    if x.dtype == INT16:
        return Int16Softmax(*layout), remember(x.quant, op, lambda: _int16_parameters(node))
    if is_8_bit(node.output) and count >= _LONG_ROW:
        method, parameters = RowSoftmax.of(node)
        return LongByteSoftmax(source, target, lanes, False, method), parameters
    return ByteSoftmax(*layout), remember(x.quant, op, lambda: op.exponentials(node)[::-1].astype(np.int32))


def _int16_parameters(node: Node[ops.Softmax]) -> np.ndarray:
    exponents = fixed_point.rescale(-np.arange(2**16), *node.op.multiplier(node))
    powers = interpolate(int16_tables()[0], saturate(exponents + 32767, 16)).astype(np.int16)
    return np.concatenate([int16_tables()[1].astype(np.int32).view(np.int16), powers])
