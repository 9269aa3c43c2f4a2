"""The terms in which operators are handed to the scheduler: steps that make calls of kernels on buffers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

from litejit.codegen.dsl import Function, Sizes, Type
from litejit.codegen.isa import Isa
from litejit.delegate.common.buffers import Address
from litejit.delegate.common.buffers import Buffer as Buffer
from litejit.delegate.common.buffers import constant as constant
from litejit.delegate.common.context import Context
from litejit.graph import Node, Tensor


class Kernel(ABC):
    """A frozen dataclass whose fields are all that its code depends on, so that equal kernels compile once.

    Channels, depths, windows and row widths are fields. Whatever follows from the batch, the number of rows or the
    values of scales and weights is an argument or a constant in memory.
    """

    @abstractmethod
    def emit(self, k: Function, isa: Isa) -> None:
        """Write the body. It takes its arguments with `k.pointer()` and `k.integer()`, in the order of its `Call`.

        A kernel that meets a bad run-time index stays inside its buffers and reports it with `k.leave(1)`.
        """

    def generalized(self, size: Sizes, isa: Isa) -> Kernel:
        """One that takes the same arguments and gives the same results, with symbolic sizes in place of its own."""
        return self


class Stream(NamedTuple):
    """The weights that a call reads, and how many times it can prefetch.

    A call with slots gets two more arguments, before its own: the address to prefetch, and how far to move it on at
    each slot.
    """

    weights: Address
    size: int
    slots: int = 0
    lines: int = 1  # that each slot fetches
    spare: tuple[Address, int] | None = None  # bytes of a large tensor to prefetch, if no weights need it
    lead: int = 0  # bytes that it reads in one burst and then uses again, which prefetches must stay ahead by


class Clip(NamedTuple):
    """Of the items that a call counts, only the first `length * each - before` matter. See `Node.extent`."""

    length: Address  # of an int32
    argument: int  # the count's place, from the end
    each: int
    before: int
    least: int  # the lowest count that the kernel takes


class Call(NamedTuple):
    kernel: Kernel
    arguments: tuple[Address | int, ...]
    stream: Stream | None = None
    clip: Clip | None = None


Locator = Callable[[Tensor], Address]  # where a tensor's first byte is, or would be if all of it were there


class Step(ABC):
    """The work of one or more fused nodes, as a grid of `rows` by `columns` whose parts may run in any order.

    The scheduler deals rows or columns to threads. It may also run neighbouring steps together in bands of rows, so
    that the tensors between them stay in cache, if they give their `needs` and are `banded`.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]  # what it reads, constants aside
    outputs: tuple[Tensor, ...]  # what it writes, with any temporary tensor and any variable that it updates
    scratch: tuple[Tensor, ...] = ()  # working memory of which each thread has its own, for the length of a call
    label: str  # the kernel and its schedule, for people
    failure: str = "an index is out of range"  # what it means if one of its kernels leaves with 1
    cycles: float  # a rough cost of the whole step on one core
    macs: int = 0
    weight_size: int = 0  # bytes of constants that every row reads, and that columns divide
    rows: int = 1
    columns: int = 1
    banded: bool = False  # it has one output, and row r writes exactly the r-th of `rows` equal parts of its bytes
    least_rows: int = 1  # calls for fewer rows than this are inefficient
    # Multiples at which its rows are best cut. At the first, tasks need the least of earlier steps.
    units: tuple[int, ...] = (1,)
    clips: bool = False  # its calls may have a `Clip`
    copies: tuple[Tensor, Tensor] | None = None  # a source and a target, if all it does is copy the one to the other
    converts: Type | None = None  # if all it does is store its one input, element for element, as this type
    extremes: Tensor | None = None  # an output with two floats for each image, which must start as zeros
    in_place: bool = False  # it is expected to leave most of its output as it finds it, so threads would gain nothing

    @abstractmethod
    def calls(self, rows: range, columns: range, at: Locator) -> Iterable[Call]:
        """The calls that compute this part of the grid, which is never empty."""

    def storing(self, tensor: Tensor, type: Type, context: Context) -> Step | None:
        """The same step with its one output converted to another type, in that tensor, if it can do so for nothing."""
        return None

    def find_extremes(self, images: int) -> Tensor | None:
        """Have it also find the `extremes` of so many equal parts of its float output, if it can for little."""
        return None

    @property
    def likely_kernel(self) -> Kernel | None:
        """One that nearly any of its calls will have, which can therefore be compiled before they are known."""
        return None

    @property
    def traffic(self) -> int:
        """The bytes of tensors that it reads and writes."""
        return sum(tensor.nbytes for tensor in (*self.inputs, *self.outputs))

    def cost(self, rows: range) -> float:
        """The `cycles` of these rows alone."""
        return self.cycles * len(rows) / self.rows

    def channels_read(self, columns: range) -> range | None:
        """If these columns read only some channels of its first input, which."""
        return None

    def columns_writing(self, channels: range) -> range:
        """Columns whose calls leave these channels of its output complete, for a step that reads no others."""
        return range(self.columns)

    def needs(self, tensor: Tensor, rows: range) -> range:
        """The bytes of an input's extent that these rows read. Both ends may only grow as the rows move on."""
        return range(tensor.nbytes)

    def part(self, tensor: Tensor, rows: range) -> range:
        """The bytes of these rows in a tensor that has an equal part for each row."""
        size = tensor.nbytes // self.rows
        return range(rows.start * size, rows.stop * size)

    def starts(self, tensors: Iterable[Tensor], rows: range, at: Locator) -> list[Address]:
        """Where each tensor's `part` begins."""
        return [at(tensor) + self.part(tensor, rows).start for tensor in tensors]


class NodeStep(Step):
    """All the work of one node."""

    def __init__(self, node: Node) -> None:
        self.node, self.nodes = node, (node,)
        self.inputs, self.outputs = tuple(node.operands), node.outputs


class OneCall(NodeStep):
    """A node that is one call, which threads do not share. A tensor among the arguments stands for its address."""

    def __init__(
        self,
        node: Node,
        label: str,
        kernel: Kernel,
        arguments: Iterable[Tensor | Address | int],
        cycles: float,
        scratch: tuple[Tensor, ...] = (),
    ) -> None:
        super().__init__(node)
        self.label, self.cycles, self.scratch = label, cycles, scratch
        self.outputs += tuple(node.op.updates(node))
        self._kernel, self._arguments = kernel, tuple(arguments)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterable[Call]:
        yield Call(self._kernel, tuple(at(x) if isinstance(x, Tensor) else x for x in self._arguments))
