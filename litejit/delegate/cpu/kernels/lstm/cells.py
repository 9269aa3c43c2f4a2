"""The arithmetic of float, hybrid and integer LSTMs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, f32, fma, i16, i32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels import maths
from litejit.delegate.cpu.kernels.hybrid import QuantizeRows
from litejit.delegate.cpu.kernels.lstm.sequence import Lstm, Product
from litejit.delegate.cpu.kernels.matmul.dots import pair_dot
from litejit.delegate.cpu.kernels.rescale import rescale, rounding_shift
from litejit.ops.fused import RANGES
from litejit.ops.recurrent.integer import GATE_INTEGER_BITS, IntegerCell, cell_tanh
from litejit.ops.recurrent.parts import CELL
from litejit.ops.transcendental import logistic16, tanh16


@dataclass(frozen=True)
class FloatLstm(Lstm):
    activation: ops.Activation

    @staticmethod
    def parameters(op: ops.Recurrent) -> np.ndarray:
        return np.array([limit if limit > 0 else math.inf for limit in (op.cell_clip, op.proj_clip)], np.float32)

    def dot(self, isa: Isa) -> Dot:
        return isa.float_dot

    def gate(self, isa: Isa, parameters: Ptr, index: int, terms: Sequence[Vec]) -> Vec:
        return (self._activate if index == CELL else maths.logistic)(sum(terms[1:], terms[0]))

    def update(self, parameters: Ptr, cell: Vec, forget: Vec, admit: Vec | None, candidate: Vec) -> Vec:
        limit = parameters.load(f32)
        return fma(candidate, 1 - forget if admit is None else admit, forget * cell).clamp(-limit, limit)

    def expose(self, isa: Isa, parameters: Ptr, cell: Vec, gate: Vec) -> Vec:
        return gate * self._activate(cell)

    def project(self, isa: Isa, parameters: Ptr, sums: Vec) -> Vec:
        limit = (parameters + 4).load(f32)
        return sums.clamp(-limit, limit)

    def _activate(self, x: Vec) -> Vec:
        return maths.tanh(x) if self.activation == ops.Activation.TANH else x.clamp(*RANGES[self.activation])


@dataclass(frozen=True)
class HybridLstm(FloatLstm):
    """8-bit weights, for which each vector of inputs is quantized with a scale of its own."""

    asymmetric: bool

    def dot(self, isa: Isa) -> Dot:
        return pair_dot(isa)

    def stage(self, isa: Isa, source: Ptr, type: Type, staged: Ptr, count: int) -> None:
        QuantizeRows(type, i16, self.asymmetric).row(isa, source, staged, staged + Product.SCALE, source.k.index(count))


class _At(IntEnum):
    """Where an integer LSTM's parameters lie: pairs of int32, and then tables of a function at every int16."""

    CELL_BOUNDS = 0
    HIDDEN = 8  # a multiplier, as are the next
    PROJECTION = 16
    GATES = 24  # three for each gate
    HIDDEN_STORAGE = GATES + 4 * 3 * 8  # the zero point, and the shift of what the cell admits
    OUTPUT_BOUNDS = HIDDEN_STORAGE + 8
    OUTPUT_STORAGE = OUTPUT_BOUNDS + 8
    LOGISTIC = OUTPUT_STORAGE + 8
    TANH = LOGISTIC + 2**17
    CELL_TANH = TANH + 2**17


@cache
def _tables(cell_exponent: int) -> np.ndarray:
    x = np.arange(-(2**15), 2**15)
    tables = logistic16(x, GATE_INTEGER_BITS), tanh16(x, GATE_INTEGER_BITS), cell_tanh(x, cell_exponent)
    return np.concatenate(tables).astype(np.int16).view(np.int32)


def _pair(place: Ptr) -> tuple[Vec, Vec]:
    return place.load(i32), (place + 4).load(i32)


def _scaled(isa: Isa, x: Vec, multiplier: Ptr) -> Vec:
    """Held to a range that saturates 16 bits whatever is added to it, and cannot overflow 32."""
    return rescale(isa, x, *_pair(multiplier)).clamp(-(2**17), 2**17)


def _look_up(table: Ptr, x: Vec) -> Vec:
    spare = x.k.stack(4 * len(x))
    spare.store(x)
    with x.k.loop(4 * len(x), step=16) as start:
        for place in (spare + start + offset for offset in range(0, 16, 4)):
            place.store((table + 2**16 + x.k.index(place.load(i32)) * 2).load(i16).to(i32))
    return spare.load(i32, len(x))


@dataclass(frozen=True)
class IntegerLstm(Lstm):
    """`IntegerCell.step`, with the reference's logistic and tanh as tables."""

    @staticmethod
    def parameters(cell: IntegerCell) -> np.ndarray:
        def bounds(limit: int, bits: int) -> tuple[int, int]:
            return (-limit, limit) if limit else (-(1 << bits), (1 << bits) - 1)

        multipliers = [cell.hidden, cell.projection, *(m for gate in cell.gates for m in (gate or [None] * 3)[:3])]
        pairs = [
            bounds(cell.cell_limit, 15),
            *(multiplier or (0, 0) for multiplier in multipliers),
            (cell.hidden_zero_point, 30 + cell.cell_exponent),
            bounds(cell.projection_limit, 7),
            (cell.tensors.output_state.quant.zero_point, 0),
        ]
        return np.concatenate([np.array(pairs, np.int32).ravel(), _tables(cell.cell_exponent)])

    def dot(self, isa: Isa) -> Dot:
        return isa.dot

    def gate(self, isa: Isa, parameters: Ptr, index: int, terms: Sequence[Vec]) -> Vec:
        total = terms[0].like(0)
        for number, term in enumerate(terms, 3 * index):
            total = (total + _scaled(isa, term, parameters + _At.GATES + 8 * number)).clamp(-32768, 32767)
        return _look_up(parameters + (_At.TANH if index == CELL else _At.LOGISTIC), total)

    def update(self, parameters: Ptr, cell: Vec, forget: Vec, admit: Vec | None, candidate: Vec) -> Vec:
        _, bits = _pair(parameters + _At.HIDDEN_STORAGE)
        admitted = rounding_shift(candidate * (32767 - forget if admit is None else admit), bits)
        return (rounding_shift(forget * cell, 15) + admitted).clamp(*_pair(parameters + _At.CELL_BOUNDS))

    def expose(self, isa: Isa, parameters: Ptr, cell: Vec, gate: Vec) -> Vec:
        hidden = _scaled(isa, gate * _look_up(parameters + _At.CELL_TANH, cell), parameters + _At.HIDDEN)
        return (hidden + (parameters + _At.HIDDEN_STORAGE).load(i32)).clamp(-128, 127)

    def project(self, isa: Isa, parameters: Ptr, sums: Vec) -> Vec:
        result = _scaled(isa, sums, parameters + _At.PROJECTION) + (parameters + _At.OUTPUT_STORAGE).load(i32)
        return result.clamp(*_pair(parameters + _At.OUTPUT_BOUNDS))
