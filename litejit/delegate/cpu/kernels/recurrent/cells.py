"""The arithmetic of float, hybrid and integer LSTMs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Var, Vec, f32, fma, i16, i32, i64
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.hybrid import QuantizeRows
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.matmul.dots import pair_dot
from litejit.delegate.cpu.kernels.recurrent.products import Gemv
from litejit.delegate.cpu.kernels.recurrent.sequence import Lstm, Normalizer
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.rescale import ON_I64, rescale, rounding_shift
from litejit.graph.frozen import frozen
from litejit.ops.fused import RANGES
from litejit.ops.recurrent.base import NORM_EPSILON
from litejit.ops.recurrent.integer import GATE_INTEGER_BITS, GateMultipliers, IntegerCell, cell_tanh
from litejit.ops.recurrent.parts import CELL
from litejit.ops.transcendental import inverse_sqrt, logistic16, tanh16


def activate(x: Vec, activation: ops.Activation) -> Vec:
    if activation == ops.Activation.SIGN_BIT:
        return (x.view(i32) < 0).to(f32)
    return maths.tanh(x) if activation == ops.Activation.TANH else x.clamp(*RANGES[activation])


def quantize_row(isa: Isa, source: Ptr, type: Type, staged: Ptr, count: int, asymmetric: bool) -> None:
    """Stage floats for a product with 8-bit weights."""
    QuantizeRows(type, i16, asymmetric).row(isa, source, staged, staged + Gemv.SCALE, source.k.index(count))


def _sum(isa: Isa, values: Ptr, type: Type, count: int, term: Callable[[Vec], Vec]) -> Vec:
    """The sum of a function over `count` values, which lie in whole vectors."""
    k = values.k
    total = Var(term(k.constant(type, 0, isa.lanes)).like(0))
    for start, used in vectors(k, count, isa.lanes):
        terms = term((values + start * type.size).load(type, isa.lanes))
        total.value += terms if used is None else (k.vector(i32, range(isa.lanes)) < used).select(terms, 0)
    return total.value.reduce(operator.add)


@frozen
class FloatLstm(Lstm):
    activation: ops.Activation

    @staticmethod
    def parameters(op: ops.Recurrent) -> np.ndarray:
        return np.array([limit if limit > 0 else math.inf for limit in (op.cell_clip, op.proj_clip)], np.float32)

    def dot(self, isa: Isa) -> Dot:
        return isa.float_dot

    def total(self, isa: Isa, parameters: Ptr, index: int, terms: Sequence[Vec]) -> Vec:
        return sum(terms[1:], terms[0])

    def add_peephole(self, isa: Isa, parameters: Ptr, index: int, total: Vec, term: Vec) -> Vec:
        return total + term

    def normalizer(self, isa: Isa, parameters: Ptr, index: int, totals: Ptr) -> Normalizer:
        count = self.form.cells
        mean = _sum(isa, totals, f32, count, lambda x: x) / count
        variance = _sum(isa, totals, f32, count, lambda x: (x - mean) * (x - mean)) / count
        inverse = 1 / (variance + NORM_EPSILON).apply("sqrt")
        return lambda x, gain, bias: fma((x - mean) * inverse, gain, bias)

    def squash(self, parameters: Ptr, index: int, total: Vec) -> Vec:
        return activate(total, self.activation) if index == CELL else maths.logistic(total)

    def update(self, parameters: Ptr, cell: Vec, forget: Vec, admit: Vec | None, candidate: Vec) -> Vec:
        limit = parameters.load(f32)
        return fma(candidate, 1 - forget if admit is None else admit, forget * cell).clamp(-limit, limit)

    def expose(self, isa: Isa, parameters: Ptr, cell: Vec, gate: Vec) -> Vec:
        return gate * activate(cell, self.activation)

    def project(self, isa: Isa, parameters: Ptr, sums: Vec) -> Vec:
        limit = (parameters + 4).load(f32)
        return sums.clamp(-limit, limit)


@frozen
class HybridLstm(FloatLstm):
    """8-bit weights, for which each vector of inputs is quantized with a scale of its own."""

    asymmetric: bool

    def dot(self, isa: Isa) -> Dot:
        return pair_dot(isa)

    def stage(self, isa: Isa, source: Ptr, type: Type, staged: Ptr, count: int) -> None:
        quantize_row(isa, source, type, staged, count, self.asymmetric)


class _At(IntEnum):
    """Where an integer LSTM's parameters lie: pairs of int32, and then tables of a function at every int16."""

    CELL_BOUNDS = 0
    HIDDEN = 8  # a multiplier, as are the next
    PROJECTION = 16
    GATES = 24  # the five of each gate's `GateMultipliers`
    HIDDEN_STORAGE = GATES + 4 * 5 * 8  # the zero point, and the shift of what the cell admits
    OUTPUT_BOUNDS = HIDDEN_STORAGE + 8
    OUTPUT_STORAGE = OUTPUT_BOUNDS + 8
    LOGISTIC = OUTPUT_STORAGE + 8
    TANH = LOGISTIC + 2**17
    CELL_TANH = TANH + 2**17


@cache
def squashing_tables(cell_exponent: int) -> np.ndarray:
    x = np.arange(-(2**15), 2**15)
    tables = logistic16(x, GATE_INTEGER_BITS), tanh16(x, GATE_INTEGER_BITS), cell_tanh(x, cell_exponent)
    return np.concatenate(tables).astype(np.int16).view(np.int32)


def _pair(place: Ptr) -> tuple[Vec, Vec]:
    return place.load(i32), (place + 4).load(i32)


def scaled(isa: Isa, x: Vec, multiplier: Ptr) -> Vec:
    """Held to a range that saturates 16 bits whatever is added to it, and cannot overflow 32."""
    return rescale(isa, x, *_pair(multiplier)).clamp(-(2**17), 2**17)


def _add(isa: Isa, total: Vec, term: Vec, multiplier: Ptr) -> Vec:
    return (total + scaled(isa, term, multiplier)).clamp(-32768, 32767)


def _of_gate(parameters: Ptr, index: int, name: str) -> Ptr:
    fields = GateMultipliers._fields
    return parameters + _At.GATES + 8 * (len(fields) * index + fields.index(name))


def look_up(table: Ptr, x: Vec) -> Vec:
    spare = x.k.stack(4 * len(x))
    spare.store(x)
    with x.k.loop(4 * len(x), step=16) as start:
        for place in (spare + start + offset for offset in range(0, 16, 4)):
            place.store((table + 2**16 + x.k.index(place.load(i32)) * 2).load(i16).to(i32))
    return spare.load(i32, len(x))


@frozen
class IntegerLstm(Lstm):
    """`IntegerCell.step`, with the reference's logistic and tanh as tables."""

    @staticmethod
    def parameters(cell: IntegerCell) -> np.ndarray:
        def bounds(limit: int, bits: int) -> tuple[int, int]:
            return (-limit, limit) if limit else (-(1 << bits), (1 << bits) - 1)

        gates = ((*gate[:4], (gate.least_variance, 0)) if gate else [None] * 5 for gate in cell.gates)
        multipliers = [cell.hidden, cell.projection, *(pair for gate in gates for pair in gate)]
        pairs = [
            bounds(cell.cell_limit, 15),
            *(multiplier or (0, 0) for multiplier in multipliers),
            (cell.hidden_zero_point, 30 + cell.cell_exponent),
            bounds(cell.projection_limit, 7),
            (cell.tensors.output_state.quant.zero_point, 0),
        ]
        return np.concatenate([np.array(pairs, np.int32).ravel(), squashing_tables(cell.cell_exponent)])

    def dot(self, isa: Isa) -> Dot:
        return isa.dot

    def total(self, isa: Isa, parameters: Ptr, index: int, terms: Sequence[Vec]) -> Vec:
        total = terms[0].like(0)
        for name, term in zip(("weights", "recurrent"), terms, strict=True):
            total = _add(isa, total, term, _of_gate(parameters, index, name))
        return total

    def add_peephole(self, isa: Isa, parameters: Ptr, index: int, total: Vec, term: Vec) -> Vec:
        return _add(isa, total, term, _of_gate(parameters, index, "peephole"))

    def normalizer(self, isa: Isa, parameters: Ptr, index: int, totals: Ptr) -> Normalizer:
        count = self.form.cells
        mean = 1024 * _sum(isa, totals, i32, count, lambda x: x.to(i64)) // count
        squares = _sum(isa, totals, i32, count, lambda x: (x * x).to(i64))
        variance = (squares * (2**20 // count) - mean * mean) // 2**20
        least = _of_gate(parameters, index, "least_variance").load(i32).to(i64)
        inverse = [part.to(i32) for part in inverse_sqrt((variance < 1).select(least, variance), ON_I64)]

        def normalize(x: Vec, gain: Vec, bias: Vec) -> Vec:
            gained = rescale(isa, 1024 * x - mean.to(i32), *inverse).to(i64) * gain.to(i64) + bias.to(i64)
            rounded = (gained + (gained < 0).select(gained.like(511), 512)) >> 10  # ties go away from zero
            return _add(isa, x.like(0), rounded.to(i32), _of_gate(parameters, index, "norm"))

        return normalize

    def squash(self, parameters: Ptr, index: int, total: Vec) -> Vec:
        return look_up(parameters + (_At.TANH if index == CELL else _At.LOGISTIC), total)

    def update(self, parameters: Ptr, cell: Vec, forget: Vec, admit: Vec | None, candidate: Vec) -> Vec:
        _, bits = _pair(parameters + _At.HIDDEN_STORAGE)
        admitted = rounding_shift(candidate * (32767 - forget if admit is None else admit), bits)
        return (rounding_shift(forget * cell, 15) + admitted).clamp(*_pair(parameters + _At.CELL_BOUNDS))

    def expose(self, isa: Isa, parameters: Ptr, cell: Vec, gate: Vec) -> Vec:
        hidden = scaled(isa, gate * look_up(parameters + _At.CELL_TANH, cell), parameters + _At.HIDDEN)
        return (hidden + (parameters + _At.HIDDEN_STORAGE).load(i32)).clamp(-128, 127)

    def project(self, isa: Isa, parameters: Ptr, sums: Vec) -> Vec:
        result = scaled(isa, sums, parameters + _At.PROJECTION) + (parameters + _At.OUTPUT_STORAGE).load(i32)
        return result.clamp(*_pair(parameters + _At.OUTPUT_BOUNDS))
