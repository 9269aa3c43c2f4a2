"""One step of the integer LSTM: int8 inputs, weights and outputs, with int16 gates and cells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from litejit.graph import Node, Tensor
from litejit.ops.checks import check_quantized, check_type, require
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
from litejit.ops.lstm_parts import CELL, FORGET, INPUT, OUTPUT, Gate, Parts
from litejit.ops.quantization import centre
from litejit.ops.transcendental import inverse_sqrt, logistic16, tanh16

GATE_INTEGER_BITS = 3  # a gate's input has scale 2^-12, and its output 2^-15


class GateMultipliers(NamedTuple):
    """Each takes its product to the gate's int16 input, where the terms are added one by one with saturation."""

    weights: Multiplier
    recurrent: Multiplier
    peephole: Multiplier | None
    norm: Multiplier | None


@dataclass(frozen=True)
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
    def of(cls, node: Node, cell_clip: float, projection_clip: float) -> IntegerCell:
        parts = Parts.of(node.inputs)
        _check_types(node, parts)
        hidden, cell_scale = node.intermediates[4].quant, parts.cell_state.quant.scale
        exponent = exact_log2(cell_scale)
        if exponent is None or not -15 <= exponent <= -9:
            raise ValueError("its cell state must have a power of two from 2^-15 to 2^-9 as its scale")
        require(hidden.scale > 0 and -128 <= hidden.zero_point < 128, "its hidden state has a bad quantization")
        pairs = zip(parts.gates, node.intermediates, strict=False)
        return cls(
            parts,
            tuple(gate.weights and _multipliers(parts, gate, inner, exponent) for gate, inner in pairs),
            exponent,
            int(np.clip(np.nan_to_num(np.float32(cell_clip) / cell_scale), 0, 32767)),
            split(np.float32(2.0**-30 / float(hidden.scale))),
            # Before a projection the reference gives it the other sign, which moves where the values saturate.
            -hidden.zero_point if parts.projection else hidden.zero_point,
            parts.projection and split(parts.projection.quant.scale * hidden.scale / parts.output_state.quant.scale),
            int(np.clip(np.nan_to_num(np.float32(projection_clip) / node.output.quant.scale), 0, 127)),
        )

    def step(self, arrays: Parts, x: np.ndarray, output: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next output and cell."""
        x, output, cell = centre(x, self.tensors.x), centre(output, self.tensors.output_state), cell.astype(INT64)

        def gate(index: int, cell: np.ndarray) -> np.ndarray:
            total = self._gate_input(index, arrays.gates[index], x, output, cell)
            return (tanh16 if index == CELL else logistic16)(total, GATE_INTEGER_BITS)

        forget = gate(FORGET, cell)
        admitted = (gate(INPUT, cell) if self.gates[INPUT] else 32767 - forget) * gate(CELL, cell)
        cell = saturate(rounding_shift(forget * cell, 15) + rounding_shift(admitted, 30 + self.cell_exponent), 16)
        if self.cell_limit:
            cell = np.clip(cell, -self.cell_limit, self.cell_limit)
        hidden = rescale(gate(OUTPUT, cell) * tanh16(cell, 15 + self.cell_exponent), *self.hidden)
        return self._project(arrays, hidden), cell

    def _gate_input(self, index: int, gate: Gate, x: np.ndarray, output: np.ndarray, cell: np.ndarray) -> np.ndarray:
        multipliers = self.gates[index]
        assert multipliers is not None
        bias = 0 if multipliers.norm else gate.bias
        total = saturate(rescale(_dot(x, gate.weights) + bias, *multipliers.weights), 16)
        total = saturate(total + rescale(_dot(output, gate.recurrent), *multipliers.recurrent), 16)
        if multipliers.peephole:
            total = saturate(total + rescale(cell * gate.peephole, *multipliers.peephole), 16)
        if multipliers.norm:
            least_variance = max(1, int(np.float32(10000) * self.tensors.gates[index].norm.quant.scale))
            gained = rounding_divide(_normalize(total, least_variance) * gate.norm + gate.bias, 1024)
            total = saturate(rescale(gained, multipliers.norm.mantissa, multipliers.norm.exponent + 12), 16)
        return total

    def _project(self, arrays: Parts, hidden: np.ndarray) -> np.ndarray:
        hidden = saturate(hidden + self.hidden_zero_point, 8)
        if self.projection is None:
            return hidden
        bias = 0 if arrays.projection_bias is None else arrays.projection_bias
        sums = _dot(hidden - self.hidden_zero_point, arrays.projection) + bias
        y = saturate(rescale(sums, *self.projection) + self.tensors.output_state.quant.zero_point, 8)
        return np.clip(y, -self.projection_limit, self.projection_limit) if self.projection_limit else y


def _dot(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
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
        gate.norm and split(gate.norm.quant.scale),
    )


def _check_types(node: Node, parts: Parts) -> None:
    require(len(node.intermediates) == 5, f"it has {len(node.intermediates)} intermediate tensors, not 5")
    typed: list[tuple[Tensor | None, np.dtype]]
    typed = [(parts.x, INT8), (node.output, INT8), (parts.output_state, INT8), (parts.cell_state, INT16)]
    typed += [(parts.projection, INT8), (parts.projection_bias, INT32)]
    for gate in parts.used_gates:
        typed += zip(gate, (INT8, INT8, INT16, INT32, INT16), strict=True)
    for tensor, dtype in typed:
        if tensor is not None:
            check_type(tensor, [dtype])
            check_quantized(tensor)
