"""The step that runs a recurrent layer, with a row for each sequence of the batch and a column for each direction."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import type_of
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.recurrent.cells import FloatLstm, HybridLstm, IntegerLstm
from litejit.delegate.cpu.kernels.recurrent.products import by_block, matrix, refusal
from litejit.delegate.cpu.kernels.recurrent.sequence import Form, Lstm
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Locator, NodeStep, Step, constant
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.memo import remember
from litejit.ops.dtypes import INT8, UINT8
from litejit.ops.recurrent.base import real_weights
from litejit.ops.recurrent.integer import IntegerCell
from litejit.ops.recurrent.integer_8x8_8 import INTERMEDIATES
from litejit.ops.recurrent.parts import CELL, Parts

LstmNode = Node[ops.Recurrent]
OPERATORS = (
    *(ops.Lstm, ops.UnidirectionalSequenceLstm, ops.BidirectionalSequenceLstm),
    *(ops.Rnn, ops.UnidirectionalSequenceRnn, ops.BidirectionalSequenceRnn),
)


class _Direction:
    """The kernel and the constants of one direction."""

    def __init__(self, node: LstmNode, index: int, context: Context) -> None:
        self.parts = parts = node.op.directions(node.inputs)[index]
        position, self.column = node.op.destination(node, index)
        self.output, isa = node.outputs[position], context.isa
        self.kernel = kernel = _kernel(node.op, parts, self.output, context)
        owner, tensors = parts.gates[CELL].recurrent, (*node.inputs, *node.outputs, *node.intermediates)
        identities = (t if t is None or t.constant else t.quantization for t in tensors if t is not owner)
        arrays = remember(owner, (isa, node.op, index, *identities), lambda: _constants(node, parts, kernel, isa))
        self.constants = [constant(array) for array in arrays]
        self.weight_size = sum(array.nbytes for array in arrays[4:])


class LstmStep(NodeStep):
    def __init__(self, node: LstmNode, context: Context) -> None:
        super().__init__(node)
        self.columns, isa = len(node.op.directions(node.inputs)), context.isa
        self._directions = [_Direction(node, index, context) for index in range(self.columns)]
        self.rows, self._steps = node.op.batch_and_steps(node)
        self._strides = (1, self.rows) if node.op.time_major else (self._steps, 1)  # of the batch and of time, in rows
        kernels, turns = [direction.kernel for direction in self._directions], self.rows * self._steps
        self.scratch = (Tensor("vectors", UINT8, (max(kernel.form.scratch[-1] for kernel in kernels),)),)
        self.outputs = *node.outputs, *(state for direction in self._directions for state in direction.parts.states)
        self.weight_size = sum(direction.weight_size for direction in self._directions)
        self.macs = turns * sum(kernel.form.macs for kernel in kernels)
        cells = sum(kernel.form.cells for kernel in kernels)
        self.cycles = self.macs / (isa.lanes * kernels[0].dot(isa).depth) + 20 * turns * cells
        self.label = f"{'lstm' if kernels[0].form.has_cell else 'rnn'} x{isa.lanes}"

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        for backward in columns:
            direction, (batch_stride, step_stride) = self._directions[backward], self._strides
            kernel, parts = direction.kernel, direction.parts
            start = (self._steps - 1) * step_stride if backward else 0  # the row of the first step that it takes
            inputs = zip(parts.sequences, kernel.sources, strict=True)
            arguments = (
                *(at(x) + start * x.shape[-1] * type.size for x, type in inputs),
                at(direction.output) + (start * kernel.form.pitch + direction.column) * kernel.target.size,
                *map(at, (*parts.states, *self.scratch)),
                *direction.constants,
                *(rows.start, rows.stop, batch_stride, self._steps, -step_stride if backward else step_stride),
            )
            yield Call(kernel, arguments)


def _kernel(op: ops.Recurrent, parts: Parts, output: Tensor, context: Context) -> Lstm:
    gates = tuple(index for index, gate in enumerate(parts.gates) if gate.weights)
    form = Form(
        tuple(x.shape[-1] for x in parts.sequences),
        parts.cells,
        parts.outputs,
        output.shape[-1],
        gates,
        tuple(index for index in gates if parts.gates[index].peephole),
        diagonal=len(parts.gates[CELL].recurrent.shape) == 1,
        normalized=parts.gates[CELL].norm is not None,
        projected=parts.projection is not None,
    )
    sources, target = tuple(map(context.stored, parts.sequences)), context.stored(output)
    layout = form, sources, target, type_of(parts.output_state.dtype), type_of(parts.states[-1].dtype)
    if parts.x.dtype == INT8:
        return IntegerLstm(*layout)
    if is_8_bit(parts.gates[CELL].weights):
        return HybridLstm(*layout, op.fused_activation_function, op.asymmetric_quantize_inputs)
    return FloatLstm(*layout, op.fused_activation_function)


def _constants(node: LstmNode, parts: Parts, kernel: Lstm, isa: Isa) -> list[np.ndarray]:
    """The parameters, the peepholes, the gains, the diagonals, and the packed matrices of each product."""
    form, products, gates, absent = kernel.form, kernel.products(isa), parts.used_gates, np.zeros(1)
    if isinstance(kernel, IntegerLstm):
        cell = IntegerCell.of(node, parts, node.op.cell_clip, node.op.proj_clip)
        zero_points = parts.x.quant.zero_point, parts.output_state.quant.zero_point, cell.hidden_zero_point
        parameters, zeros = kernel.parameters(cell), [zero + shift(parts.x, isa.byte) for zero in zero_points]
    else:
        parameters, zeros = FloatLstm.parameters(node.op), [0] * len(products)

    def vectors(tensors: Iterable[Tensor | None]) -> np.ndarray:
        rows = [real_weights(tensor, tensor.value).astype(products[0].result.dtype) for tensor in filter(None, tensors)]
        return by_block(rows, isa.lanes) if rows else absent

    operands = [[(gate.weights, None if form.normalized else gate.bias) for gate in gates]]
    operands += [[(gate.auxiliary, None) for gate in gates]] * (parts.auxiliary is not None)
    operands += [[(gate.recurrent, None) for gate in gates]] * (not form.diagonal)
    operands += [[(parts.projection, parts.projection_bias)] * form.projected]
    packed = [
        product.pack(*zip(*(matrix(*pair, zero) for pair in pairs), strict=True)) if pairs else absent
        for product, pairs, zero in zip(products, operands, zeros, strict=True)
    ]
    diagonals = vectors(gate.recurrent for gate in gates if form.diagonal)
    norms = vectors(tensor for gate in gates if form.normalized for tensor in (gate.norm, gate.bias))
    return [parameters, vectors(gate.peephole for gate in gates), norms, diagonals, *packed]


def _is_basic(node: LstmNode) -> bool:
    return isinstance(node.op, ops.Lstm) and node.op.basic


def _is_8x8_8(node: LstmNode) -> bool:
    return node.input().dtype == INT8 and len(node.intermediates) == INTERMEDIATES


def _refusal(node: LstmNode) -> str | None:
    if _is_basic(node):
        shared = node.input(1).variable and node.input(1) in (node.input(0), node.input(4))
        weights = node.input(2), node.input(3)
        return "its state is another of its inputs too" if shared else refusal(weights, weights[:1])
    if _is_8x8_8(node) and not isinstance(node.op, ops.Lstm):
        return "the 8x8_8 form has a kernel only for one step"
    return next(filter(None, map(_direction_refusal, node.op.directions(node.inputs))), None)


def _direction_refusal(parts: Parts) -> str | None:
    if len({gate.recurrent.shape for gate in parts.used_gates}) > 1:
        return "only some of its recurrent weights are diagonal"
    return refusal(parts.constants, [tensor for tensor in parts.constants if len(tensor.shape) == 2])


@lowers(*OPERATORS, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    if _is_basic(node) or _is_8x8_8(node):
        from litejit.delegate.cpu.kernels.recurrent import single_steps

        return [(single_steps.basic_step if _is_basic(node) else single_steps.byte_step)(node, context)]
    return [LstmStep(node, context)]
