"""The kernels that make a bucket stand in for shorter lengths."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, i32, i64, maximum, minimum, u8
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.reduction.axes import Reduce
from litejit.delegate.cpu.kernels.reduction.normalization import Normalize
from litejit.delegate.cpu.kernels.rules import RULES, lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas.storage import shift, zero_point
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import QUANTIZED
from litejit.passes.masking import Counted, Mask

_PERIOD = 8  # bytes, after which a fill of any type repeats


@frozen
class MaskRows(Kernel):
    """Some rows of [outer, room, bytes], from a source of [outer, capacity, bytes].

    The fill is a line of memory that repeats one element. `flip` is 0x80 if the two differ in signedness.
    """

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, numbers, fill, flip = k.pointer(), k.pointer(), k.pointer(), k.pointer(), k.integer().to(u8)
        first_outer, end_outer, first, end, capacity, room, row, reach = (k.integer() for _ in range(8))
        size, moved = numbers.load(i32).to(i64).clamp(0, capacity), (numbers + 4).load(i32).to(i64).clamp(-reach, reach)
        with k.loop(end_outer, first_outer) as outer:
            start, stop = maximum(first - outer * room, 0), minimum(end - outer * room, room)
            low = moved.clamp(start, stop)
            high = (size + moved).clamp(low, stop)
            x = source + (outer * capacity + low - moved) * row
            with k.loop(3) as part:  # the fill before, the copy, and the fill after
                copies = part.equals(1)
                begin = copies.select(low, (part < 1).select(start, high))
                count = (copies.select(high, (part < 1).select(low, stop)) - begin) * row
                values, y = Ptr.at(copies.select(x.address, fill.address)), target + (outer * room + begin) * row
                wrap, change = copies.select(k.index(-1), _PERIOD - 1), copies.select(flip, 0)
                for lanes, applies in (isa.vector_size, count >= isa.vector_size), (1, count < isa.vector_size):
                    with k.when(applies), tiles(k, count, lanes) as index:
                        (y + index).store((values + (index & wrap)).load(u8, lanes) ^ change.splat(lanes))


class MaskStep(NodeStep):
    banded, label = True, "mask"

    def __init__(self, node: Node[Mask], context: Context) -> None:
        super().__init__(node)
        x, y, axis = node.input(), node.output, node.op.axis
        fill = np.full((LINE + _PERIOD) // y.dtype.itemsize, node.op.fill, y.dtype).view(np.uint8)
        self._fill = constant(fill ^ np.uint8(shift(y, context.stored(y)) & 0x80))
        self._flip = 0x80 * (context.stored(x) is not context.stored(y))
        self._capacity, self._room, self.rows = x.shape[axis], y.shape[axis], math.prod(y.shape[: axis + 1])
        self._row, self.cycles = y.nbytes // self.rows, y.nbytes / 32

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        node, room = self.node, self._room
        places = at(node.input()), at(node.output), at(node.input(1)) + 4 * node.op.place, self._fill
        span = rows.start // room, ceil_div(rows.stop, room), rows.start, rows.stop
        yield Call(MaskRows(), (*places, self._flip, *span, self._capacity, room, self._row, node.op.reach))

    def needs(self, tensor: Tensor, rows: range) -> range:
        def offset(row: int, further: int) -> int:
            outer, own = divmod(row, self._room)
            own = min(max(own + further, 0), self._capacity)
            return (outer * self._capacity + own) * self._row

        if tensor is not self.node.input():
            return range(tensor.nbytes)
        return range(offset(rows.start, -self.node.op.reach), offset(rows[-1], self.node.op.reach + 1))


def _mask_refusal(node: Node) -> str | None:
    dtype = node.input().dtype
    return None if dtype.kind in "biuf" else f"it works on {dtype}"


@lowers(Mask, refusal=_mask_refusal)
def _lower_mask(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [MaskStep(nodes[0], context)]


@frozen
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
        self.label, self.scratch = f"{step.label}, counted", step.scratch
        rescales = isinstance(whole.op, ops.Sum) and whole.op.is_quantized(whole) and x.dtype in QUANTIZED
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


def _counted_refusal(node: Node[Counted]) -> str | None:
    whole = node.op.whole(node)
    rescales_each = isinstance(whole.op, ops.ReduceProd) and whole.op.is_quantized(whole)
    return "its multiplier depends on its count" if rescales_each else RULES[type(whole.op)].refusal(whole)


@lowers(Counted, refusal=_counted_refusal)
def _lower_counted(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [CountedStep(nodes[0], context)]
