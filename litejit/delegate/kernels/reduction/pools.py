"""MAX_POOL_2D and AVERAGE_POOL_2D."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from litejit import ops
from litejit.delegate.context import Context, constant, shift
from litejit.delegate.dsl import Function, Ptr, Vec, maximum, minimum
from litejit.delegate.isa import Isa
from litejit.delegate.kernels.loops import cover, tiles
from litejit.delegate.kernels.reduction import folds
from litejit.delegate.kernels.reduction.axes import ReduceStep
from litejit.delegate.kernels.reduction.folds import Fold
from litejit.delegate.kernels.rules import lowers
from litejit.delegate.plan import Call, Kernel, Locator, Step
from litejit.graph import Node, Tensor
from litejit.ops.windows import Window

UNROLLED_TAPS = 9


class _Slide:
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


@dataclass(frozen=True)
class Pool(Kernel):
    fold: Fold
    channels: int
    taps: tuple[int, int] | None  # the height and width of a window that is unrolled
    padded: bool  # unrolled taps outside the image then meet the nearest value inside again

    def emit(self, k: Function, isa: Isa) -> None:
        fold, source, target = self.fold, k.pointer(), k.pointer()
        parameters, first_row, stop_row = fold.parameters(k.pointer()), k.integer(), k.integer()
        down, across = _Slide(k), _Slide(k)
        lanes = fold.lanes(isa, self.channels)
        block = min(self.channels, 2 * lanes) if self.taps else fold.block(isa, self.channels)
        starts, pixel = cover(block, lanes), self.channels * fold.source.size
        with k.loop(stop_row, first_row) as row:
            top, height = down.inside(row % down.output)
            pitch = across.size * pixel
            line = source + (row // down.output * down.size + top) * pitch
            with k.loop(across.output) as column:
                left, width = across.inside(column) if self.padded else (column * across.stride, across.kernel)
                corner = line + left * pixel
                result = target + (row * across.output + column) * (self.channels * fold.target.size)
                with tiles(k, self.channels, block) as channel:
                    window = corner + channel * fold.source.size, height, width, pitch
                    for start, total in zip(starts, self._totals(isa, lanes, starts, *window), strict=True):
                        place = result + channel * fold.target.size + start * fold.target.size
                        place.store(fold.finish(isa, total, height * width, parameters))

    def _totals(
        self, isa: Isa, lanes: int, starts: Sequence[int], corner: Ptr, height: Vec, width: Vec, pitch: Vec
    ) -> list[Vec]:
        k, fold, size = corner.k, self.fold, self.fold.source.size

        def lifted(line: Ptr, x: int | Vec) -> list[Vec]:
            place = line + x * (self.channels * size)
            return [fold.lift(isa, place + start * size, lanes, k.index(x)) for start in starts]

        def taps(count: int, inside: Vec) -> list[int | Vec]:
            return [minimum(inside - 1, tap) if tap and self.padded else tap for tap in range(count)]

        if self.taps:
            columns = taps(self.taps[1], width)
            values = [lifted(corner + pitch * y, x) for y in taps(self.taps[0], height) for x in columns]
            empty = k.constant(fold.partial, fold.identity, lanes)
            return [reduce(fold.combine, vectors, empty).to(fold.total) for vectors in zip(*values, strict=True)]
        totals = fold.start(k, lanes, len(starts))
        with k.loop(height) as y:
            fold.accumulate(k, totals, width, lambda x: lifted(corner + y * pitch, x))
        return [total.value for total in totals]


class PoolStep(Step):
    banded = True

    def __init__(self, node: Node, fold: Fold, parameters: Sequence[float], isa: Isa) -> None:
        self._source, self.nodes, self.inputs, self.outputs = node.input(), (node,), tuple(node.operands), node.outputs
        self._parameters = constant(np.array(parameters, fold.total.dtype))
        self._down, self._across = down, across = node.op.windows(node)
        batch, _, _, channels = node.output.shape
        padded = any(window.before or window.after for window in (down, across))
        unrolled = down.kernel * across.kernel <= UNROLLED_TAPS and (fold.idempotent or not padded)
        self._kernel = Pool(fold, channels, (down.kernel, across.kernel) if unrolled else None, padded or not unrolled)
        self.rows = batch * down.output
        self.label = f"pool {type(fold).__name__.lower()} {down.kernel}x{across.kernel}"
        self.cycles = node.output.size / fold.lanes(isa, channels) * (_window_size(node) + 3)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = at(self._source), at(self.outputs[0]), self._parameters
        windows = *_Slide.arguments(self._down), *_Slide.arguments(self._across)
        yield Call(self._kernel, (*places, rows.start, rows.stop, *windows))

    def needs(self, tensor: Tensor, rows: range) -> range:
        down, pitch = self._down, tensor.nbytes // tensor.shape[0] // tensor.shape[1]

        def line(row: int, tap: int) -> int:
            image, y = divmod(row, down.output)
            return image * down.size + min(max(y * down.stride - down.before + tap, 0), down.size)

        return range(line(rows[0], 0) * pitch, line(rows[-1], down.kernel) * pitch)


def _window_size(node: Node) -> int:
    down, across = node.op.windows(node)
    return min(down.kernel, down.size) * min(across.kernel, across.size)


def _overflows(node: Node) -> str | None:
    dtype = node.input().dtype
    summed = isinstance(node.op, ops.AveragePool2D) and dtype.kind != "f"
    return "its sums may not fit in 32 bits" if summed and _window_size(node) << 8 * dtype.itemsize >= 2**31 else None


@lowers(ops.MaxPool2D, ops.AveragePool2D, refusal=_overflows)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    x, y, (low, high) = node.input(), node.output, node.op.bounds(node)
    source, target = context.stored(x), context.stored(y)
    fold: Fold
    if isinstance(node.op, ops.MaxPool2D):
        fold, parameters = folds.Extreme(source, target, True), [low + shift(x, source), high + shift(x, source)]
    else:
        fold, parameters = folds.Average(source, target), [low, high, shift(x, source), shift(y, target)]
    if y.shape[1:3] != (1, 1):
        return [PoolStep(node, fold, parameters, context.isa)]
    height, width = (min(window.kernel - window.before, window.size) for window in node.op.windows(node))
    return [ReduceStep(node, (x.shape[0], height, width, x.shape[3]), (1, 2), fold, parameters, context.isa)]
