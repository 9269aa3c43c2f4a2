"""The epilogue of a tile, in the generated code: from sums to stored values, through any fused operators.

Each block of packed weights has rows of parameters, with 32 bits for each of its channels, and a mode. Row 0 is where
the sums start.

- In the mode `FLOAT`, row i belongs to the epilogue's i-th operand, if that is a constant for each channel.
- Any other mode requantizes to 8 bits. Its low bits count the block's FMAs (see `requantize_fma`), whose slopes and
  addends are the next rows, the last FMA first. It also has a bit for each vector that must take the fixed-point
  rescale before them, whose mantissa and exponent follow the rows of the longest chain of FMAs in the layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import IntEnum
from functools import cache
from typing import Any, TypeVar

from litejit.codegen.dsl import Function, Ptr, Sizes, Type, Var, Vec, concat, f32, i32, maximum, minimum, u8
from litejit.codegen.isa import Isa, Sums
from litejit.delegate.cpu.kernels.extremes import Extremes
from litejit.delegate.cpu.kernels.matmul.layouts import RowLayout
from litejit.delegate.cpu.kernels.matmul.packed import Block
from litejit.delegate.cpu.kernels.matmul.tile_store import Cell, Scatter
from litejit.delegate.formulas.expression import Expression
from litejit.delegate.formulas.requantize_fma import RESULT_BITS
from litejit.delegate.formulas.rescale import rescale
from litejit.delegate.formulas.storage import restore
from litejit.graph.frozen import frozen

Offset = TypeVar("Offset", int, Vec)

FLOAT = 0
FMAS = 3  # the mask of their count
FIXED_POINT = 4  # the first vector's bit
Constant = IntEnum("Constant", "LOW HIGH PADDING ZERO", start=0)  # 32 bits each, with narrower values repeated


@frozen
class PerPixel:
    """An operand with one float for all channels of a pixel, `stride` bytes from the next pixel's."""

    stride: int


@frozen
class PerValue:
    """An operand of the output's shape, with `stride` elements from pixel to pixel."""

    type: Type
    stride: int


@frozen
class Epilogue:
    """What the code of an epilogue depends on."""

    layout: RowLayout
    modes: tuple[int, ...]  # those that occur
    clamps: tuple[bool, bool]  # whether the low and the high bound do anything
    result: Type  # of the values, before any widening to the layout's type
    expression: Expression | None = None
    operands: tuple[PerValue | PerPixel | None, ...] = ()  # of the expression; None stands for a row of parameters
    unrolled: int = 1  # vectors of floats that pass through the expression as one, so that their instructions alternate
    narrowed: Type = u8  # of requantized values, as the expression takes them
    finds_extremes: bool = False  # of its floats, for a pair whose address is its last argument

    def generalized(self, size: Sizes, lanes: int) -> Epilogue:
        """It stays as it is if any of its tensors has more between its pixels than their channels."""
        strides = {self.layout.stride, *(x.stride for x in self.operands if isinstance(x, PerValue))}
        if strides != {self.layout.channels}:
            return self
        layout = self.layout.generalized(size, lanes)
        operands = (replace(x, stride=layout.stride) if isinstance(x, PerValue) else x for x in self.operands)
        return replace(self, layout=layout, operands=tuple(operands))


class EpilogueWriter:
    """An epilogue inside a kernel. It takes the output and the rest of its arguments when it is made."""

    def __init__(self, k: Function, isa: Isa, epilogue: Epilogue, vectors: int) -> None:
        self.k, self.isa, self.epilogue, self.vectors = k, isa, epilogue, vectors
        self.output, self._all_constants = k.pointer(), k.pointer()
        self._constants = self._all_constants
        self._expression_constants = k.pointer() if epilogue.expression else self._constants
        self._operands = [k.pointer() if type else None for type in epilogue.operands]
        self._extremes = k.pointer() if epilogue.finds_extremes else None

    def start(self, block: Block, pixels: int, type: Type) -> Sums:
        starts = [self._parameter(block, 0, vector, type) for vector in range(self.vectors)]
        return [[Var(start) for start in starts] for _ in range(pixels)]

    def write(self, block: Block, sums: Sums, tile: Sequence[Cell], offset: Vec) -> None:
        """Store a tile whose first element is `offset` elements into the output."""
        self._constants = self.isa.hold(self._all_constants)
        if self.epilogue.modes == (FLOAT,):
            self._write_floats(block, sums, tile, offset)
        else:
            self._requantize(block, sums)
            self._write_bytes(sums, tile, offset)

    def padding(self) -> Vec:
        """A vector of what stands for zero in the layout."""
        self._constants = self._all_constants
        type, values = self.epilogue.layout.type, self._constant(Constant.PADDING, self.epilogue.result)
        return values.part(0, self.isa.vector_size // type.size).to(type)

    def _constant(self, which: Constant, type: Type) -> Vec:
        return (self._constants + 4 * which).broadcast(i32, self.isa.lanes).view(type)

    def _parameter(self, block: Block, row: int, vector: int, type: Type) -> Vec:
        size = self.isa.vector_size
        return (block.parameters + (vector - (row + 1) * self.vectors) * size).load(type, size // type.size)

    def _clamp(self, values: Vec) -> Vec:
        for needed, limit, bound in zip(self.epilogue.clamps, (maximum, minimum), Constant, strict=False):
            if needed:
                level, floating = self._constant(bound, values.type), values.type.floating
                values = self.k.bound(values, level, limit is maximum) if floating else limit(values, level)
        return values

    def _moved(self, offset: Offset, operand: PerValue) -> Offset:
        """From an offset in the output to that of the same value in an operand."""
        stride = self.epilogue.layout.stride
        return offset if operand.stride == stride else offset + offset // stride * (operand.stride - stride)

    def _operand_starts(self, offset: Vec) -> list[Ptr | None]:
        """Each operand's address, which for a `PerValue` is that of the tile's first value."""
        return [
            at + self._moved(offset, kind) * kind.type.size if at and isinstance(kind, PerValue) else at
            for kind, at in zip(self.epilogue.operands, self._operands, strict=True)
        ]

    def _write_floats(self, block: Block, sums: Sums, tile: Sequence[Cell], offset: Vec) -> None:
        epilogue, layout = self.epilogue, self.epilogue.layout
        lanes, constants = len(sums[0][0].value), self._expression_constants

        def of_pixel(operand: Ptr, pixel: int, stride: int) -> Vec:
            return (operand + (offset // layout.stride + pixel) * stride).load(f32).splat(lanes)

        parameter: Callable[..., Vec] = self._parameter
        starts = self._operand_starts(offset)
        if self.isa.load_store:
            of_pixel, parameter = cache(of_pixel), cache(parameter)

        def arguments(cell: Cell) -> Iterator[Vec]:
            assert cell.pixel is not None
            yield self._clamp(sums[cell.pixel][cell.vector].value)
            for row, (kind, operand) in enumerate(zip(epilogue.operands, starts, strict=True), 1):
                if isinstance(kind, PerPixel) and operand:
                    yield of_pixel(operand, cell.pixel, kind.stride)
                elif isinstance(kind, PerValue) and operand:
                    yield (operand + self._moved(cell.offset, kind) * kind.type.size).load(kind.type, lanes, cell.count)
                else:
                    yield parameter(block, row, cell.vector, f32)

        def results() -> Iterator[Vec]:
            for part in _in_groups([cell for cell in tile if cell.pixel is not None], epilogue.unrolled):
                joined = self._apply(constants, [concat(values) for values in zip(*map(arguments, part), strict=True)])
                yield from (joined.part(n * lanes, lanes) for n in range(len(part)))

        base, values = self.output + offset * layout.type.size, results()
        found = Extremes(self.k, lanes) if self._extremes else None
        for group in _in_groups(tile, layout.group):
            parts = [next(values) for cell in group if cell.pixel is not None]
            if found:
                found.add([_first_lanes(part, cell.count) for part, cell in zip(parts, group, strict=True)])
            parts += [parts[0].like(0)] * (len(group) - len(parts))  # the padding that completes a group
            scatter = Scatter(group, layout.group, lanes, range(lanes * layout.group))
            scatter.store(base, scatter.arrange(self.isa.convert(concat(parts), layout.type)))
        if found and self._extremes:
            found.merge_into(self._extremes)

    def _write_bytes(self, sums: Sums, tile: Sequence[Cell], offset: Vec) -> None:
        epilogue, layout = self.epilogue, self.epilogue.layout
        isa, base = self.isa, self.output + offset * layout.type.size

        def narrow(group: Sequence[Cell]) -> tuple[Vec, Sequence[Cell], list[int]]:
            four = [sums[cell.pixel or 0][cell.vector].value for cell in group]
            four = (four + four[-1:] * 3)[:4]
            values, order = isa.narrow_to(four, epilogue.narrowed, layout.group) if isa.narrow_to else isa.narrow(four)
            return values, group, order

        def load(kind: PerValue, start: Ptr, group: Sequence[Cell], order: list[int]) -> Vec:
            own = [replace(cell, offset=self._moved(cell.offset, kind)) for cell in group]
            return Scatter(own, layout.group, isa.lanes, order, isa.load_store).load(start, kind.type)

        # Narrowing all the sums first leaves registers free to hold the expression's constants.
        narrowed = map(narrow, _in_groups(tile, 4))
        groups = list(narrowed) if isa.load_store else narrowed
        self._constants, constants = isa.hold(self._all_constants), isa.hold(self._expression_constants)
        tensors = list(zip(epilogue.operands, self._operand_starts(offset), strict=True))
        for values, group, order in groups:
            scatter = Scatter(group, layout.group, isa.lanes, order, isa.load_store)
            operands = [load(kind, at, group, order) for kind, at in tensors if isinstance(kind, PerValue) and at]
            # Arranging comes last where it can, so that it merges with any widening.
            values = scatter.arrange(self._clamp(values)) if operands else self._clamp(values)
            values = restore(self._apply(constants, [values, *operands]), epilogue.result)
            values = values if operands else scatter.arrange(values)
            if scatter.has_padding:
                values = scatter.pad(values, self._constant(Constant.PADDING, epilogue.result))
            scatter.store(base, _widened(values, layout.type, layout.group))

    def _apply(self, constants: Ptr, values: list[Vec]) -> Vec:
        expression = self.epilogue.expression
        return expression.apply(self.isa, constants, values) if expression else values[0]

    def _requantize(self, block: Block, sums: Sums) -> None:
        """Leave each value, which may still need clamping, where `Isa.narrow` takes it."""
        modes, fma = self.epilogue.modes, self.isa.whole_fma
        most = max(mode & FMAS for mode in modes)
        for vector in range(self.vectors):
            if any(mode & FIXED_POINT << vector for mode in modes):
                with self._only_if(block, lambda mode, bit=FIXED_POINT << vector: (mode & bit) > 0):
                    self._rescale(block, [pixel[vector] for pixel in sums], vector, 2 * most + 1)
        for number in range(most, 0, -1):
            with self._only_if(block, lambda mode, number=number: (mode & FMAS) >= number):
                for vector in range(self.vectors):
                    slope, addend = (self._parameter(block, row, vector, f32) for row in (2 * number - 1, 2 * number))
                    for pixel in sums:
                        pixel[vector].value = fma(pixel[vector].value.view(f32), slope, addend).view(i32)
                    if self.isa.loads_early and vector % 2:
                        self.k.keep_order(sums[-1][vector].value)

    def _only_if(self, block: Block, test: Callable[..., Any]) -> AbstractContextManager[None]:
        """Run the body for the blocks whose mode passes `test`. If all do, the generated code has no test."""
        return nullcontext() if all(map(test, self.epilogue.modes)) else self.k.when(test(block.mode))

    def _rescale(self, block: Block, sums: Sequence[Var], vector: int, row: int) -> None:
        """It leaves the same bits as a chain of FMAs does, so that FMAs of slope 1 can follow and change nothing."""
        mantissa, exponent = (self._parameter(block, row + n, vector, i32) for n in (0, 1))
        zero = self._constant(Constant.ZERO, i32)
        low, high = (bound - zero for bound in self.epilogue.narrowed.limits)
        offset = zero + RESULT_BITS
        for sum_ in sums:
            sum_.value = rescale(self.isa, sum_.value, mantissa, exponent).clamp(low, high) + offset


def _widened(values: Vec, type: Type, group: int) -> Vec:
    """Written as a shuffle, the widening of interleaved bytes merges with the shuffle that arranged them."""
    if group == 1 or values.type is not u8 or type.size != 2:
        return values.to(type)
    lanes = len(values)
    return values.shuffle((pick for lane in range(lanes) for pick in (lane, lanes)), values.like(0)).view(type)


def _first_lanes(values: Vec, count: int) -> Vec:
    """With zeros in the others."""
    if count == len(values):
        return values
    return (values.k.vector(i32, range(len(values))) < values.k.index(count).to(i32)).select(values, 0)


def _in_groups(tile: Sequence[Cell], size: int) -> list[Sequence[Cell]]:
    return [tile[start : start + size] for start in range(0, len(tile), size)]
