"""Resource variables and control flow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import Graph, Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.base import MANY, Arrays, Operator, Runner, operator
from litejit.ops.checks import check_same_type, check_type, require
from litejit.ops.dtypes import BOOL, VALUES

MAX_ITERATIONS = 1_000_000


def too_many_turns() -> ValueError:
    return ValueError(f"the loop passed the limit of {MAX_ITERATIONS:,} iterations")


def is_resource(tensor: Tensor | None) -> bool:
    """Whether this is a resource variable of a specialized graph. These are shared, and so in no graph's table."""
    return tensor is not None and tensor.variable and tensor.index < 0


@frozen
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
    types = VALUES
    pure = False
    packs = True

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
    types = VALUES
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


@frozen
class ControlFlow(Operator):
    """Runs other graphs of the module. `specialize` appends the resource variables that those use to the inputs."""

    types = VALUES
    arity = (1, MANY)
    pure = False
    packs = True
    sizes_itself = True

    def subgraphs(self) -> tuple[int, int]:
        raise NotImplementedError

    def stateful(self, node: Node) -> bool:
        inside = (inner.op.stateful(inner) for graph in node.subgraphs for inner in graph.nodes)
        return not node.subgraphs or any(x.variable for x in node.operands) or any(inside)

    def updates(self, node: Node) -> list[Tensor]:
        if not node.subgraphs:
            return [x for x in node.operands if is_resource(x)]
        return [x for graph in node.subgraphs for inner in graph.nodes for x in inner.op.updates(inner)]

    def arguments(self, node: Node) -> list[Tensor]:
        """The inputs that go to the subgraphs."""
        return [node.input(position) for position, tensor in enumerate(node.inputs) if not is_resource(tensor)]

    def invariants(self, node: Node, first: Graph, second: Graph) -> set[int]:
        """The positions of the arguments that its graphs get as they are, each time that they run."""
        return set(range(len(self.arguments(node))))

    def results(self, node: Node, first: Graph, second: Graph) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Check the condition, and give the two lists of tensors that the node's outputs may be like.

        Where they have the same shapes, the node is steady: those are the shapes of its outputs, whatever the values.
        """
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        return [tensor.shape for tensor in node.outputs]


def _check_condition(tensors: Sequence[Tensor]) -> None:
    require(len(tensors) == 1 and tensors[0].size == 1, "its condition must be a single value")
    check_type(tensors[0], [BOOL])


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

    def results(self, node: Node, first: Graph, second: Graph) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        _check_condition([node.input()])
        return first.outputs, second.outputs

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        branch = self.then_subgraph_index if arrays[0].item() else self.else_subgraph_index
        return _present(runner).call(branch, arrays[1 : 1 + len(self.arguments(node))])


@operator("WHILE")
class While(ControlFlow):
    cond_subgraph_index: int = 0
    body_subgraph_index: int = 0

    def subgraphs(self) -> tuple[int, int]:
        return self.cond_subgraph_index, self.body_subgraph_index

    def invariants(self, node: Node, first: Graph, second: Graph) -> set[int]:
        return {at for at, (x, y) in enumerate(zip(second.inputs, second.outputs, strict=False)) if x is y}

    def results(self, node: Node, first: Graph, second: Graph) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        _check_condition(first.outputs)
        return second.inputs, second.outputs

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        call, values, changed = _present(runner).call, arrays[: len(node.outputs)], False
        for _ in range(MAX_ITERATIONS + 1):
            (going,) = call(self.cond_subgraph_index, values, changed)
            require(going.size == 1, "its condition must be a single value")
            if not going.item():
                return values
            before, values = values, call(self.body_subgraph_index, values, changed)
            changed = [x.shape for x in before] != [x.shape for x in values]
        raise too_many_turns()
