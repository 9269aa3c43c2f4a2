"""The resizes, and GATHER by constant indices. Tables say which pixels each row and each column reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Type, Vec, f32, i32, i64, type_of, u8, u32
from litejit.codegen.dsl.gpu import Thread, lanes_of
from litejit.delegate.common.buffers import constant
from litejit.delegate.cuda.kernels.epilogue import Epilogue, Sink, absorbs
from litejit.delegate.cuda.kernels.indexing import unravel, vector_lanes
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Call, Context, Kernel, Step, lowers
from litejit.graph import Node, Shape
from litejit.ops.dtypes import BOOL, FLOAT32, INDICES, QUANTIZED

_TYPES = (FLOAT32, BOOL, *INDICES, *QUANTIZED)


@dataclass(frozen=True)
class Resize(Kernel):
    """An entry of a table is an index or, to blend, four words: two indices and the weight of each."""

    type: Type
    source: Shape  # images, height, width and channels
    height: int
    width: int
    blends: bool
    epilogue: Epilogue

    @property
    def lanes(self) -> int:
        return vector_lanes(self.type, self.source[3], most=4 if self.blends or self.epilogue.cost else 16)

    @property
    def grid(self) -> Grid:
        return Grid(self.source[0] * self.height * self.width * self.source[3] // self.lanes, self.threads)

    def emit(self, k: Thread) -> None:
        source, rows, columns = k.pointer(), k.pointer(), k.pointer()
        sink, target, (_, height, width, channels) = Sink(k, self.epilogue), k.pointer(written=True), self.source
        with k.when(k.place < k.rows * self.grid.items):
            image, row, column, vector = unravel(k.place, self.height, self.width, channels // self.lanes)
            words = 4 if self.blends else 1
            down, across = (
                lanes_of((x + at * (4 * words)).load(u32, words)) for x, at in ((rows, row), (columns, column))
            )

            def pixel(y: Vec, x: Vec) -> Vec:
                index = ((image * height + y) * width + x) * channels + vector * self.lanes
                return (source + index * self.type.size).load(self.type, self.lanes)

            if self.blends:
                value = self._blend(
                    [(pixel(down[i], across[j]), down[2 + i], across[2 + j]) for j in (0, 1) for i in (0, 1)]
                )
            else:
                value = pixel(down[0], across[0])
            sink.store(target, k.place * self.lanes, value)

    def _blend(self, corners: Sequence[tuple[Vec, Vec, Vec]]) -> Vec:
        """In the reference's order, which decides how uint8 rounds."""
        if self.type in (f32, u8):
            first, *rest = (x.to(f32) * u.view(f32) * v.view(f32) for x, u, v in corners)
            total = sum(rest, first)
            return total if self.type is f32 else (total + 0.5).to(i32).to(u8)
        first, *rest = (x.to(i64) * (u.to(i32).to(i64) * v.to(i32).to(i64)) for x, u, v in corners)
        total = sum(rest, first)
        return ((total + 2**19 + (total >> 63)) >> 20).to(self.type)


def _step(nodes: Sequence[Node], context: Context, shape: Shape, tables: Sequence[np.ndarray], label: str) -> Step:
    x, (rows, columns) = nodes[0].input(), tables
    epilogue, arguments = Epilogue.after(nodes, context, type_of(x.dtype))
    kernel = Resize(type_of(x.dtype), shape, len(rows), len(columns), rows.ndim == 2, epilogue)
    constants = (constant(table.astype(np.int32)) for table in tables)
    return Step.of(nodes, label, Call(kernel, [x, *constants, *arguments, nodes[-1].output]))


@lowers(ops.ResizeNearestNeighbor, absorbs=absorbs, dtypes=_TYPES)
def _lower_nearest(nodes: Sequence[Node], context: Context) -> Step:
    return _step(nodes, context, nodes[0].input().shape, nodes[0].op.sources(nodes[0]), "resize")


@lowers(ops.ResizeBilinear, absorbs=absorbs, dtypes=_TYPES)
def _lower_bilinear(nodes: Sequence[Node], context: Context) -> Step:
    tables = []
    for lower, upper, weight, unit in nodes[0].op.blends(nodes[0]):
        weights = np.array([unit - weight, weight])
        tables.append(np.stack([lower, upper, *(weights.view(np.int32) if unit == 1 else weights)], 1))
    return _step(nodes, context, nodes[0].input().shape, tables, "resize")


def _gather_refusal(node: Node) -> str | None:
    (batch, _, size, _), indices = node.op.layout(node), node.input(1)
    if not indices.constant or indices.value.min() < 0 or indices.value.max() >= size:
        return "its indices would have to be checked at run time"
    return "it has a batch of indices" if batch > 1 else None


@lowers(ops.Gather, refusal=_gather_refusal, absorbs=absorbs, dtypes=_TYPES)
def _lower_gather(nodes: Sequence[Node], context: Context) -> Step:
    _, outer, size, inner = nodes[0].op.layout(nodes[0])
    return _step(nodes, context, (outer, size, 1, inner), [nodes[0].input(1).value.ravel(), np.zeros(1)], "gather")
