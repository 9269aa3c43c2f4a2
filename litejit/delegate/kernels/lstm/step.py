"""The step that runs an LSTM, with one row for each sequence of the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.delegate.context import Context, constant, remember, shift
from litejit.delegate.dsl import type_of
from litejit.delegate.isa import Isa
from litejit.delegate.kernels.lstm.cells import FloatLstm, IntegerLstm
from litejit.delegate.kernels.lstm.sequence import OUTPUT, Form, Lstm, by_block
from litejit.delegate.kernels.rules import lowers
from litejit.delegate.plan import Call, Locator, Step
from litejit.graph import Node, Tensor
from litejit.ops.dtypes import FLOAT32, UINT8

LstmNode = Node[ops.UnidirectionalSequenceLstm]


class LstmStep(Step):
    def __init__(self, node: LstmNode, context: Context) -> None:
        parts, isa = node.op.parts(node), context.isa
        self._kernel = kernel = _kernel(node, context)
        form, (outer, inner, _) = kernel.form, parts.x.shape
        self.rows, steps = (inner, outer) if node.op.time_major else (outer, inner)
        self._strides = (1, steps, inner) if node.op.time_major else (inner, steps, 1)
        self.scratch = (Tensor("vectors", UINT8, (form.scratch[-1],)),)
        self.nodes, self.inputs = (node,), tuple(node.operands)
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
        places = map(at, (self.nodes[0].input(), *self.outputs, *self.scratch))
        yield Call(self._kernel, (*places, *self._constants, rows.start, rows.stop, *self._strides))


def _kernel(node: LstmNode, context: Context) -> Lstm:
    parts = node.op.parts(node)
    gates = tuple(index for index, gate in enumerate(parts.gates) if gate.weights)
    peepholes = tuple(index for index in gates if parts.gates[index].peephole)
    form = Form(parts.x.shape[2], parts.cells, parts.outputs, gates, peepholes, parts.projection is not None)
    source, target = context.stored(parts.x), context.stored(node.output)
    layout = form, source, target, type_of(parts.output_state.dtype), type_of(parts.cell_state.dtype)
    return FloatLstm(*layout, node.op.fused_activation_function) if source.floating else IntegerLstm(*layout)


def _constants(node: LstmNode, kernel: Lstm, isa: Isa) -> list[np.ndarray]:
    """The parameters, the peepholes, and the three packed products."""
    parts, dot, absent = node.op.parts(node), kernel.dot(isa), np.zeros(1)
    if isinstance(kernel, IntegerLstm):
        cell = node.op.integer_cell(node)
        zero_points = parts.x.quant.zero_point, parts.output_state.quant.zero_point, cell.hidden_zero_point
        parameters, zeros = kernel.parameters(cell), [zero + shift(parts.x, isa.byte) for zero in zero_points]
    else:
        parameters, zeros = FloatLstm.parameters(node.op), [0] * 3

    def bias(matrix: Tensor, given: Tensor | None, zero: int) -> np.ndarray:
        values = np.zeros(matrix.shape[0], dot.accumulator.dtype) if given is None else given.value
        return values - zero * matrix.value.sum(1, np.int64) if zero else values

    gates = parts.used_gates
    operands = (
        [(gate.weights, gate.bias) for gate in gates],
        [(gate.recurrent, None) for gate in gates],
        [(parts.projection, parts.projection_bias)] * kernel.form.projected,
    )
    packed = [
        product.pack([matrix.value for matrix, _ in pairs], [bias(*pair, zero) for pair in pairs]) if pairs else absent
        for product, pairs, zero in zip(kernel.form.products(dot, isa.lanes), operands, zeros, strict=True)
    ]
    peepholes = [gate.peephole.value.astype(dot.accumulator.dtype) for gate in gates if gate.peephole]
    return [parameters, by_block(peepholes, isa.lanes) if peepholes else absent, *packed]


def _refusal(node: LstmNode) -> str | None:
    parts = node.op.parts(node)
    given = [tensor for gate in parts.used_gates for tensor in gate] + [parts.projection, parts.projection_bias]
    if not all(tensor.constant for tensor in filter(None, given)):
        return "its weights are known only at run time"
    if any(gate.norm for gate in parts.used_gates):
        return "layer normalization has no kernel"
    if parts.x.dtype == FLOAT32 and any(tensor.dtype != FLOAT32 for tensor in filter(None, given)):
        return "8-bit weights with float inputs have no kernel"
    return None


@lowers(ops.UnidirectionalSequenceLstm, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [LstmStep(nodes[0], context)]
