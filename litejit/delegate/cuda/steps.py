"""The terms in which operators are handed to the compiler: steps that make calls of kernels on tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from litejit import ops
from litejit.codegen.dsl import Type, f16, type_of
from litejit.codegen.dsl.gpu import Thread
from litejit.codegen.isa.ptx import PTX
from litejit.delegate.common import context
from litejit.delegate.common.buffers import Address
from litejit.delegate.common.rules import Rules
from litejit.delegate.cuda.program import Grid
from litejit.graph import Graph, Node, Tensor
from litejit.ops.dtypes import FLOAT32

THREADS = 128  # of a block, unless a kernel says otherwise


class Kernel(ABC):
    """A frozen dataclass whose fields are all that its code depends on, so that equal kernels compile once.

    Shapes are fields. It runs on `k.rows` rows at once: a constant serves all of them, and any other tensor holds one
    value after the other, in under 2 GiB. Its vectors must be aligned if each tensor starts on 16 bytes.
    """

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def tile(self) -> str:
        """In words, if it has a choice of them."""
        return ""

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @abstractmethod
    def emit(self, k: Thread) -> None:
        """Write the body. It takes its arguments with `k.pointer()`, in the order of its `Call`."""


class Within(NamedTuple):
    """A number of bytes into a tensor's first row."""

    tensor: Tensor
    offset: int


Argument = Tensor | Within | Address


class Call(NamedTuple):
    kernel: Kernel
    arguments: Sequence[Argument]


@dataclass(frozen=True, eq=False)
class Step:
    nodes: Sequence[Node]
    label: str
    calls: Callable[[int], Sequence[Call]]  # those that suit a number of rows
    macs: int = 0

    @classmethod
    def of(cls, nodes: Sequence[Node], label: str, *calls: Call) -> Step:
        """One whose calls suit any number of rows."""
        return cls(nodes, label, lambda rows: calls)


RULES = Rules[Step]()
lowers = RULES.lowers

_LAYERS = (ops.Convolution, ops.FullyConnected)
_CONVERTING = (*_LAYERS, ops.Elementwise, ops.Pool, ops.Sum)  # their kernels read and write floats of either width


class Context(context.Context):
    def __init__(self, graph: Graph, precision: str) -> None:
        super().__init__(graph, PTX, 1, precision)

    def is_halved(self, tensor: Tensor) -> bool:
        """At half precision, the floats that pass from a kernel to a layer are held as float16."""
        if self.precision != "half" or tensor.dtype != FLOAT32 or self.is_external(tensor):
            return False
        writer, readers = self.graph.producers.get(tensor), self.graph.consumers[tensor]
        convert = writer is not None and all(isinstance(node.op, _CONVERTING) for node in (writer, *readers))
        return convert and any(isinstance(node.op, _LAYERS) for node in readers)

    def stored(self, tensor: Tensor) -> Type:
        return f16 if self.is_halved(tensor) else type_of(tensor.dtype)
