"""The kernels that run an expression over tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Sizes, Type, Var, Vec, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.broadcast import Pattern, positions
from litejit.delegate.cpu.kernels.elementwise.broadcast import MOST_VECTORS
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.steps import Kernel
from litejit.delegate.formulas.expression import Expression
from litejit.graph import Shape
from litejit.graph.frozen import frozen

_LEAD = 2048  # bytes. A long float function fills the core's window, which then reaches no load far enough ahead.


@frozen
class Loop(Kernel):
    """Its arguments are the constants, the inputs, the output, and the size of each axis that it loops over."""

    expression: Expression
    lanes: int
    types: tuple[Type, ...]  # of the inputs and the output
    patterns: tuple[Pattern, ...]  # of the inputs


@frozen
class FlatLoop(Loop):
    """One axis of any length. It reads each element before it writes it, so the output may be an input."""

    def emit(self, k: Function, isa: Isa) -> None:
        constants, (*inputs, output), size = k.pointer(), [k.pointer() for _ in self.types], k.integer()
        constants = isa.hold(constants)
        repeated = {
            number: inputs[number].load(self.types[number]).splat(self.lanes)
            for number, (varies,) in enumerate(self.patterns)
            if not varies
        }
        streams = [
            (at, type)
            for number, (at, type) in enumerate(zip((*inputs, output), self.types, strict=True))
            if number not in repeated
        ]
        for start, count in vectors(k, size, self.lanes):
            for place, type in streams if self.lanes > isa.lanes and self.types[0].floating and count is None else ():
                for offset in range(_LEAD, _LEAD + self.lanes * type.size, LINE):
                    (place + start * type.size + offset).prefetch(level=1)
            values = [
                repeated[number]
                if number in repeated
                else (inputs[number] + start * type.size).load(type, self.lanes, count)
                for number, type in enumerate(self.types[:-1])
            ]
            (output + start * self.types[-1].size).store(self.expression.apply(isa, constants, values), count)


@frozen
class PeriodicLoop(Loop):
    """Rows of `period` elements, taken as one run of at least a vector. Some inputs are the same for each row.

    Those are first written out for a vector more than a row, so that a vector of them can start at any phase.
    """

    period: int  # at most `MOST_VECTORS` vectors
    advance: int  # of the phase, from one vector to the next

    def emit(self, k: Function, isa: Isa) -> None:
        constants, (*inputs, output), lanes = isa.hold(k.pointer()), [k.pointer() for _ in self.types], self.lanes
        size, phase = k.integer() * self.period, Var(k.index(0))
        operands = list(zip(inputs, self.types, (varies for varies, _ in self.patterns), strict=False))
        operands = [(at if varies else self._repeat(at, type), type, varies) for at, type, varies in operands]
        with k.loop(size, step=lanes) as index:
            start, place = minimum(index, size - lanes), phase.value
            place = (start < index).select(k.index(self.period) - self.advance, place)
            values = [(at + (start if varies else place) * x.size).load(x, lanes) for at, x, varies in operands]
            (output + start * self.types[-1].size).store(self.expression.apply(isa, constants, values))
            place += self.advance
            phase.value = (place >= self.period).select(place - self.period, place)

    def _repeat(self, row: Ptr, type: Type) -> Ptr:
        k, lanes = row.k, self.lanes
        copy = k.stack((2 * MOST_VECTORS + 2) * lanes * type.size)
        with k.loop(self.period + lanes, step=self.period) as first:
            for start, count in vectors(k, self.period, lanes):
                (copy + (first + start) * type.size).store((row + start * type.size).load(type, lanes, count))
        return copy


@frozen
class BroadcastLoop(Loop):
    """Nested loops around a tile, inside which each input's repeats are shuffles known while compiling.

    The last tile of an axis overlaps the one before it, and so does the last vector of a tile.
    """

    tile: Shape

    def emit(self, k: Function, isa: Isa) -> None:
        constants, pointers = isa.hold(k.pointer()), [k.pointer() for _ in self.types]
        *outer, length = sizes = [k.integer() for _ in range(len(self.patterns[0]) - len(self.tile) + 1)]
        steps = [self._steps(k, sizes, number) for number in range(len(self.types))]

        def advance(axis: int, index: Vec) -> list[Ptr]:
            return [at + index * step[axis] if axis in step else at for at, step in zip(pointers, steps, strict=True)]

        with ExitStack() as loops:
            held: dict[int, list[Vec]] = {}
            for axis, size in enumerate(sizes):
                # An input is loaded and shuffled outside all the loops that it does not follow.
                for number, step in enumerate(steps[:-1]):
                    if number not in held and max(step, default=-1) < axis:
                        held[number] = [self._load(pointers[number], number, start) for start in self._starts]
                if axis < len(outer):
                    pointers = advance(axis, loops.enter_context(k.loop(size)))
                else:
                    index = loops.enter_context(k.loop(length, step=self.tile[0]))
                    pointers = advance(axis, minimum(index, length - self.tile[0]) if self.tile[0] > 1 else index)
            for vector, start in enumerate(self._starts):
                values = [
                    held[number][vector] if number in held else self._load(at, number, start)
                    for number, at in enumerate(pointers[:-1])
                ]
                result = self.expression.apply(isa, constants, values)
                (pointers[-1] + start * self.types[-1].size).store(result, math.prod(self.tile))

    def generalized(self, size: Sizes, isa: Isa) -> Loop:
        periodic = len(self.tile) == 2 and set(self.patterns) <= {(True, True), (False, True)}
        if not periodic or math.prod(self.tile) < self.lanes:
            return self
        period, common = self.tile[1], (self.expression, self.lanes, self.types, self.patterns)
        return PeriodicLoop(*common, size(period), size(self.lanes % period, least=0))

    @property
    def _starts(self) -> list[int]:
        """The first element of each of the tile's vectors."""
        size = math.prod(self.tile)
        return [max(0, min(start, size - self.lanes)) for start in range(0, size, self.lanes)]

    def _steps(self, k: Function, sizes: Sequence[Vec], number: int) -> dict[int, Vec]:
        """The bytes from one index to the next, for each looped axis along which a tensor varies."""
        pattern = (*self.patterns, (True,) * len(self.patterns[0]))[number]
        inside = (size for size, varies in zip(self.tile[1:], pattern[len(sizes) :], strict=True) if varies)
        steps, step = {}, k.index(self.types[number].size * math.prod(inside))
        for axis in reversed(range(len(sizes))):
            if pattern[axis]:
                steps[axis], step = step, step * sizes[axis]
        return steps

    def _load(self, source: Ptr, number: int, start: int) -> Vec:
        """An input's elements for one vector of the tile, from as few loads inside its part of the tile as will do."""
        type, lanes = self.types[number], self.lanes
        everything = positions(self.tile, self.patterns[number][-len(self.tile) :])
        size, wanted = int(everything.max()) + 1, np.resize(everything[start : start + lanes], lanes)
        if np.ptp(wanted) == 0:
            return (source + int(wanted[0]) * type.size).load(type).splat(lanes)
        result, missing = None, np.ones(lanes, bool)
        while missing.any():
            first = max(0, min(int(wanted[missing].min()), size - lanes))
            window = (source + first * type.size).load(type, lanes, size)
            found = missing & (wanted < first + lanes)
            missing &= ~found
            if result is None:
                result = window.shuffle(
                    int(at) if here else None for at, here in zip(wanted - first, found, strict=True)
                )
            else:
                result = result.shuffle(np.where(found, wanted - first + lanes, np.arange(lanes)).tolist(), window)
        assert result is not None
        return result
