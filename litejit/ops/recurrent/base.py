"""What the recurrent operators share: float and hybrid arithmetic, and the loop over time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from litejit.graph import Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.activations import Logistic
from litejit.ops.base import NUMPY_CALL, Arrays, Operator, Runner, elements
from litejit.ops.checks import check_quantized, check_rank, check_shape, check_type, require
from litejit.ops.dtypes import BYTES, FLOAT32, FLOAT64, FLOATS, INT8, Types
from litejit.ops.fused import RANGES, Activation
from litejit.ops.hybrid import quantize_rows
from litejit.ops.recurrent.parts import CELL, FORGET, INPUT, OUTPUT, Parts, check_parts

NORM_EPSILON = 1e-8  # what a layer normalization adds to the variance

# From arrays in which each sequence is one step and each state is [batch, width], to the next states.
Step = Callable[[Parts], Sequence[np.ndarray]]


def real_weights(tensor: Tensor, weights: np.ndarray) -> np.ndarray:
    """8-bit weights are signed, though early converters labelled them uint8."""
    return weights.view(INT8) * tensor.quant.scale if tensor.dtype in BYTES else weights


def check_float_types(weights: Iterable[Tensor | None], others: Iterable[Tensor | None]) -> None:
    for tensor in filter(None, weights):
        check_type(tensor, (*FLOATS, *BYTES))
        check_quantized(tensor)
    for tensor in filter(None, others):
        check_type(tensor, [FLOAT32])


@frozen
class Stateful(Operator):
    """A layer that starts from the state that the last call left. With float inputs, its weights may have 8 bits."""

    types: ClassVar[Types] = (FLOAT32,)
    pure = False
    weights_input: ClassVar[int] = 1  # a matrix that is never left out
    hybrid_version: ClassVar[int] = 2
    fused_activation_function: Activation = Activation.TANH
    asymmetric_quantize_inputs: bool = False

    def check_inputs(self, node: Node) -> None:
        super().check_inputs(node)
        require(node.outputs, "it has no output")

    def hybrid(self, node: Node) -> bool:
        weights = node.optional(self.weights_input)
        return node.input().dtype == FLOAT32 and weights is not None and weights.dtype in BYTES

    def dot(self, x: np.ndarray, tensor: Tensor, weights: np.ndarray) -> np.ndarray:
        """Float rows times a matrix, or times the diagonal of one."""
        if weights.ndim == 1:
            return x * real_weights(tensor, weights)
        if tensor.dtype in FLOATS:
            return x @ weights.T
        values, scales = quantize_rows(x, self.asymmetric_quantize_inputs)
        return (values.astype(FLOAT64) @ weights.view(INT8).T).astype(FLOAT32) * (scales * tensor.quant.scale)

    def activate(self, x: np.ndarray) -> np.ndarray:
        activation = self.fused_activation_function
        if activation == Activation.SIGN_BIT:
            return np.signbit(x).astype(FLOAT32)
        return np.tanh(x) if activation == Activation.TANH else np.clip(x, *RANGES[activation])

    def version(self, node: Node) -> int:
        return max(super().version(node), self.hybrid_version if self.hybrid(node) else 1)


@frozen
class Recurrent(Stateful):
    """An LSTM or a plain RNN, which runs forward in time and perhaps also backward."""

    versions = {"asymmetric_quantize_inputs": 3}
    rank: ClassVar[int] = 3  # of the input; with 2 it is a single step
    required: ClassVar[tuple[int, ...]] = ()  # the inputs that may not be left out, besides those that `arity` needs

    # The operators that have these options declare them as fields.
    time_major = True
    merge_outputs = False  # both directions give one tensor, with the backward one's values last
    cell_clip = 0.0  # 0 for none, as is `proj_clip`
    proj_clip = 0.0

    def arrange(self, inputs: Arrays) -> list[Parts]:
        """`directions`, of a list that has an entry for every input that the operator can take."""
        raise NotImplementedError

    def directions(self, inputs: Arrays) -> list[Parts]:
        """A node's inputs or their arrays, for the forward direction and any backward one."""
        return self.arrange([*inputs, *[None] * (self.arity[1] - len(inputs))])

    def step(self, node: Node, tensors: Parts) -> Step:
        """Check the types of one direction, and give its arithmetic."""
        weights = [tensors.projection]
        others = [*node.outputs, tensors.projection_bias, *tensors.states, *tensors.sequences]
        for gate in tensors.used_gates:
            weights += gate.weights, gate.recurrent, gate.peephole, gate.auxiliary
            others += gate.bias, gate.norm
        check_float_types(weights, others)
        return partial(self._float_step, tensors)

    def batch_and_steps(self, node: Node) -> tuple[int, int]:
        outer, inner = (1, *node.input().shape)[-3:-1]
        return (inner, outer) if self.time_major else (outer, inner)

    def destination(self, node: Node, direction: int) -> tuple[int, int]:
        """The position of the output that a direction writes, and its first column there."""
        return (0, direction * self.directions(node.inputs)[0].outputs) if self.merge_outputs else (direction, 0)

    def shapes(self, node: Node) -> list[Shape]:
        for position in self.required:
            node.input(position)
        x, directions = node.input(), self.directions(node.inputs)
        check_rank(x, self.rank)
        for parts in directions:
            for sequence in parts.sequences:
                check_shape(sequence, x.shape[:-1] + sequence.shape[-1:])
                check_rank(sequence, self.rank)
            check_parts(parts, self.batch_and_steps(node)[0])
            self.step(node, parts)
        states = [state for parts in directions for state in parts.states]
        require(len(set(states)) == len(states), "two of its states are one tensor")
        widths = [parts.outputs for parts in directions]
        return [(*x.shape[:-1], width) for width in ([sum(widths)] if self.merge_outputs else widths)]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        results = [np.empty(y.shape, y.dtype) for y in node.outputs]
        for direction, given in enumerate(self.directions(arrays)):
            step = self.step(node, self.directions(node.inputs)[direction])
            position, column = self.destination(node, direction)
            y = results[position][..., column : column + given.outputs]
            states: Sequence[np.ndarray] = [state.reshape(self.batch_and_steps(node)[0], -1) for state in given.states]
            for result, *inputs in zip(*(self._by_step(x, direction) for x in (y, *given.sequences)), strict=True):
                present = dict(zip(("x", "auxiliary"), inputs, strict=False))
                present.update(zip(("output_state", "cell_state"), states, strict=False))
                states = step(given._replace(**present))
                result[...] = states[0]
            for kept, state in zip(given.states, states, strict=True):
                kept.flat = state
        return results

    def work(self, node: Node) -> int:
        batch, steps = self.batch_and_steps(node)
        weights = sum(elements(parts.constants) for parts in self.directions(node.inputs))
        return steps * (batch * weights + 100 * NUMPY_CALL)

    def _by_step(self, x: np.ndarray, direction: int) -> np.ndarray:
        """A view with the steps along its first axis, in the order in which this direction takes them."""
        steps = x[None] if x.ndim == 2 else x if self.time_major else x.swapaxes(0, 1)
        return steps[::-1] if direction else steps

    def _float_step(self, tensors: Parts, arrays: Parts) -> Sequence[np.ndarray]:
        def gate(index: int, cell: Any = None) -> np.ndarray:
            of, values = tensors.gates[index], arrays.gates[index]
            total = self.dot(arrays.x, of.weights, values.weights) + (0 if of.norm else values.bias)
            if of.auxiliary:
                total += self.dot(arrays.auxiliary, of.auxiliary, values.auxiliary)
            total += self.dot(arrays.output_state, of.recurrent, values.recurrent)
            if of.peephole:
                total += self.dot(cell, of.peephole, values.peephole)
            if of.norm:
                deviation = np.sqrt(total.var(1, keepdims=True) + np.float32(NORM_EPSILON))
                total = (total - total.mean(1, keepdims=True)) / deviation * values.norm + values.bias
            return self.activate(total) if index == CELL else Logistic().real(total)

        cell = arrays.cell_state
        if cell is None:
            return [gate(CELL)]
        forget = gate(FORGET, cell)
        admit = gate(INPUT, cell) if tensors.gates[INPUT].weights else 1 - forget
        cell = clip(forget * cell + admit * gate(CELL, cell), self.cell_clip)
        hidden = gate(OUTPUT, cell) * self.activate(cell)
        if tensors.projection is None:
            return hidden, cell
        bias = 0 if arrays.projection_bias is None else arrays.projection_bias
        return clip(self.dot(hidden, tensors.projection, arrays.projection) + bias, self.proj_clip), cell


def clip(x: np.ndarray, limit: float) -> np.ndarray:
    """A limit of 0 stands for none."""
    return np.clip(x, -limit, limit) if limit > 0 else x


def both_ways(forward: Parts, backward: Parts, auxiliary: Tensor | np.ndarray | None) -> list[Parts]:
    """An auxiliary input without weights of its own is instead the backward direction's input."""
    if auxiliary is not None and forward.gates[CELL].auxiliary is None:
        return [forward, backward._replace(x=auxiliary)]
    return [forward._replace(auxiliary=auxiliary), backward._replace(auxiliary=auxiliary)]
