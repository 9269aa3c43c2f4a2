"""The output stage of a tile, in the generated code: from sums to stored values, through any fused operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from litejit.codegen.dsl import Function, Type, Var, Vec, concat, f32, fma, i32, maximum, minimum
from litejit.codegen.isa import Isa, Sums
from litejit.delegate.cpu.kernels.convolution.blocks import Block
from litejit.delegate.cpu.kernels.convolution.cells import Cell, Scatter
from litejit.delegate.cpu.kernels.convolution.layouts import Layout
from litejit.delegate.cpu.kernels.elementwise import Expression
from litejit.delegate.cpu.kernels.requantize_fma import RESULT_BITS
from litejit.delegate.cpu.kernels.rescale import rescale
from litejit.delegate.cpu.storage import restore

# A block's mode says how its sums become values: it is FLOAT, or its number of lines plus a bit for each vector that
# needs the fixed-point rescale first. Row 0 of its parameters is where the sums start. Then come, for floats, the
# per-channel operands; else the slope and the sum of each line, the last first, and after the layer's most lines the
# multiplier.
FLOAT = 0
LINES = 3  # the mask of the number of lines
EXACT = 4  # the first vector's bit
Constant = IntEnum("Constant", "LOW HIGH PADDING ZERO", start=0)  # 32 bits each, with narrower values repeated


@dataclass(frozen=True)
class PerPixel:
    """An operand with one float for all channels of a pixel, `stride` bytes from the next pixel's."""

    stride: int


@dataclass(frozen=True)
class Finish:
    """What the code of an output stage depends on."""

    layout: Layout
    modes: tuple[int, ...]
    clamps: tuple[bool, bool]  # whether the low and the high bound do anything
    result: Type  # of the values, before any widening to the layout's type
    expression: Expression | None = None
    # The expression's: a type stands for a tensor like the output, and None for a parameter row.
    operands: tuple[Type | PerPixel | None, ...] = ()


class Writer:
    """An output stage inside a kernel. It takes the output and the rest of its arguments when it is made."""

    def __init__(self, k: Function, isa: Isa, finish: Finish, vectors: int) -> None:
        self.k, self.isa, self.finish, self.vectors = k, isa, finish, vectors
        self.output, self._constants = k.pointer(), k.pointer()
        if finish.expression:
            self._expression_constants = k.pointer()
        self._operands = [k.pointer() if type else None for type in finish.operands]

    def start(self, block: Block, pixels: int, type: Type) -> Sums:
        starts = [self._parameter(block, 0, vector, type) for vector in range(self.vectors)]
        return [[Var(start) for start in starts] for _ in range(pixels)]

    def write(self, block: Block, sums: Sums, tile: Sequence[Cell], offset: Vec) -> None:
        """Store a tile whose first element is `offset` elements into the output."""
        if self.finish.modes == (FLOAT,):
            self._write_floats(block, sums, tile, offset)
        else:
            self._requantize(block, sums)
            self._write_bytes(sums, tile, offset)

    def padding(self) -> Vec:
        """A vector of what stands for zero in the layout."""
        type = self.finish.layout.type
        return self._constant(Constant.PADDING, self.finish.result).part(0, self.isa.vector_size // type.size).to(type)

    def _constant(self, which: Constant, type: Type) -> Vec:
        return (self._constants + 4 * which).load(i32).splat(self.isa.lanes).view(type)

    def _parameter(self, block: Block, row: int, vector: int, type: Type) -> Vec:
        size = self.isa.vector_size
        return (block.weights + (vector - (row + 1) * self.vectors) * size).load(type, size // type.size)

    def _clamp(self, values: Vec) -> Vec:
        for needed, limit, bound in zip(self.finish.clamps, (maximum, minimum), Constant, strict=False):
            if needed:
                values = limit(values, self._constant(bound, values.type))
        return values

    def _write_floats(self, block: Block, sums: Sums, tile: Sequence[Cell], offset: Vec) -> None:
        finish, layout = self.finish, self.finish.layout
        lanes = len(sums[0][0].value)

        def value(cell: Cell) -> Vec:
            if cell.pixel is None:
                return self.k.constant(layout.type, 0, lanes)
            values = [self._clamp(sums[cell.pixel][cell.vector].value)]
            for row, (type, operand) in enumerate(zip(finish.operands, self._operands, strict=True), 1):
                if isinstance(type, PerPixel) and operand:
                    values.append((operand + (offset // layout.channels + cell.pixel) * type.stride).load(f32))
                elif isinstance(type, Type) and operand:
                    place = operand + offset * type.size + cell.offset * type.size
                    values.append(place.load(type, lanes, cell.count))
                else:
                    values.append(self._parameter(block, row, cell.vector, f32))
            return self.isa.convert(self._apply(values), layout.type)

        base = self.output + offset * layout.type.size
        for group in _in_groups(tile, layout.group):
            scatter = Scatter(group, layout.group, lanes, range(lanes * layout.group))
            scatter.store(base, scatter.arrange(concat([value(cell) for cell in group])))

    def _write_bytes(self, sums: Sums, tile: Sequence[Cell], offset: Vec) -> None:
        finish, layout = self.finish, self.finish.layout
        base = self.output + offset * layout.type.size
        for group in _in_groups(tile, 4):
            four = [sums[cell.pixel or 0][cell.vector].value for cell in group]
            values, order = self.isa.narrow((four + four[-1:] * 3)[:4])
            scatter = Scatter(group, layout.group, self.isa.lanes, order)
            tensors = zip(finish.operands, self._operands, strict=True)
            operands = [scatter.load(at + offset, type) for type, at in tensors if isinstance(type, Type) and at]
            values = restore(self._apply([scatter.arrange(self._clamp(values)), *operands]), finish.result)
            values = scatter.pad(values, self._constant(Constant.PADDING, finish.result))
            scatter.store(base, values.to(layout.type))

    def _apply(self, values: list[Vec]) -> Vec:
        expression = self.finish.expression
        return expression.apply(self.isa, self._expression_constants, values) if expression else values[0]

    def _requantize(self, block: Block, sums: Sums) -> None:
        """Leave each value, as an unsigned one that may still need clamping, where `Isa.narrow` takes it."""
        modes = self.finish.modes
        most = max(mode & LINES for mode in modes)
        for vector in range(self.vectors):
            if any(mode & EXACT << vector for mode in modes):
                with self._only_if(block, lambda mode, bit=EXACT << vector: (mode & bit) > 0):
                    self._rescale(block, [pixel[vector] for pixel in sums], vector, 2 * most + 1)
        for line in range(most, 0, -1):
            with self._only_if(block, lambda mode, line=line: (mode & LINES) >= line):
                for vector in range(self.vectors):
                    slope, sum_ = (self._parameter(block, row, vector, f32) for row in (2 * line - 1, 2 * line))
                    for pixel in sums:
                        pixel[vector].value = fma(pixel[vector].value.view(f32), slope, sum_).view(i32)

    def _only_if(self, block: Block, test: Callable[..., Any]) -> AbstractContextManager[None]:
        """`test` takes a mode, both now and in the generated code, where it is left out if all blocks pass it."""
        return nullcontext() if all(map(test, self.finish.modes)) else self.k.when(test(block.mode))

    def _rescale(self, block: Block, sums: Sequence[Var], vector: int, row: int) -> None:
        """The results are shaped like a line's, so that lines of slope 1 leave them as they are."""
        mantissa, exponent = (self._parameter(block, row + n, vector, i32) for n in (0, 1))
        zero = self._constant(Constant.ZERO, i32)
        low, high, offset = -zero, 255 - zero, zero + RESULT_BITS
        for sum_ in sums:
            sum_.value = rescale(self.isa, sum_.value, mantissa, exponent).clamp(low, high) + offset


def _in_groups(tile: Sequence[Cell], size: int) -> list[Sequence[Cell]]:
    return [tile[start : start + size] for start in range(0, len(tile), size)]
