"""MAX_POOL_2D, AVERAGE_POOL_2D and L2_POOL_2D."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import cover, tiles
from litejit.delegate.cpu.kernels.reduction import reducers
from litejit.delegate.cpu.kernels.reduction.axes import ReduceStep
from litejit.delegate.cpu.kernels.reduction.reducers import Reducer
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Address, Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_TABLE
from litejit.ops.pooling import L2Pool2D
from litejit.ops.windows import Window

UNROLLED_TAPS = 9

RowBody = Callable[[Ptr, Vec, Ptr], None]  # takes the first input row of the window, their number, and the output row


class WindowArguments:
    """A `Window` among the kernel's arguments."""

    def __init__(self, k: Function) -> None:
        self.size, self.kernel, self.stride, self.before, self.output = (k.integer() for _ in range(5))

    @staticmethod
    def arguments(window: Window) -> tuple[int, ...]:
        return window.size, window.kernel, window.stride, window.before, window.output

    def inside(self, output: Vec) -> tuple[Vec, Vec]:
        """The first input that an output reads, and how many."""
        start = output * self.stride - self.before
        first = maximum(start, 0)
        return first, minimum(start + self.kernel, self.size) - first


@frozen
class Pool(Kernel):
    reducer: Reducer

    def emit(self, k: Function, isa: Isa) -> None:
        reducer, source, target = self.reducer, k.pointer(), k.pointer()
        parameters = reducer.parameters(k.pointer())
        first_row, stop_row, channels = k.integer(), k.integer(), k.integer()
        down, across = WindowArguments(k), WindowArguments(k)
        row_size = across.size * channels * reducer.source.size
        output_row_size = across.output * channels * reducer.target.size
        body = self.prepare(k, isa, parameters, across, channels, row_size)
        with k.loop(stop_row, first_row) as row:
            top, height = down.inside(row % down.output)
            body(source + (row // down.output * down.size + top) * row_size, height, target + row * output_row_size)

    @abstractmethod
    def prepare(
        self, k: Function, isa: Isa, parameters: list[Vec], across: WindowArguments, channels: Vec, row_size: Vec
    ) -> RowBody:
        """Take any arguments of its own, and give what computes one row of the output."""


@frozen
class DirectPool(Pool):
    """A small window, unrolled."""

    channels: int
    height: int
    width: int
    padded: bool  # taps outside the image then read the nearest value inside it, which suits only idempotent reducers

    def prepare(
        self, k: Function, isa: Isa, parameters: list[Vec], across: WindowArguments, channels: Vec, row_size: Vec
    ) -> RowBody:
        reducer, lanes, size = self.reducer, self.reducer.lanes(isa, self.channels), self.reducer.source.size
        block, empty = min(self.channels, 2 * lanes), k.constant(reducer.partial, reducer.identity, lanes)
        inverse_count = k.constant(reducer.real, 1 / (self.height * self.width))

        def taps(count: int, inside: Vec) -> list[int | Vec]:
            return [minimum(inside - 1, tap) if tap and self.padded else tap for tap in range(count)]

        def body(source: Ptr, height: Vec, target: Ptr) -> None:
            input_rows = [source + row_size * y for y in taps(self.height, height)]
            with k.loop(across.output) as column, tiles(k, self.channels, block) as channel:
                left, width = across.inside(column) if self.padded else (column * across.stride, across.kernel)
                offsets = [((left + x) * self.channels + channel) * size for x in taps(self.width, width)]
                result = target + (column * self.channels + channel) * reducer.target.size
                for start in cover(block, lanes):
                    values = (reducer.load(isa, row + at + start * size, lanes) for row in input_rows for at in offsets)
                    total = reduce(reducer.combine, values, empty).to(reducer.total)
                    (result + start * reducer.target.size).store(reducer.finish(isa, total, inverse_count, parameters))

        return body


@frozen
class SeparablePool(Pool):
    """Reduces the window's rows into one padded row in a buffer, and then slides the window along that.

    A row is one flat run of values whatever the channels, and at stride 1 so is the output. Its own arguments are the
    buffer; for each value of an output row, 1 / its window's width inside the image; and the count and length of that
    row's runs.
    """

    buffered: Type  # of the buffer's values
    blocks: tuple[int, int]  # values taken at once, in each of the two passes

    def prepare(
        self, k: Function, isa: Isa, parameters: list[Vec], across: WindowArguments, channels: Vec, row_size: Vec
    ) -> RowBody:
        reducer, size = self.reducer, self.buffered.size
        row_buffer, inverse_widths, runs, length = k.pointer(), k.pointer(), k.integer(), k.integer()
        lanes = isa.vector_size // size
        with k.loop(((across.output - 1) * across.stride + across.kernel) * channels, step=lanes) as at:
            (row_buffer + at * size).store(k.constant(self.buffered, reducer.identity, lanes))

        def body(source: Ptr, height: Vec, target: Ptr) -> None:
            inside = row_buffer + across.before * channels * size
            for at, total in self._pass(isa, source, reducer.source, across.size * channels, height, row_size, 0):
                (inside + at * size).store(total)
            inverse_count = inverse_height = 1 / height.to(reducer.real)
            with k.loop(runs) as run:
                window = row_buffer + run * across.stride * channels * size
                for at, total in self._pass(isa, window, self.buffered, length, across.kernel, channels * size, 1):
                    at += run * length
                    if not reducer.idempotent:
                        place = inverse_widths + at * reducer.real.size
                        inverse_count = place.load(reducer.real, len(total)) * inverse_height
                    result = target + at * reducer.target.size
                    result.store(reducer.finish(isa, total.to(reducer.total), inverse_count, parameters))

        return body

    def _pass(
        self, isa: Isa, source: Ptr, type: Type, length: Vec, taps: Vec, stride: Vec, number: int
    ) -> Iterator[tuple[Vec, Vec]]:
        """Each vector of a run, by its position, reduced with those that follow it at `stride`, in pass `number`."""
        k, block = source.k, self.blocks[number]
        lanes = self.reducer.lanes(isa, block)
        starts = cover(block, lanes)
        with tiles(k, length, block) as at:
            totals = [Var(k.constant(self.buffered, self.reducer.identity, lanes)) for _ in starts]
            with k.loop(taps) as tap:
                for start, total in zip(starts, totals, strict=True):
                    value = (source + at * type.size + tap * stride + start * type.size).load(type, lanes)
                    value = isa.convert(value, self.buffered)
                    total.value = self.reducer.combine(total.value, value if number else self.reducer.term(value))
            yield from ((at + start, total.value) for start, total in zip(starts, totals, strict=True))


class PoolStep(NodeStep):
    banded = True

    def __init__(self, node: Node, reducer: Reducer, parameters: Sequence[float], isa: Isa) -> None:
        super().__init__(node)
        self._parameters = constant(np.array(parameters, reducer.total.dtype))
        self._down, self._across = down, across = tuple(map(_trimmed, node.op.windows(node)))
        batch, _, _, channels = node.output.shape
        self.rows, taps = batch * down.output, down.kernel * across.kernel
        padded = down.padded or across.padded
        self._kernel: Pool
        self._own: tuple[Address | int, ...] = ()
        if taps <= UNROLLED_TAPS and across.stride > 1 and (reducer.idempotent or not padded):
            self._kernel = DirectPool(reducer, channels, down.kernel, across.kernel, padded)
        else:
            self._kernel, taps = self._separable(reducer, channels, isa), down.kernel * across.stride + across.kernel
        self.label = f"pool {type(reducer).__name__.lower()} {down.kernel}x{across.kernel}"
        self.cycles = node.output.size / reducer.lanes(isa, channels) * (taps + 3)

    def _separable(self, reducer: Reducer, channels: int, isa: Isa) -> SeparablePool:
        across = self._across
        runs, length = (1, across.output * channels) if across.stride == 1 else (across.output, channels)
        buffered = reducer.partial if self._down.kernel * across.kernel <= reducers.CHUNK else reducer.total
        self.scratch = (Tensor("row buffer", buffered.dtype, (across.before + across.size + across.after, channels)),)
        inverse_widths = np.zeros(1) if reducer.idempotent else np.repeat(1 / across.counts(), channels)
        self._own = constant(inverse_widths.astype(reducer.real.dtype)), runs, length
        blocks = reducer.block(isa, across.size * channels), reducer.block(isa, length)
        return SeparablePool(reducer, buffered, blocks)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = at(self.node.input()), at(self.outputs[0]), self._parameters
        sizes = (
            self.node.input().shape[3],
            *WindowArguments.arguments(self._down),
            *WindowArguments.arguments(self._across),
        )
        yield Call(self._kernel, (*places, rows.start, rows.stop, *sizes, *map(at, self.scratch), *self._own))

    def needs(self, tensor: Tensor, rows: range) -> range:
        down, row_size = self._down, tensor.nbytes // tensor.shape[0] // tensor.shape[1]

        def input_row(row: int, tap: int) -> int:
            image, y = divmod(row, down.output)
            return image * down.size + min(max(y * down.stride - down.before + tap, 0), down.size)

        return range(input_row(rows[0], 0) * row_size, input_row(rows[-1], down.kernel) * row_size)


def _trimmed(window: Window) -> Window:
    """Without the taps that fall outside the image for every output."""
    reach = (window.output - 1) * window.stride
    before, after = min(window.before, reach), min(window.after, reach)
    return window._replace(before=before, kernel=window.kernel - (window.before - before) - (window.after - after))


def _window_size(node: Node) -> int:
    return math.prod(min(window.kernel, window.size) for window in node.op.windows(node))


def _refusal(node: Node) -> str | None:
    if not isinstance(node.op, ops.MaxPool2D) and math.prod(node.output.shape[2:]) > MAX_TABLE:
        return "its rows are too long"
    dtype = node.input().dtype
    summed = isinstance(node.op, ops.AveragePool2D) and dtype.kind != "f"
    return "its sums may not fit in 32 bits" if summed and _window_size(node) << 8 * dtype.itemsize >= 2**31 else None


@lowers(ops.MaxPool2D, ops.AveragePool2D, L2Pool2D, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, y, (low, high) = node.input(), node.output, node.op.bounds(node)
    source, target = context.stored(x), context.stored(y)
    reducer: Reducer
    if isinstance(node.op, ops.MaxPool2D):
        reducer, parameters = reducers.Extreme(source, target, True), [low + shift(x, source), high + shift(x, source)]
    elif isinstance(node.op, L2Pool2D):
        reducer, parameters = reducers.RootMeanSquare(source, target), [low, high]
    else:
        reducer = reducers.Average.of(source, target, _window_size(node))
        parameters = [low, high, shift(x, source), shift(y, target)]
    if y.shape[1:3] != (1, 1):
        return [PoolStep(node, reducer, parameters, context.isa)]
    height, width = (_trimmed(window).kernel for window in node.op.windows(node))
    return [ReduceStep(node, (x.shape[0], height, width, x.shape[3]), (1, 2), reducer, parameters, context.isa)]
