"""MediaPipe's MaxPoolingWithArgmax2D and MaxUnpooling2D."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from litejit.codegen.dsl import Function, Var, f32, i32, maximum
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.reduction.pools import WindowArguments
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.ops.mediapipe import MaxPoolingWithArgmax2D, MaxUnpooling2D

_MOST_TAPS = 2**24  # up to which a float holds each place


@frozen
class ArgmaxPool(Kernel):
    lanes: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, maxima, places, bounds = (k.pointer() for _ in range(4))
        first_row, stop_row, channels = k.integer(), k.integer(), k.integer()
        down, across = WindowArguments(k), WindowArguments(k)
        with k.loop(stop_row, first_row) as row, k.loop(across.output) as column:
            image, line = row // down.output, row % down.output
            (top, height), (left, width) = down.inside(line), across.inside(column)
            corner = (line * down.stride - down.before) * across.kernel + column * across.stride - across.before
            with tiles(k, channels, self.lanes) as channel:
                best, found = (Var(k.constant(f32, start, self.lanes)) for start in (float(np.finfo("f4").min), 0))
                with k.loop(top + height, top) as y, k.loop(left + width, left) as x:
                    pixel = (image * down.size + y) * across.size + x
                    values = (source + (pixel * channels + channel) * 4).load(f32, self.lanes)
                    wins, place = values > best.value, (y * across.kernel + x - corner).to(i32).to(f32)
                    best.value = wins.select(values, best.value)
                    found.value = wins.select(values.like(place), found.value)
                offset = ((row * across.output + column) * channels + channel) * 4
                (maxima + offset).store(best.value.clamp(bounds.load(f32), (bounds + 4).load(f32)))
                (places + offset).store(found.value + 0.1)


class ArgmaxPoolStep(NodeStep):
    label = "pool with places"

    def __init__(self, node: Node[MaxPoolingWithArgmax2D], lanes: int) -> None:
        super().__init__(node)
        (batch, height, _, channels), (down, across) = node.output.shape, node.op.pool.windows(node)
        self._kernel, self._bounds = ArgmaxPool(lanes), constant(np.array(node.op.pool.bounds(node), np.float32))
        self._sizes = channels, *WindowArguments.arguments(down), *WindowArguments.arguments(across)
        self.rows, self.cycles = batch * height, node.output.size / lanes * (5 + 2 * down.kernel * across.kernel)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = map(at, (self.node.input(), *self.outputs))
        yield Call(self._kernel, (*places, self._bounds, rows.start, rows.stop, *self._sizes))


@frozen
class Unpool(Kernel):
    """For windows that tile the image."""

    lanes: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, places, target = k.pointer(), k.pointer(), k.pointer()
        rows, columns, channels, height, width = (k.integer() for _ in range(5))
        strays = Var(k.constant(i32, 0, self.lanes))
        with k.loop(rows) as row, k.loop(columns) as column, tiles(k, channels, self.lanes) as channel:
            offset = ((row * columns + column) * channels + channel) * 4
            values, place = (source + offset).load(f32, self.lanes), (places + offset).load(f32, self.lanes)
            inside = (place >= 0) & (place < (height * width).to(i32).to(f32))
            strays.value, taps = inside.select(strays.value, 1), inside.select(place, 0).to(i32)
            with k.loop(height) as y, k.loop(width) as x:
                pixel = ((row * height + y) * columns + column) * width + x
                (target + (pixel * channels + channel) * 4).store(
                    taps.equals((y * width + x).to(i32)).select(values, 0)
                )
        k.leave(strays.value.reduce(maximum))


class UnpoolStep(NodeStep):
    banded, label, failure = True, "unpool", "a place is outside its window"

    def __init__(self, node: Node[MaxUnpooling2D], lanes: int) -> None:
        super().__init__(node)
        batch, height, *sizes = node.input().shape
        self._kernel, self._sizes = Unpool(lanes), (*sizes, node.op.filter_height, node.op.filter_width)
        self.rows, self.cycles = batch * height, 2 * node.output.size / lanes

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self.node.input(0), self.node.input(1), self.node.output), rows, at)
        yield Call(self._kernel, (*places, len(rows), *self._sizes))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows)


def _refusal(node: Node) -> str | None:
    op = node.op
    if isinstance(op, MaxUnpooling2D) and (op.stride_h, op.stride_w) != (op.filter_height, op.filter_width):
        return "its windows do not tile the image"
    return "its window is too large" if op.filter_height * op.filter_width > _MOST_TAPS else None


@lowers(MaxPoolingWithArgmax2D, MaxUnpooling2D, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    lanes = min(context.isa.lanes, power_below(node.output.shape[-1]))
    return [UnpoolStep(node, lanes) if isinstance(node.op, MaxUnpooling2D) else ArgmaxPoolStep(node, lanes)]
