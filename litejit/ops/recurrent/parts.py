"""The tensors of one direction of a recurrent layer by name, and the checks of how they fit together.

A plain RNN is described as an LSTM that has only the CELL gate, and no cell state.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from litejit.graph import Shape, Tensor
from litejit.ops.checks import check_filled, check_rank, check_shape, require

INPUT, FORGET, CELL, OUTPUT = range(4)  # the gates


class Gate(NamedTuple):
    """Tensors or their arrays, with None for each that is left out."""

    weights: Any = None  # [cells, input depth]
    recurrent: Any = None  # [cells, outputs], or [cells] for a diagonal
    peephole: Any = None  # [cells]
    bias: Any = None  # [cells]
    norm: Any = None  # [cells]: the gains of a layer normalization, after which the bias is added
    auxiliary: Any = None  # [cells, depth of the auxiliary input]


class Parts(NamedTuple):
    """Tensors or their arrays."""

    x: Any
    gates: tuple[Gate, ...]  # without weights, an LSTM's input gate is 1 - forget
    projection: Any  # [outputs, cells]
    projection_bias: Any
    output_state: Any  # [batch, outputs]
    cell_state: Any  # [batch, cells]
    auxiliary: Any = None  # a second sequence, beside `x`

    @property
    def cells(self) -> int:
        return self.gates[CELL].recurrent.shape[0]

    @property
    def outputs(self) -> int:
        return self.gates[CELL].recurrent.shape[-1]

    @property
    def used_gates(self) -> list[Gate]:
        return [gate for gate in self.gates if gate.weights is not None]

    @property
    def sequences(self) -> list[Any]:
        return [self.x] if self.auxiliary is None else [self.x, self.auxiliary]

    @property
    def states(self) -> list[Any]:
        return [self.output_state] if self.cell_state is None else [self.output_state, self.cell_state]

    @property
    def constants(self) -> list[Any]:
        """The weights, biases and gains."""
        given = *(item for gate in self.used_gates for item in gate), self.projection, self.projection_bias
        return [item for item in given if item is not None]


def check_parts(parts: Parts, batch: int) -> None:
    for gate in parts.used_gates:
        require(gate.recurrent and gate.bias, "a gate lacks its recurrent weights or its bias")
        require(bool(gate.norm) == bool(parts.gates[CELL].norm), "only some of its gates have a layer normalization")
        require(bool(gate.auxiliary) == bool(parts.auxiliary), "its auxiliary input and weights do not go together")
        check_rank(gate.recurrent, 1, 2)
    check_filled(*parts.sequences, parts.gates[CELL].recurrent)
    cells, outputs, depths = parts.cells, parts.outputs, [x.shape[-1] for x in parts.sequences]
    for gate in parts.used_gates:
        recurrent = (cells,) if cells == outputs and len(gate.recurrent.shape) == 1 else (cells, outputs)
        _check_present(gate, [(cells, depths[0]), recurrent, (cells,), (cells,), (cells,), (cells, depths[-1])])
    _check_present([parts.projection, parts.projection_bias], [(outputs, cells), (outputs,)])
    require(parts.projection or outputs == cells, f"without a projection it cannot give {outputs} outputs")
    for state, width in zip(parts.states, (outputs, cells), strict=False):
        check_state(state, batch, width)


def check_state(state: Tensor, batch: int, width: int) -> None:
    require(state.variable, f"its state {state!r} is not a variable")
    require(state.size == batch * width, f"its state {state!r} does not hold a batch of {batch} by {width} values")


def _check_present(tensors: Iterable[Tensor | None], shapes: list[Shape]) -> None:
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor is not None:
            check_shape(tensor, shape)
