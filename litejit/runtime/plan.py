"""A plan: one graph at known shapes, as compiled partitions and reference nodes in running order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from litejit.delegate.cpu.executable import Executable
from litejit.delegate.cpu.program import Program
from litejit.graph import Graph, Node, Shape, Tensor


class Request(NamedTuple):
    """What a plan computes."""

    graph: int = 0
    shapes: tuple[Shape, ...] | None = None  # of the inputs, if they are not the file's
    outputs: tuple[int, ...] | None = None  # indices of the tensors to give, if they are not the graph's outputs
    batch: int = 1  # rows to widen the graph to, once it has been specialized for one


class Target(NamedTuple):
    """What a plan is compiled for."""

    isa: str
    threads: int
    precision: str


@dataclass(frozen=True, eq=False)
class Compiled:
    """A partition that the delegate runs in one native call."""

    executable: Executable
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def program(self) -> Program:
        return self.executable.program


@dataclass(frozen=True, eq=False)
class Reference:
    """A node that runs on its NumPy reference."""

    node: Node
    reason: str

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.node.operands)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.node.outputs


Stage = Compiled | Reference


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    stages: tuple[Stage, ...]
    declared: Graph  # the inputs and outputs as the file has them, with no nodes

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """Those that enter or leave the plan or one of its stages."""
        parts: tuple[Plan | Stage, ...] = (self, *self.stages)
        return tuple(dict.fromkeys(tensor for part in parts for tensor in (*part.inputs, *part.outputs)))

    @property
    def self_contained(self) -> bool:
        """Whether it runs with nothing more from the model's file."""
        return all(isinstance(stage, Compiled) for stage in self.stages) and not any(y.constant for y in self.outputs)

    @property
    def compiled(self) -> list[Compiled]:
        return [stage for stage in self.stages if isinstance(stage, Compiled)]

    @property
    def native(self) -> Compiled | None:
        """The only stage, if one native call takes the inputs to the outputs and keeps no state."""
        if len(self.stages) != 1 or not isinstance(stage := self.stages[0], Compiled):
            return None
        whole = set(stage.inputs) <= set(self.inputs) and set(stage.outputs) == set(self.outputs)
        distinct = len({*self.inputs, *self.outputs}) == len(self.inputs) + len(self.outputs)
        return stage if whole and distinct and not any(tensor.variable for tensor in stage.inputs) else None
