"""Resource variables and control flow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit.graph import Graph, Node, Shape, Tensor
from litejit.ops.base import (
    MANY,
    Arrays,
    Operator,
    Runner,
    operator,
)
from litejit.ops.checks import check_same_type, check_type, require
from litejit.ops.dtypes import BOOL

MAX_ITERATIONS = 1_000_000


def is_resource(tensor: Tensor | None) -> bool:
    """Whether this is a resource variable of a specialized graph. These are shared, and so in no graph's table."""
    return tensor is not None and tensor.variable and tensor.index < 0


@dataclass(frozen=True)
class Declaration(Operator):
    """Says something about the module's variables; `specialize` takes it in and leaves no node."""

    arity = (0, 0)
    pure = False

    def shapes(self, node: Node) -> list[Shape]:
        return [() for _ in node.outputs]


@operator("VAR_HANDLE")
class VarHandle(Declaration):
    container: str = ""
    shared_name: str = ""

    @property
    def path(self) -> str:
        return f"{self.container}/{self.shared_name}" if self.container else self.shared_name


@operator("CALL_ONCE")
class CallOnce(Declaration):
    """Names the graph that gives the variables their first values."""

    init_subgraph_index: int = 0


@operator("READ_VARIABLE")
class ReadVariable(Operator):
    pure = False

    def shapes(self, node: Node) -> list[Shape]:
        require(node.input().variable, f"{node.input()!r} is not a variable")
        check_same_type(node.input(), *node.outputs)
        return [node.input().shape]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        return arrays

    def updates(self, node: Node) -> list[Tensor]:
        return []

    def work(self, node: Node) -> int:
        return node.output.size


@operator("ASSIGN_VARIABLE")
class AssignVariable(Operator):
    arity = (2, 2)
    pure = False

    def shapes(self, node: Node) -> list[Shape]:
        variable, value = node.input(0), node.input(1)
        require(variable.variable, f"{variable!r} is not a variable")
        check_same_type(variable, value)
        require(variable.shape == value.shape, f"variable {variable!r} cannot change its shape to {list(value.shape)}")
        return []

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        arrays[0][...] = arrays[1]
        return []

    def work(self, node: Node) -> int:
        return node.input().size


@dataclass(frozen=True)
class ControlFlow(Operator):
    """Runs other graphs of the module. `specialize` appends the resource variables that those use to the inputs."""

    arity = (1, MANY)
    pure = False

    def subgraphs(self) -> tuple[int, int]:
        raise NotImplementedError

    def arguments(self, node: Node) -> list[Tensor]:
        """The inputs that go to the subgraphs."""
        return [node.input(position) for position, tensor in enumerate(node.inputs) if not is_resource(tensor)]

    def results(self, node: Node, first: Graph, second: Graph) -> Sequence[Tensor]:
        """Check the specialized subgraphs against each other, and give tensors that are like the node's outputs."""
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        return [tensor.shape for tensor in node.outputs]


def _check_condition(tensors: Sequence[Tensor]) -> None:
    require(len(tensors) == 1 and tensors[0].size == 1, "its condition must be a single value")
    check_type(tensors[0], [BOOL])


def _check_alike(first: Sequence[Tensor], second: Sequence[Tensor], rule: str) -> None:
    require(
        [(a.dtype, a.shape) for a in first] == [(b.dtype, b.shape) for b in second], f"{rule}: {first} and {second}"
    )


def _present(runner: Runner | None) -> Runner:
    if runner is None:
        raise ValueError("control flow cannot run here")
    return runner


@operator("IF")
class If(ControlFlow):
    """Takes a condition, and the inputs of whichever graph that chooses."""

    then_subgraph_index: int = 0
    else_subgraph_index: int = 0

    def subgraphs(self) -> tuple[int, int]:
        return self.then_subgraph_index, self.else_subgraph_index

    def arguments(self, node: Node) -> list[Tensor]:
        return super().arguments(node)[1:]

    def results(self, node: Node, first: Graph, second: Graph) -> Sequence[Tensor]:
        _check_condition([node.input()])
        _check_alike(first.outputs, second.outputs, "its branches must give the same types and shapes")
        return first.outputs

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        branch = self.then_subgraph_index if arrays[0].item() else self.else_subgraph_index
        return _present(runner).call(branch, arrays[1 : 1 + len(self.arguments(node))])


@operator("WHILE")
class While(ControlFlow):
    cond_subgraph_index: int = 0
    body_subgraph_index: int = 0

    def subgraphs(self) -> tuple[int, int]:
        return self.cond_subgraph_index, self.body_subgraph_index

    def results(self, node: Node, first: Graph, second: Graph) -> Sequence[Tensor]:
        _check_condition(first.outputs)
        _check_alike(second.inputs, second.outputs, "its values must keep their types and shapes from turn to turn")
        return second.outputs

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        call, values = _present(runner).call, arrays[: len(node.outputs)]
        for _ in range(MAX_ITERATIONS + 1):
            if not call(self.cond_subgraph_index, values)[0].item():
                return values
            values = call(self.body_subgraph_index, values)
        raise ValueError(f"the loop passed the limit of {MAX_ITERATIONS:,} iterations")
