"""The step that runs an LSTM, with one row for each sequence of the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import type_of
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.hybrid import DEEPEST
from litejit.delegate.cpu.kernels.lstm.cells import FloatLstm, HybridLstm, IntegerLstm
from litejit.delegate.cpu.kernels.lstm.sequence import Form, Lstm, by_block
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Locator, NodeStep, Step, constant
from litejit.delegate.cpu.storage import shift
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.memo import remember
from litejit.ops.dtypes import FLOAT32, INT8, UINT8
from litejit.ops.lstm_parts import OUTPUT

LstmNode = Node[ops.UnidirectionalSequenceLstm]


class LstmStep(NodeStep):
    def __init__(self, node: LstmNode, context: Context) -> None:
        super().__init__(node)
        parts, isa = node.op.parts(node), context.isa
        self._kernel = kernel = _kernel(node, context)
        form, (outer, inner, _) = kernel.form, parts.x.shape
        self.rows, steps = (inner, outer) if node.op.time_major else (outer, inner)
        self._strides = (1, steps, inner) if node.op.time_major else (inner, steps, 1)
        self.scratch = (Tensor("vectors", UINT8, (form.scratch[-1],)),)
        self.outputs = node.output, parts.output_state, parts.cell_state

        owner, tensors = parts.gates[OUTPUT].recurrent, (*node.inputs, *node.outputs, *node.intermediates)
        key = isa, node.op, *(t if t is None or t.constant else t.quantization for t in tensors if t is not owner)
        arrays = remember(owner, key, lambda: _constants(node, kernel, isa))
        self._constants = [constant(array) for array in arrays]
        self.weight_size = sum(array.nbytes for array in arrays[2:])
        per_step = form.cells * (len(form.gates) * (form.depth + form.outputs) + form.outputs * form.projected)
        self.macs = outer * inner * per_step
        self.cycles = self.macs / (isa.lanes * kernel.dot(isa).depth) + 20 * outer * inner * form.cells
        self.label = f"lstm x{isa.lanes}"

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = map(at, (self.node.input(), *self.outputs, *self.scratch))
        yield Call(self._kernel, (*places, *self._constants, rows.start, rows.stop, *self._strides))


def _kernel(node: LstmNode, context: Context) -> Lstm:
    parts = node.op.parts(node)
    gates = tuple(index for index, gate in enumerate(parts.gates) if gate.weights)
    peepholes = tuple(index for index in gates if parts.gates[index].peephole)
    form = Form(parts.x.shape[2], parts.cells, parts.outputs, gates, peepholes, parts.projection is not None)
    source, target = context.stored(parts.x), context.stored(node.output)
    layout = form, source, target, type_of(parts.output_state.dtype), type_of(parts.cell_state.dtype)
    if not source.floating:
        return IntegerLstm(*layout)
    if parts.gates[OUTPUT].weights.dtype == FLOAT32:
        return FloatLstm(*layout, node.op.fused_activation_function)
    return HybridLstm(*layout, node.op.fused_activation_function, node.op.asymmetric_quantize_inputs)


def _constants(node: LstmNode, kernel: Lstm, isa: Isa) -> list[np.ndarray]:
    """The parameters, the peepholes, and the three packed products."""
    parts, products, absent = node.op.parts(node), kernel.products(isa), np.zeros(1)
    if isinstance(kernel, IntegerLstm):
        cell = node.op.integer_cell(node)
        zero_points = parts.x.quant.zero_point, parts.output_state.quant.zero_point, cell.hidden_zero_point
        parameters, zeros = kernel.parameters(cell), [zero + shift(parts.x, isa.byte) for zero in zero_points]
    else:
        parameters, zeros = FloatLstm.parameters(node.op), [0] * 3

    gates = parts.used_gates
    operands = (
        [(gate.weights, gate.bias) for gate in gates],
        [(gate.recurrent, None) for gate in gates],
        [(parts.projection, parts.projection_bias)] * kernel.form.projected,
    )
    packed = [
        product.pack(*zip(*(_matrix(*pair, zero) for pair in pairs), strict=True)) if pairs else absent
        for product, pairs, zero in zip(products, operands, zeros, strict=True)
    ]
    peepholes = [
        np.multiply(*_values(gate.peephole)).astype(products[0].result.dtype) for gate in gates if gate.peephole
    ]
    return [parameters, by_block(peepholes, isa.lanes) if peepholes else absent, *packed]


def _values(tensor: Tensor) -> tuple[np.ndarray, float]:
    """With their scale if they are bytes, which are signed whatever their label."""
    return (tensor.value.view(INT8), float(tensor.quant.scale)) if is_8_bit(tensor) else (tensor.value, 1)


def _matrix(weights: Tensor, bias: Tensor | None, zero: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The weights, a bias that also takes the inputs' stored zero off, and the weights' scale."""
    matrix, scale = _values(weights)
    given = np.zeros(len(matrix), np.int32) if bias is None else bias.value
    return matrix, given - zero * matrix.sum(1, np.int64) if zero else given, scale


def _refusal(node: LstmNode) -> str | None:
    parts = node.op.parts(node)
    given = [tensor for gate in parts.used_gates for tensor in gate] + [parts.projection, parts.projection_bias]
    if not all(tensor.constant for tensor in filter(None, given)):
        return "its weights are known only at run time"
    if any(gate.norm for gate in parts.used_gates):
        return "layer normalization has no kernel"
    matrices = [tensor for tensor in filter(None, given) if len(tensor.shape) == 2]
    if len(set(map(is_8_bit, matrices))) > 1:
        return "only some of its weights are quantized"
    deep = is_8_bit(matrices[0]) and max(matrix.shape[1] for matrix in matrices) > DEEPEST
    return "its sums could pass 32 bits" if deep else None


@lowers(ops.UnidirectionalSequenceLstm, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [LstmStep(nodes[0], context)]
