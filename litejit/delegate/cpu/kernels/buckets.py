"""The kernels that make a bucket stand in for shorter lengths, and the sizes that decide how floats are rounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Vec, i32, i64, maximum, minimum, u8, u16
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution import winograd
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.reduction.axes import Reduce, ReduceStep
from litejit.delegate.cpu.kernels.reduction.normalization import Normalize, lanes_for
from litejit.delegate.cpu.kernels.rules import RULES, lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.cpu.storage import shift, zero_point
from litejit.graph import Graph, Node, Tensor
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import FLOATS, QUANTIZED
from litejit.ops.normalization import Normalization
from litejit.passes.masking import Counted, Mask
from litejit.passes.regions import reorderable

_WORDS = {word.size: word for word in (u8, u16, i32, i64)}


@dataclass(frozen=True)
class MaskRows(Kernel):
    """Some rows of [outer, room, inner], from a source of [outer, capacity, inner]. It moves words, not numbers."""

    word: Type
    flips: bool  # the two tensors are stored with different signedness

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, numbers, fill = k.pointer(), k.pointer(), k.pointer(), k.pointer().load(self.word)
        first_outer, end_outer, first, end, capacity, room, inner, reach = (k.integer() for _ in range(8))
        size, moved = numbers.load(i32).to(i64).clamp(0, capacity), (numbers + 4).load(i32).to(i64).clamp(-reach, reach)
        stride = inner * self.word.size

        def write(start: Ptr, rows: Vec, values: Callable[[Vec, int], Vec]) -> None:
            count, lanes = rows * inner, isa.vector_size // self.word.size
            with k.when(count >= lanes), tiles(k, count, lanes) as index:
                (start + index * self.word.size).store(values(index, lanes))
            with k.when(count < lanes), k.loop(count) as index:
                (start + index * self.word.size).store(values(index, 1))

        with k.loop(end_outer, first_outer) as outer:
            start, stop = maximum(first - outer * room, 0), minimum(end - outer * room, room)
            low = moved.clamp(start, stop)
            high = (size + moved).clamp(low, stop)
            x, y = source + (outer * capacity + low - moved) * stride, target + outer * room * stride

            def copied(index: Vec, lanes: int) -> Vec:
                values = (x + index * self.word.size).load(self.word, lanes)
                return values ^ 0x80 if self.flips else values

            write(y + start * stride, low - start, lambda _, lanes: fill.splat(lanes))
            write(y + low * stride, high - low, copied)
            write(y + high * stride, stop - high, lambda _, lanes: fill.splat(lanes))


class MaskStep(NodeStep):
    banded, label = True, "mask"

    def __init__(self, node: Node[Mask], context: Context) -> None:
        super().__init__(node)
        x, y, axis = node.input(), node.output, node.op.axis
        self._kernel = MaskRows(_WORDS[y.dtype.itemsize], context.stored(x) is not context.stored(y))
        self._fill = constant(np.array(node.op.fill + shift(y, context.stored(y)), context.stored(y).dtype))
        self._capacity, self._room, self._inner = x.shape[axis], y.shape[axis], math.prod(y.shape[axis + 1 :])
        self.rows, self.cycles = y.size // self._inner, y.nbytes / 32

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        node, room = self.node, self._room
        places = at(node.input()), at(node.output), at(node.input(1)) + 4 * node.op.place, self._fill
        span = rows.start // room, ceil_div(rows.stop, room), rows.start, rows.stop
        yield Call(self._kernel, (*places, *span, self._capacity, room, self._inner, node.op.reach))

    def needs(self, tensor: Tensor, rows: range) -> range:
        def offset(row: int, further: int) -> int:
            outer, own = divmod(row, self._room)
            own = min(max(own + further, 0), self._capacity)
            return (outer * self._capacity + own) * self._inner * tensor.dtype.itemsize

        if tensor is not self.node.input():
            return range(tensor.nbytes)
        return range(offset(rows.start, -self.node.op.reach), offset(rows[-1], self.node.op.reach + 1))


def _mask_refusal(node: Node) -> str | None:
    dtype = node.input().dtype
    return None if dtype.kind in "biuf" and dtype.itemsize in _WORDS else f"it works on {dtype}"


@lowers(Mask, refusal=_mask_refusal)
def _lower_mask(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [MaskStep(nodes[0], context)]


@dataclass(frozen=True)
class WithCount(Kernel):
    """Runs `kernel` with a count from memory, whose address follows the kernel's own arguments.

    With `rescales`, the count is followed by a multiplier, and the address by the input's zero point. They go into the
    parameters of a `RescaledSum`, which are the third argument.
    """

    kernel: Kernel
    arguments: int
    places: tuple[int, ...]  # of the count among them; what they hold is its greatest value
    least: int
    rescales: bool

    def emit(self, k: Function, isa: Isa) -> None:
        given = k.parameters[0]
        words, numbers = [(given + 8 * at).load(i64) for at in range(self.arguments)], given + 8 * self.arguments
        count = numbers.pointer().load(i32).to(i64).clamp(self.least, words[self.places[0]])
        if self.rescales:
            offset, parameters = (-count * (numbers + 8).load(i64)).to(i32), k.stack(16)
            multiplier = ((numbers.pointer() + at).load(i32) for at in (4, 8))
            for at, value in enumerate([offset, *multiplier, (Ptr.at(words[2]) + 12).load(i32)]):
                (parameters + 4 * at).store(value)
            words[2] = parameters.address
        current = k.parameters[0] = k.stack(8 * self.arguments)
        for at, word in enumerate(words):
            (current + 8 * at).store(count if at in self.places else word)
        self.kernel.emit(k, isa)
        k.parameters[0] = given


class CountedStep(NodeStep):
    """The step that combines all the values, with its calls changed."""

    def __init__(self, node: Node[Counted], context: Context) -> None:
        super().__init__(node)
        whole, x = node.op.whole(node), node.input()
        (self._step,) = (step,) = RULES[type(whole.op)].lower([whole], context)
        self.banded, self.rows, self.columns, self.cycles = step.banded, step.rows, step.columns, step.cycles
        self.label = f"{step.label}, counted"
        rescales = isinstance(step, ReduceStep) and x.dtype in QUANTIZED
        self._zero = (zero_point(x, context.stored(x)),) if rescales else ()

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        numbers = at(self.inputs[-1]) + 4 * self.node.op.place
        for kernel, arguments, *_ in self._step.calls(rows, columns, at):
            assert isinstance(kernel, Reduce | Normalize)
            places = tuple(place % len(arguments) for place in kernel.count_arguments)
            counted = WithCount(kernel, len(arguments), places, kernel.least_count, bool(self._zero))
            yield Call(counted, (*arguments, numbers, *self._zero))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self._step.needs(tensor, rows) if tensor is self.node.input() else range(tensor.nbytes)


@lowers(Counted, refusal=lambda node: RULES[type(node.op.inner)].refusal(node.op.whole(node)))
def _lower_counted(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [CountedStep(nodes[0], context)]


def rounding(isa: Isa, graph: Graph, node: Node) -> Callable[[Node], Hashable] | None:
    """See `Backend.rounding`. A kernel that groups a sum of floats according to a size must be listed here.

    A counted kernel also needs a count that fills its vectors, whatever its type.
    """
    op, floats = node.op, node.output.dtype in FLOATS
    if isinstance(op, Normalization):
        return lambda node: lanes_for(node, isa)
    if isinstance(op, ops.Sum | ops.ReduceProd):
        if floats and node in reorderable(graph):
            return _never_alike
        return partial(_grouping, Context(Graph((), (), ()), isa))
    if floats and isinstance(op, ops.Conv2D) and min(node.input(1).shape[1:3]) > 1:
        if winograd.pays(ConvLayer.of(node), isa) and _feeds_depthwise(graph, node):
            return _never_alike
        return lambda node: winograd.pays(ConvLayer.of(node), isa)
    return None


def _grouping(context: Context, node: Node) -> Hashable:
    (step,) = RULES[type(node.op)].lower([node], context)
    assert isinstance(step, ReduceStep)
    return step.grouping


def _never_alike(node: Node) -> Hashable:
    return object()


def _feeds_depthwise(graph: Graph, node: Node) -> bool:
    """Such a layer may be fused with the next, which rules out Winograd's method, unless a mask comes between them."""
    while len(readers := set(graph.consumers[node.output])) == 1:
        (node,) = readers
        if isinstance(node.op, ops.Weighted) or not node.outputs:
            return isinstance(node.op, ops.Convolution) and ConvLayer.of(node).runs_depthwise
    return False
