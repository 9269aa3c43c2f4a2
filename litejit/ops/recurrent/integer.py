"""One step of the integer LSTM that TFLite calls 8x8_16: int8 inputs, weights and outputs; int16 gates and cells."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.checks import check_quantized, check_rank, check_type, require
from litejit.ops.dtypes import FLOAT64, INT8, INT16, INT32, INT64
from litejit.ops.fixed_point import (
    Multiplier,
    exact_log2,
    rescale,
    rounding_divide,
    rounding_shift,
    saturate,
    split,
    truncating_divide,
)
from litejit.ops.quantization import centre
from litejit.ops.recurrent.base import clip
from litejit.ops.recurrent.parts import CELL, FORGET, INPUT, OUTPUT, Gate, Parts
from litejit.ops.transcendental import inverse_sqrt, logistic16, tanh16

GATE_INTEGER_BITS = 3  # a gate's input has scale 2^-12, and its output 2^-15
MOST_TANH_BITS = 6  # tanh is 1 long before its input needs more integer bits


class GateMultipliers(NamedTuple):
    """Each takes its product to the gate's int16 input, where the terms are added one by one with saturation."""

    weights: Multiplier
    recurrent: Multiplier
    peephole: Multiplier | None
    norm: Multiplier | None
    least_variance: int  # what the layer normalization takes for a variance under 1


@frozen
class IntegerCell:
    """The integer parameters of a node, and its step."""

    tensors: Parts
    gates: tuple[GateMultipliers | None, ...]
    cell_exponent: int  # the cell's scale is 2 to this power
    cell_limit: int  # 0 for none, as is `projection_limit`
    hidden: Multiplier  # from output gate * tanh(cell) to int8
    hidden_zero_point: int
    projection: Multiplier | None
    projection_limit: int

    @classmethod
    def of(cls, node: Node, parts: Parts, cell_clip: float, projection_clip: float) -> IntegerCell:
        require(len(node.intermediates) == 5, f"it has {len(node.intermediates)} intermediate tensors, not 5 or 12")
        check_types(node, parts)
        hidden, (exponent, cell_scale) = node.intermediates[4].quant, _cell_scale(parts.cell_state.quant.scale)
        require(hidden.scale > 0 and -128 <= hidden.zero_point < 128, "its hidden state has a bad quantization")
        pairs = zip(parts.gates, node.intermediates, strict=False)
        return cls(
            parts,
            tuple(gate.weights and _multipliers(parts, gate, inner, exponent) for gate, inner in pairs),
            exponent,
            stored_limit(cell_clip, cell_scale, 16),
            split(np.float32(2.0**-30 / float(hidden.scale))),
            # Before a projection the reference gives it the other sign, which moves where the values saturate.
            -hidden.zero_point if parts.projection else hidden.zero_point,
            parts.projection and split(parts.projection.quant.scale * hidden.scale / parts.output_state.quant.scale),
            stored_limit(projection_clip, node.output.quant.scale, 8),
        )

    def step(self, arrays: Parts) -> tuple[np.ndarray, np.ndarray]:
        """The next output and cell."""
        x, output = centre(arrays.x, self.tensors.x), centre(arrays.output_state, self.tensors.output_state)

        def gate(index: int, cell: np.ndarray) -> np.ndarray:
            total = self._gate_input(index, arrays.gates[index], x, output, cell)
            return (tanh16 if index == CELL else logistic16)(total, GATE_INTEGER_BITS)

        cell = arrays.cell_state.astype(INT64)
        admit = gate(INPUT, cell) if self.gates[INPUT] else None
        cell = clip(next_cell(cell, gate(FORGET, cell), admit, gate(CELL, cell), self.cell_exponent), self.cell_limit)
        hidden = rescale(gate(OUTPUT, cell) * cell_tanh(cell, self.cell_exponent), *self.hidden)
        return self._project(arrays, hidden), cell

    def _gate_input(self, index: int, gate: Gate, x: np.ndarray, output: np.ndarray, cell: np.ndarray) -> np.ndarray:
        multipliers = self.gates[index]
        assert multipliers is not None
        bias = 0 if multipliers.norm else gate.bias
        total = saturate(rescale(dot(x, gate.weights) + bias, *multipliers.weights), 16)
        total = saturate(total + rescale(dot(output, gate.recurrent), *multipliers.recurrent), 16)
        if multipliers.peephole:
            total = saturate(total + rescale(cell * gate.peephole, *multipliers.peephole), 16)
        if multipliers.norm:
            gained = rounding_divide(_normalize(total, multipliers.least_variance) * gate.norm + gate.bias, 1024)
            total = saturate(rescale(gained, *multipliers.norm), 16)
        return total

    def _project(self, arrays: Parts, hidden: np.ndarray) -> np.ndarray:
        hidden = saturate(hidden + self.hidden_zero_point, 8)
        if self.projection is None:
            return hidden
        bias = 0 if arrays.projection_bias is None else arrays.projection_bias
        sums = dot(hidden - self.hidden_zero_point, arrays.projection) + bias
        y = saturate(rescale(sums, *self.projection) + self.tensors.output_state.quant.zero_point, 8)
        return clip(y, self.projection_limit)


def _cell_scale(declared: np.float32) -> tuple[int, np.float32]:
    """The exponent and the scale in which the cell is kept.

    TFLite's arithmetic holds only for the powers of two from 2^-15 to 2^-9. Nothing else reads the cell, so for any
    other scale it takes the next power of two from 2^-15 to 1.
    """
    exponent = exact_log2(declared)
    if exponent is None or not -15 <= exponent <= 0:
        exponent = min(max(math.ceil(math.log2(declared)), -15), 0)
        return exponent, np.float32(2.0**exponent)
    return exponent, declared


def stored_limit(real: float, scale: float | np.float32, bits: int) -> int:
    return int(np.clip(np.nan_to_num(np.float32(real) / np.float32(scale)), 0, 2 ** (bits - 1) - 1))


def next_cell(
    cell: np.ndarray, forget: np.ndarray, admit: np.ndarray | None, candidate: np.ndarray, exponent: int
) -> np.ndarray:
    """Without an input gate, it admits as much as it forgets."""
    admitted = (32767 - forget if admit is None else admit) * candidate
    return saturate(rounding_shift(forget * cell, 15) + rounding_shift(admitted, 30 + exponent), 16)


def cell_tanh(cell: np.ndarray, exponent: int) -> np.ndarray:
    bits = min(15 + exponent, MOST_TANH_BITS)
    return tanh16(saturate(cell << (15 + exponent - bits), 16), bits)


def dot(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (x.astype(FLOAT64) @ weights.T).astype(INT64)


def _normalize(x: np.ndarray, least_variance: int) -> np.ndarray:
    """Each row less its mean, over its deviation, with ten fraction bits."""
    count = x.shape[1]
    mean = truncating_divide(1024 * x.sum(1, keepdims=True), count)
    variance = truncating_divide((x * x).sum(1, keepdims=True) * (2**20 // count) - mean * mean, 2**20)
    return rescale(1024 * x - mean, *inverse_sqrt(np.where(variance < 1, least_variance, variance)))


def _multipliers(parts: Parts, gate: Gate, intermediate: Tensor, cell_exponent: int) -> GateMultipliers:
    step = intermediate.quant.scale if gate.norm else np.float32(2.0 ** (GATE_INTEGER_BITS - 15))
    require(not gate.norm or gate.norm.quant.scale < 2**17, "the gains of its layer normalization are too large")
    return GateMultipliers(
        split(gate.weights.quant.scale * parts.x.quant.scale / step),
        split(gate.recurrent.quant.scale * parts.output_state.quant.scale / step),
        gate.peephole and split(np.float32(2.0**cell_exponent) * gate.peephole.quant.scale / step),
        gate.norm and _gain(gate.norm.quant.scale),
        max(1, int(np.float32(10000) * gate.norm.quant.scale)) if gate.norm else 1,
    )


def _gain(scale: np.float32) -> Multiplier:
    mantissa, exponent = split(scale)
    return Multiplier(mantissa, exponent + 15 - GATE_INTEGER_BITS)


def check_types(node: Node, parts: Parts) -> None:
    typed: list[tuple[Tensor | None, np.dtype]]
    typed = [(parts.x, INT8), (node.output, INT8), (parts.output_state, INT8), (parts.cell_state, INT16)]
    typed += [(parts.projection, INT8), (parts.projection_bias, INT32)]
    for gate in parts.used_gates:
        check_rank(gate.recurrent, 2)
        typed += zip(gate, (INT8, INT8, INT16, INT32, INT16), strict=False)
    for tensor, dtype in typed:
        if tensor is not None:
            check_type(tensor, [dtype])
            check_quantized(tensor)
