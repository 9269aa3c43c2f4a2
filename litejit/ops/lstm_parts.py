"""The tensors of an LSTM node by name, and the checks of how they fit together."""

from __future__ import annotations

from typing import Any, NamedTuple

from litejit.graph import Node, Tensor
from litejit.ops.base import Arrays
from litejit.ops.checks import check_filled, check_rank, check_shape, require

INPUTS = 24
OUTPUT_STATE, CELL_STATE = 18, 19
INPUT, FORGET, CELL, OUTPUT = range(4)  # the gates


class Gate(NamedTuple):
    """Tensors or their arrays, with None for each that is left out."""

    weights: Any  # [cells, input depth]
    recurrent: Any  # [cells, outputs]
    peephole: Any  # [cells]
    bias: Any  # [cells]
    norm: Any  # [cells]: the gains of a layer normalization, after which the bias is added


class Parts(NamedTuple):
    """A node's inputs, as tensors or as arrays."""

    x: Any
    gates: tuple[Gate, ...]  # without weights, the input gate is 1 - forget
    projection: Any  # [outputs, cells]
    projection_bias: Any
    output_state: Any  # [batch, outputs]
    cell_state: Any  # [batch, cells]

    @classmethod
    def of(cls, inputs: Arrays) -> Parts:
        items = [*inputs, *[None] * (INPUTS - len(inputs))]
        peepholes = items[9], items[10], None, items[11]
        gates = tuple(map(Gate, items[1:5], items[5:9], peepholes, items[12:16], items[20:24]))
        return cls(items[0], gates, *items[16:20])

    @property
    def cells(self) -> int:
        return self.gates[OUTPUT].recurrent.shape[0]

    @property
    def outputs(self) -> int:
        return self.gates[OUTPUT].recurrent.shape[1]

    @property
    def used_gates(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.weights is not None]


def check_parts(node: Node, time_major: bool) -> Parts:
    for position in 2, 3, 4, 8, OUTPUT_STATE, CELL_STATE:  # the others are optional, or checked gate by gate
        node.input(position)
    parts = Parts.of(node.inputs)
    check_rank(parts.x, 3)
    check_rank(parts.gates[OUTPUT].recurrent, 2)
    check_filled(parts.x, parts.gates[OUTPUT].recurrent)
    cells, outputs, batch = parts.cells, parts.outputs, parts.x.shape[time_major]
    for gate in parts.used_gates:
        require(gate.recurrent and gate.bias, "a gate lacks its recurrent weights or its bias")
        require(bool(gate.norm) == bool(parts.gates[FORGET].norm), "only some of its gates have a layer normalization")
        _check_present(gate, [(cells, parts.x.shape[2]), (cells, outputs), (cells,), (cells,), (cells,)])
    _check_present([parts.projection, parts.projection_bias], [(outputs, cells), (outputs,)])
    require(parts.projection or outputs == cells, f"without a projection it cannot give {outputs} outputs")
    for state, width in (parts.output_state, outputs), (parts.cell_state, cells):
        require(state.variable, f"its state {state!r} is not a variable")
        require(state.size == batch * width, f"its state {state!r} does not hold a batch of {batch} by {width} values")
    require(parts.output_state is not parts.cell_state, "its two states are one tensor")
    return parts


def _check_present(tensors: Arrays, shapes: list[tuple[int, ...]]) -> None:
    for tensor, shape in zip(tensors, shapes, strict=True):
        if isinstance(tensor, Tensor):
            check_shape(tensor, shape)
