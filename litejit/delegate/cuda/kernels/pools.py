"""MAX_POOL_2D, AVERAGE_POOL_2D and L2_POOL_2D. A thread takes a few channels of one output pixel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from litejit import ops
from litejit.codegen.dsl import Type, Var, Vec, f32, i32, maximum, u32
from litejit.codegen.dsl.gpu import Thread
from litejit.codegen.isa.ptx import PTX
from litejit.delegate.cuda.kernels.epilogue import Epilogue, Sink, absorbs
from litejit.delegate.cuda.kernels.indexing import all_of, unravel, vector_lanes
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Call, Context, Kernel, Step, lowers
from litejit.delegate.formulas import maths
from litejit.graph import Node, Operation
from litejit.ops import Window
from litejit.ops.dtypes import FLOAT32, QUANTIZED

_MOST_UNROLLED = 5  # taps along an axis


@dataclass(frozen=True)
class Pool(Kernel):
    kind: type[Operation]
    type: Type
    images: int
    rows: Window
    columns: Window
    channels: int
    neutral: float
    bounds: tuple[float, float]
    epilogue: Epilogue

    @property
    def lanes(self) -> int:
        return vector_lanes(self.type, self.channels, most=4)

    @property
    def grid(self) -> Grid:
        return Grid(self.images * self.rows.output * self.columns.output * self.channels // self.lanes, self.threads)

    def emit(self, k: Thread) -> None:
        source, sink, target = k.pointer(), Sink(k, self.epilogue), k.pointer(written=True)
        rows, columns, working = self.rows, self.columns, f32 if self.type.floating else i32
        with k.when(k.place < k.rows * self.grid.items):
            image, row, column, vector = unravel(k.place, rows.output, columns.output, self.channels // self.lanes)
            top, left = row * rows.stride - rows.before, column * columns.stride - columns.before
            total = Var(k.constant(working, self.neutral, self.lanes))
            for y, in_rows in _taps(k, rows, top):
                for x, in_columns in _taps(k, columns, left):
                    index = ((image * rows.size + y) * columns.size + x) * self.channels + vector * self.lanes
                    padding = k.constant(self.type, self.neutral, self.lanes)
                    value = k.load_if(all_of([in_rows, in_columns]), source + index * self.type.size, padding)
                    total.value = self._combine(total.value, PTX.convert(value, working))
            (y0, y1), (x0, x1) = _clipped(rows, top), _clipped(columns, left)
            result = maths.clamp(self._finish(total.value, ((y1 - y0) * (x1 - x0)).splat(self.lanes)), *self.bounds)
            sink.store(target, k.place * self.lanes, result if self.type.floating else result.to(self.type))

    def _combine(self, total: Vec, x: Vec) -> Vec:
        return maximum(total, x) if self.kind is ops.MaxPool2D else total + (x * x if self.kind is ops.L2Pool2D else x)

    def _finish(self, total: Vec, count: Vec) -> Vec:
        if self.kind is ops.MaxPool2D:
            return total
        if total.type is f32:
            mean = total / count.to(f32)
            return mean.apply("sqrt") if self.kind is ops.L2Pool2D else mean
        magnitude = ((abs(total).to(u32) + (count >> 1)) // count).to(i32)
        return (total < 0).select(-magnitude, magnitude)


def _clipped(window: Window, start: Vec) -> tuple[Vec, Vec]:
    """The first position of a window that is in the image, and the one after its last."""
    first, last = ((start.to(i32) + offset).clamp(0, window.size).to(u32) for offset in (0, window.kernel))
    return first, last


def _taps(k: Thread, window: Window, start: Vec) -> Iterator[tuple[Vec, Vec | None]]:
    """The positions along one axis, each with whether it is in the image."""
    if window.kernel <= _MOST_UNROLLED:
        for tap in range(window.kernel):
            yield start + tap, start + tap < window.size if window.padded else None
    else:
        first, stop = _clipped(window, start)
        with k.loop(stop, first) as position:
            yield position, None


def _refusal(node: Node) -> str | None:
    x, (rows, columns) = node.input(), node.op.windows(node)
    largest = min(rows.kernel, rows.size) * min(columns.kernel, columns.size) << 8 * x.dtype.itemsize
    wraps = isinstance(node.op, ops.AveragePool2D) and x.dtype != FLOAT32 and largest >= 2**31
    return "its sums may not fit 32 bits" if wraps else None


@lowers(ops.MaxPool2D, ops.AveragePool2D, ops.L2Pool2D, refusal=_refusal, absorbs=absorbs, dtypes=(FLOAT32, *QUANTIZED))
def _lower(nodes: Sequence[Node], context: Context) -> Step:
    node, op, x, stored = nodes[0], nodes[0].op, nodes[0].input(), context.stored(nodes[0].input())
    epilogue, arguments = Epilogue.after(nodes, context, f32 if stored.floating else stored)
    rows, columns = op.windows(node)
    kernel = Pool(
        type(op), stored, x.shape[0], rows, columns, x.shape[3], op.neutral(node) or 0, op.bounds(node), epilogue
    )
    return Step.of(nodes, "pool", Call(kernel, [x, *arguments, nodes[-1].output]))
