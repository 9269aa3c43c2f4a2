"""UNIDIRECTIONAL_SEQUENCE_LSTM, with float, hybrid or integer arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from litejit.graph import Node, Shape, Tensor
from litejit.ops.activations import Logistic
from litejit.ops.base import Arrays, Operator, Runner, operator
from litejit.ops.checks import check_quantized, check_type, require
from litejit.ops.dtypes import BYTES, FLOAT32, FLOAT64, INT8
from litejit.ops.fused import RANGES, Activation
from litejit.ops.hybrid import quantize_rows
from litejit.ops.lstm_integer import IntegerCell
from litejit.ops.lstm_parts import CELL, CELL_STATE, FORGET, INPUT, INPUTS, OUTPUT, Parts, check_parts


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM")
class UnidirectionalSequenceLstm(Operator):
    """Runs an LSTM over a sequence, from the state that the last call left. `Parts` names its inputs."""

    types = (FLOAT32, INT8)
    arity = (1, INPUTS)
    pure = False
    versions = {"asymmetric_quantize_inputs": 3}
    fused_activation_function: Activation = Activation.TANH  # of the cell; the integer form always uses tanh
    cell_clip: float = 0.0  # 0 for none, as is `proj_clip`
    proj_clip: float = 0.0
    time_major: bool = False
    asymmetric_quantize_inputs: bool = False
    diagonal_recurrent_tensors: bool = False

    def parts(self, node: Node) -> Parts:
        return Parts.of(node.inputs)

    def integer_cell(self, node: Node) -> IntegerCell:
        return IntegerCell.of(node, self.cell_clip, self.proj_clip)

    def shapes(self, node: Node) -> list[Shape]:
        require(node.outputs, "it has no output")
        require(len(node.inputs) > CELL_STATE, f"it has {len(node.inputs)} inputs, but takes 20 or {INPUTS}")
        require(not self.diagonal_recurrent_tensors, "diagonal recurrent weights are not supported")
        require(self.fused_activation_function != Activation.SIGN_BIT, "the activation SIGN_BIT is not supported")
        parts = check_parts(node, self.time_major)
        if parts.x.dtype == INT8:
            self.integer_cell(node)
        else:
            _check_float_types(node, parts)
        return [(*parts.x.shape[:2], parts.outputs)]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        given, y = Parts.of(arrays), np.empty(node.output.shape, node.output.dtype)
        step = self.integer_cell(node).step if y.dtype == INT8 else partial(self._step, self.parts(node))
        output, cell = given.output_state.reshape(-1, given.outputs), given.cell_state.reshape(-1, given.cells)
        inputs, results = (given.x, y) if self.time_major else (given.x.swapaxes(0, 1), y.swapaxes(0, 1))
        for x, result in zip(inputs, results, strict=True):
            output, cell = step(given, x, output, cell)
            result[...] = output
        given.output_state.flat, given.cell_state.flat = output, cell
        return [y]

    def _step(
        self, tensors: Parts, arrays: Parts, x: np.ndarray, output: np.ndarray, cell: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next output and cell, in floats."""

        def gate(index: int, cell: np.ndarray) -> np.ndarray:
            of, values = tensors.gates[index], arrays.gates[index]
            total = self._dot(x, of.weights, values.weights) + (0 if of.norm else values.bias)
            total += self._dot(output, of.recurrent, values.recurrent)
            if of.peephole:
                hybrid = of.peephole.dtype in BYTES
                total += cell * (values.peephole.view(INT8) * of.peephole.quant.scale if hybrid else values.peephole)
            if of.norm:
                deviation = np.sqrt(total.var(1, keepdims=True) + np.float32(1e-8))
                total = (total - total.mean(1, keepdims=True)) / deviation * values.norm + values.bias
            return self._activate(total) if index == CELL else Logistic().real(total)

        forget = gate(FORGET, cell)
        admit = gate(INPUT, cell) if tensors.gates[INPUT].weights else 1 - forget
        cell = _clip(forget * cell + admit * gate(CELL, cell), self.cell_clip)
        hidden = gate(OUTPUT, cell) * self._activate(cell)
        if tensors.projection is None:
            return hidden, cell
        bias = 0 if arrays.projection_bias is None else arrays.projection_bias
        return _clip(self._dot(hidden, tensors.projection, arrays.projection) + bias, self.proj_clip), cell

    def _dot(self, x: np.ndarray, tensor: Tensor, weights: np.ndarray) -> np.ndarray:
        if tensor.dtype == FLOAT32:
            return x @ weights.T
        values, scales = quantize_rows(x, self.asymmetric_quantize_inputs)
        return (values.astype(FLOAT64) @ weights.view(INT8).T).astype(FLOAT32) * (scales * tensor.quant.scale)

    def _activate(self, x: np.ndarray) -> np.ndarray:
        activation = self.fused_activation_function
        return np.tanh(x) if activation == Activation.TANH else np.clip(x, *RANGES[activation])

    def version(self, node: Node) -> int:
        weights = node.optional(2)
        hybrid = weights and weights.quantization and node.input().dtype == FLOAT32
        return max(super().version(node), 2 if hybrid else 1)


def _clip(x: np.ndarray, limit: float) -> np.ndarray:
    return np.clip(x, -limit, limit) if limit > 0 else x


def _check_float_types(node: Node, parts: Parts) -> None:
    weights, others = [parts.projection], [node.output, parts.projection_bias, parts.output_state, parts.cell_state]
    for gate in parts.used_gates:
        weights += gate.weights, gate.recurrent, gate.peephole
        others += gate.bias, gate.norm
    for tensor in filter(None, weights):
        check_type(tensor, (FLOAT32, *BYTES))
        check_quantized(tensor)
    for tensor in filter(None, others):
        check_type(tensor, [FLOAT32])
