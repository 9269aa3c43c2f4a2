"""Nodes, graphs and the module that holds a file's graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, TypeVar

from litejit.graph.tensor import Tensor


class Operation:
    """What a node does. `litejit.ops` defines one subclass per operator, whose fields are its options."""

    name: ClassVar[str]


Op = TypeVar("Op", bound=Operation, covariant=True)


class Extent(NamedTuple):
    """Along `axis`, only the first `lengths[place]` positions of a node's output matter."""

    axis: int
    lengths: Tensor  # an input of the graph, of int32
    place: int


@dataclass(frozen=True, eq=False)
class Node(Generic[Op]):
    """One operator applied to tensors."""

    op: Op
    inputs: tuple[Tensor | None, ...]  # None stands for an optional input that is left out
    outputs: tuple[Tensor, ...]
    index: int = -1  # its place among the file's operators
    intermediates: tuple[Tensor, ...] = ()  # hold no data, only the quantization of an operator's inner values
    absorbed: tuple[Node, ...] = ()  # the nodes that a rewrite folded into this one
    composites: tuple[Node, ...] = ()  # the STABLEHLO_COMPOSITE nodes that it was inlined from, outermost first
    subgraphs: tuple[Graph, ...] = ()  # those that an IF or a WHILE runs, once specialized for its inputs
    extent: Extent | None = None  # in a bucket's graph; a back end may ignore it

    def input(self, position: int = 0) -> Tensor:
        """An input that must be there."""
        tensor = self.optional(position)
        if tensor is None:
            raise ValueError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def operands(self) -> list[Tensor]:
        """The inputs whose values are known only at run time."""
        return [tensor for tensor in self.inputs if tensor is not None and not tensor.constant]

    def __str__(self) -> str:
        return f"node {self.index} ({self.op.name})"


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    tensors: tuple[Tensor, ...] = ()  # the file's table, where `tensors[i].index == i`; passes may leave it empty
    name: str = ""
    cut: Cut | None = None  # what comes after these nodes, if a shape depends on values; `outputs` then feed it
    trace: tuple[Node, ...] = ()  # from `specialize`: the nodes, and among them those that it folded from shapes

    @cached_property
    def producers(self) -> Mapping[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}

    @cached_property
    def consumers(self) -> Mapping[Tensor, list[Node]]:
        """The nodes that read each tensor, once per use; an empty list for a tensor that none reads."""
        found: dict[Tensor, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in node.inputs:
                if tensor is not None:
                    found[tensor].append(node)
        return found

    def find(self, key: int | str) -> Tensor:
        """A tensor by its index in the file, or by its name."""
        if isinstance(key, str):
            found = [tensor for tensor in self.tensors if tensor.name == key]
            if len(found) != 1:
                raise ValueError(f"{len(found) or 'no'} tensors are named {key!r}; give an index instead")
            return found[0]
        if not 0 <= key < len(self.tensors):
            raise ValueError(f"there is no tensor {key}; the indices go from 0 to {len(self.tensors) - 1}")
        return self.tensors[key]


@dataclass(frozen=True, eq=False)
class Cut:
    """The part of a specialized graph that cannot be planned until the nodes before it have run."""

    # The nodes whose output shapes depend on values. Its inputs are the outputs of the nodes before, then variables.
    sizing: Graph
    rest: Graph  # takes the outputs of `sizing` and gives those of the whole graph; it is not specialized
    updates: tuple[Tensor, ...] = ()  # the variables that either may write to


@dataclass(frozen=True)
class Signature:
    """A named entry point: a graph, and names for its inputs and outputs as tensor indices."""

    graph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Module:
    """All that one .tflite file holds. The first graph is the main one."""

    graphs: tuple[Graph, ...]
    signatures: Mapping[str, Signature] = field(default_factory=dict)
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    attachments: bytes = b""  # the zip archive of label files that may follow the flatbuffer
    description: str = ""

    @property
    def main(self) -> Graph:
        return self.graphs[0]
