"""RESIZE_BILINEAR and RESIZE_NEAREST_NEIGHBOR.

Neighbouring outputs that lie between the same two input columns form a span, and share the loads and the work that
depends only on the row.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Vec, f32, fma, i32, i64, type_of, u8
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import cover, tiles
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas.storage import restore
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_TABLE
from litejit.graph.sizes import power_below
from litejit.ops.dtypes import BOOL, FLOATS, NUMBERS, UINT8, UINT16
from litejit.ops.resize import Blend

Corners = Sequence[Vec]  # top left, bottom left, top right and bottom right
Across = Callable[[Ptr], Vec]  # from the place of a column's weight to the result


@frozen
class Resize(Kernel):
    type: Type
    source: Type
    target: Type
    channels: int

    def lanes(self, isa: Isa) -> int:
        return min(isa.lanes, power_below(self.channels))

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, rows, spans, weights = (k.pointer() for _ in range(5))
        first_row, stop_row, height, width, span_count, pitch, image_size = (k.integer() for _ in range(7))
        lanes, size = self.lanes(isa), self.type.size
        pixel, block = self.channels * size, min(self.channels, 2 * lanes)
        starts = [start * size for start in cover(block, lanes)]
        with k.loop(stop_row, first_row) as row:
            entry, image = rows + row % height * 12, source + row // height * image_size
            input_rows = [image + (entry + at).load(i32).to(i64) * pitch for at in (0, 4)]
            with k.loop(span_count) as span, tiles(k, self.channels, block) as channel:
                first, left, right, stop = ((spans + span * 12 + 4 * at).load(i32).to(i64) for at in range(4))
                places = [start + (side * pixel + channel * size) for side in (left, right) for start in input_rows]
                loaded = ([(place + start).load(self.source, lanes) for place in places] for start in starts)
                blends = [self.blend(isa, corners, entry + 8) for corners in loaded]
                result = target + (row * width * pixel + channel * size)
                with k.loop(stop, first) as column:
                    values = [blend(weights + column * 4) for blend in blends]
                    for start, value in zip(starts, values, strict=True):
                        (result + column * pixel + start).store(restore(value, self.target))

    @abstractmethod
    def blend(self, isa: Isa, corners: Corners, row_weight: Ptr) -> Across: ...


@frozen
class Nearest(Resize):
    def lanes(self, isa: Isa) -> int:
        return min(isa.vector_size // self.type.size, power_below(self.channels))

    def blend(self, isa: Isa, corners: Corners, row_weight: Ptr) -> Across:
        return lambda _: corners[0]


@frozen
class FloatBilinear(Resize):
    def blend(self, isa: Isa, corners: Corners, row_weight: Ptr) -> Across:
        def mix(a: Vec, b: Vec, weight: Ptr) -> Vec:
            return fma(b, weight.load(f32), a * (1 - weight.load(f32)))

        values = [isa.convert(corner, f32) for corner in corners]
        left, right = mix(values[0], values[1], row_weight), mix(values[2], values[3], row_weight)
        return lambda weight: isa.convert(mix(left, right, weight), self.type)


@frozen
class UnsignedBilinear(Resize):
    """The reference's float32 operations in the reference's order, which decides how the result rounds."""

    def blend(self, isa: Isa, corners: Corners, row_weight: Ptr) -> Across:
        u = row_weight.load(f32)
        a, b, c, d = (restore(x, u8).to(i32).to(f32) * w for x, w in zip(corners, (1 - u, u) * 2, strict=True))

        def across(weight: Ptr) -> Vec:
            v = a.like(weight.load(f32))
            return (a * (1 - v) + b * (1 - v) + c * v + d * v + 0.5).to(i32).to(u8)

        return across


@frozen
class SignedBilinear(Resize):
    """Weights have ten fraction bits, and nothing is rounded before the end."""

    def blend(self, isa: Isa, corners: Corners, row_weight: Ptr) -> Across:
        total_type = i32 if self.type.size == 1 else i64

        def mix(a: Vec, b: Vec, weight: Ptr) -> Vec:
            return (a << 10) + (b - a) * weight.load(i32).to(total_type)

        def across(weight: Ptr) -> Vec:
            total = mix(left, right, weight)
            return ((total + (total >> (total_type.bits - 1)) + 2**19) >> 20).to(self.type)  # ties go away from zero

        values = [restore(corner, self.type).to(total_type) for corner in corners]
        left, right = mix(values[0], values[1], row_weight), mix(values[2], values[3], row_weight)
        return across


class ResizeStep(NodeStep):
    banded = True

    def __init__(self, node: Node, kind: type[Resize], down: Blend, across: Blend, context: Context) -> None:
        super().__init__(node)
        x, y = node.input(), node.output
        self._kernel = kind(type_of(x.dtype), context.stored(x), context.stored(y), y.shape[3])
        self._down = down
        self._image_size = x.nbytes // x.shape[0]
        self._pitch = self._image_size // x.shape[1]
        firsts = np.flatnonzero(np.diff(across.lower + across.upper, prepend=-1))
        spans = np.append(np.column_stack([firsts, across.lower[firsts], across.upper[firsts]]), y.shape[2])
        tables = np.column_stack([down.lower, down.upper, _words(down.weight)]), spans, _words(across.weight)
        self._tables = [constant(table.astype(np.int32)) for table in tables]
        self._sizes = *y.shape[1:3], len(firsts), self._pitch, self._image_size
        self.rows = y.shape[0] * y.shape[1]
        self.label = f"resize x{self._kernel.lanes(context.isa)}"
        self.cycles = y.size / self._kernel.lanes(context.isa) * (3 if kind is Nearest else 8)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = at(self.node.input()), at(self.outputs[0]), *self._tables
        yield Call(self._kernel, (*places, rows.start, rows.stop, *self._sizes))

    def needs(self, tensor: Tensor, rows: range) -> range:
        def offset(row: int, sources: np.ndarray) -> int:
            image, y = divmod(row, len(sources))
            return image * self._image_size + int(sources[y]) * self._pitch

        return range(offset(rows[0], self._down.lower), offset(rows[-1], self._down.upper) + self._pitch)


def _words(weights: np.ndarray) -> np.ndarray:
    return weights.view(np.int32) if weights.dtype.kind == "f" else weights


def _refusal(node: Node) -> str | None:
    return "its output is too tall or too wide" if max(node.output.shape[1:3]) > MAX_TABLE else None


@lowers(ops.ResizeBilinear, refusal=_refusal)
def _lower_bilinear(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    dtype, (down, across) = node.output.dtype, node.op.blends(node)
    kind = FloatBilinear if dtype in FLOATS else UnsignedBilinear if dtype == UINT8 else SignedBilinear
    return [ResizeStep(node, kind, down, across, context)]


@lowers(ops.ResizeNearestNeighbor, refusal=_refusal, dtypes=(*NUMBERS, UINT16, BOOL))
def _lower_nearest(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    down, across = (Blend(indices, indices, np.zeros_like(indices), 1) for indices in node.op.sources(node))
    return [ResizeStep(node, Nearest, down, across, context)]
