"""EMBEDDING_LOOKUP: a gather of rows, which for a quantized table are dequantized on their way."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Type, f32, i32, i64, type_of, u32, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.movement.gather import GatherStep
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.packed import PackedArray
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import FLOAT32, QUANTIZED
from litejit.ops.hybrid import as_read
from litejit.ops.quantization import dequantize

_MOST_REPEATED = 2**22  # scales, where those of tiles are written out for each run
_SHORT_RUN = 4  # values to a scale, up to which a table is little larger as floats, and quicker to read


@frozen
class Embed(Kernel):
    """A row is some runs of `length` values, each with a scale and perhaps a zero point, which are floats."""

    index: Type
    stored: Type
    bits: int  # of a value; several narrow ones share a stored byte, the first in its lowest bits
    length: int
    centred: bool

    def emit(self, k: Function, isa: Isa) -> None:
        indices, target, table, scales, zeros = (k.pointer() for _ in range(5))
        picks, rows, runs, scale_stride = (k.integer() for _ in range(4))
        lanes, sharing = isa.lanes, self.stored.bits // self.bits
        with k.loop(picks) as pick:
            row = (indices + pick * self.index.size).load(self.index).to(i64)
            with k.when(row.view(u64) >= rows.view(u64)):
                k.leave(1)
            with k.loop(runs) as run:
                source = table + (row * runs + run) * (self.length * self.bits // 8)
                place = row * scale_stride + run * 4
                for start, count in vectors(k, self.length, lanes):
                    first = source + k.index(start) * self.bits // 8
                    words = first.load(self.stored, lanes // sharing, count and count // sharing).to(i32)
                    if sharing > 1:
                        raised = k.vector(i32, [32 - self.bits * (lane % sharing + 1) for lane in range(lanes)])
                        words = words.shuffle(lane // sharing for lane in range(lanes)) << raised
                        words = (words if self.stored.signed else words.view(u32)) >> (32 - self.bits)
                    real = words.to(f32) - (zeros + place).load(f32) if self.centred else words.to(f32)
                    (target + ((pick * runs + run) * self.length + start) * 4).store(
                        real * (scales + place).load(f32), count
                    )


def _grids(table: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """The scales and the zero points as [1 or rows, runs], if equal runs of a row each have one."""
    quant = table.quant
    if quant.blocks is None:
        by_row = not quant.per_channel or quant.axis == 0
        return (quant.scales[:, None], quant.zero_points[:, None]) if by_row else None
    block, *grids = quant.blocks.layout(table.shape)
    if len(block) != 2:
        return None
    (height, width), run = table.shape, math.gcd(block[1], table.shape[1])
    if (block[0], run) == (1, block[1]):
        scales, zeros = (np.broadcast_to(grid, (height, width // run)) for grid in grids)
    elif table.size // run <= _MOST_REPEATED:
        rows, runs = np.arange(height)[:, None] // block[0], np.arange(0, width, run) // block[1]
        scales, zeros = (grid[rows % grid.shape[0], runs % grid.shape[1]] for grid in grids)
    else:
        return None
    return scales, zeros


class EmbedStep(NodeStep):
    banded, label = True, "embedding"

    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node)
        table = as_read(node.input(1))
        grids, stored = _grids(table), table.stored
        assert grids
        (scales, zeros), self.rows = grids, node.output.shape[0]
        runs, centred = scales.shape[1], bool(zeros.any())
        length, bits = table.size // table.shape[0] // runs, 8 * table.dtype.itemsize
        if isinstance(stored, PackedArray) and length * stored.bits % 8 == 0:
            values, bits = stored.bytes, stored.bits
        else:
            values = table.value
        self._kernel = Embed(context.stored(node.input()), type_of(table.dtype), bits, length, centred)
        parts = values, scales.astype(FLOAT32, copy=False), zeros.astype(FLOAT32) if centred else np.zeros(1)
        self._constants, self._sizes = list(map(constant, parts)), (table.shape[0], runs, 4 * runs * (len(scales) > 1))
        self.cycles = self.rows * (20 + runs * ceil_div(length, context.isa.lanes) * 2)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self.node.input(), self.node.output), rows, at)
        yield Call(self._kernel, (*places, *self._constants, len(rows), *self._sizes))


def _refusal(node: Node) -> str | None:
    table, y = node.input(1), node.output
    if table.dtype == y.dtype:
        return None
    if y.dtype != FLOAT32 or table.dtype not in QUANTIZED or not table.constant:
        return f"it converts {table.type_name} to {y.type_name}, from a table that is not a quantized constant"
    return None if _grids(table) else "its scales are neither by row nor by runs within a row"


@lowers(ops.EmbeddingLookup, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,), table = nodes, nodes[0].input(1)
    if table.dtype != node.output.dtype:
        grids, table = _grids(table), as_read(table)
        if not grids or table.size > _MOST_REPEATED or table.size // table.shape[0] > _SHORT_RUN * grids[0].shape[1]:
            return [EmbedStep(node, context)]
        table = Tensor(table.name, FLOAT32, table.shape, data=dequantize(table.value, table))
    gather = replace(node, inputs=(table, node.input()))
    return [GatherStep(gather, 1, table.shape[:1], table.size // table.shape[0], context)]
