"""RFFT2D along one axis, as audio front ends use it, and COMPLEX_ABS."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Type, Vec, f32, fma, i32, i64, maximum, type_of
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.ops.checks import integers
from litejit.ops.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64

LONGEST = 2**16  # the table of twiddles grows a little faster than the length


@frozen
class Fourier(Kernel):
    """Pease's form, in which every stage is the same: butterflies between the two halves, whose results interleave.

    The stages go back and forth between two buffers, each of all real parts and then all imaginary parts, and leave the
    results in bit-reversed order.
    """

    length: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, scratch, twiddles, order = (k.pointer() for _ in range(5))
        frames, pitch, width = k.integer(), k.integer(), k.integer()
        length, half, stages = self.length, self.length // 2, self.length.bit_length() - 1
        lanes = min(isa.lanes, half)
        with k.loop(frames) as frame:
            with k.loop(2 * length, step=lanes) as at:
                (scratch + at * 4).store(k.constant(f32, 0, lanes))
            whole = width & -lanes
            for start, stop, step in (0, whole, lanes), (whole, width, 1):
                with k.loop(stop, start, step) as at:
                    (scratch + at * 4).store((source + frame * pitch + at * 4).load(f32, step))
            with k.loop(stages) as stage, k.loop(half, step=lanes) as at:
                before, after = (scratch + (turn & 1) * (8 * length) for turn in (stage, stage + 1))
                self._butterflies(before + at * 4, twiddles + (stage * length + at) * 4, after + at * 8, lanes)
            with k.loop(half + 1) as at:
                result = scratch + stages % 2 * 8 * length + (order + at * 4).load(i32)
                for part in range(2):
                    (target + (frame * (half + 1) + at) * 8 + 4 * part).store((result + part * 4 * length).load(f32))

    def _butterflies(self, source: Ptr, twiddles: Ptr, target: Ptr, lanes: int) -> None:
        half = 2 * self.length  # in bytes
        a_real, b_real, a_imaginary, b_imaginary = ((source + n * half).load(f32, lanes) for n in range(4))
        cosine, sine = twiddles.load(f32, lanes), (twiddles + half).load(f32, lanes)
        real, imaginary = a_real - b_real, a_imaginary - b_imaginary
        zipped = [lane + other for lane in range(lanes) for other in (0, lanes)]
        target.store((a_real + b_real).shuffle(zipped, fma(real, cosine, imaginary * sine)))
        (target + 2 * half).store((a_imaginary + b_imaginary).shuffle(zipped, fma(imaginary, cosine, -real * sine)))


@lru_cache(maxsize=4)
def _tables(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each stage's cosines and sines, and the byte at which each frequency ends up."""
    stages = np.arange(length.bit_length() - 1)[:, None]
    angles = (np.arange(length // 2) >> stages << stages) * (2 * np.pi / length)
    reversed_bits = ((np.arange(length // 2 + 1) >> stages & 1) << stages[::-1]).sum(0)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32), (4 * reversed_bits).astype(np.int32)


class FourierStep(NodeStep):
    banded = True

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        x, (_, length) = node.input(), integers(node.input(1))
        self._kernel, self._tables = Fourier(length), [constant(table) for table in _tables(length)]
        self.scratch = (Tensor("stages", COMPLEX64, (2, length)),)
        self.rows = x.size // (x.shape[-2] * x.shape[-1])
        self.label = f"fourier {length}"
        self.cycles = self.rows * length * (2 + length.bit_length() / 4)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        x = self.node.input()
        places = self.starts((x, *self.outputs), rows, at)
        sizes = len(rows), x.nbytes // self.rows, min(x.shape[-1], self._kernel.length)
        yield Call(self._kernel, (*places, at(self.scratch[0]), *self._tables, *sizes))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows)


def _refusal(node: Node) -> str | None:
    height, length = integers(node.input(1))
    if height > 1:
        return "only transforms along the last axis have a kernel"
    fits = 2 <= length <= LONGEST and length == power_below(length)
    return None if fits else f"its length is not a power of two from 2 to {LONGEST}"


@lowers(ops.Rfft2D, refusal=_refusal)
def _lower_fourier(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [FourierStep(nodes[0])]


@frozen
class Magnitude(Kernel):
    type: Type
    lanes: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, count, size = k.pointer(), k.pointer(), k.integer(), self.type.size
        with tiles(k, count, self.lanes) as at:
            pairs = abs((source + at * (2 * size)).load(self.type, 2 * self.lanes))
            (target + at * size).store(_hypotenuse(*(pairs.shuffle(range(n, len(pairs), 2)) for n in range(2))))


def _hypotenuse(a: Vec, b: Vec) -> Vec:
    """Both sides are first scaled by a power of two that keeps their squares in range."""
    # The larger one's exponent, held to where both that power and its inverse are normal floats.
    integer, one, top = (i32, 1 << 23, 255 << 23) if a.type is f32 else (i64, 1 << 52, 2047 << 52)
    bits = (maximum(a, b).view(integer) & top).clamp(one, top - 2 * one)
    inverse = (top - one - bits).view(a.type)
    x, y = a * inverse, b * inverse
    length = fma(x, x, y * y).apply("sqrt") * bits.view(a.type)
    return (a.equals(np.inf) | b.equals(np.inf)).select(a.like(np.inf), length)


class MagnitudeStep(NodeStep):
    def __init__(self, node: Node, isa: Isa) -> None:
        super().__init__(node)
        self._kernel = Magnitude(type_of(node.output.dtype), min(isa.lanes, power_below(node.output.size)))
        self.rows = node.output.size // self._kernel.lanes  # the last one takes what is left over
        self.label = "magnitude"
        self.cycles = 20 * self.rows

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        node, lanes, size = self.node, self._kernel.lanes, self._kernel.type.size
        start, stop = rows.start * lanes, node.output.size if rows.stop == self.rows else rows.stop * lanes
        yield Call(self._kernel, (at(node.input()) + 2 * size * start, at(node.output) + size * start, stop - start))


@lowers(ops.ComplexAbs, dtypes=(COMPLEX64, FLOAT32, COMPLEX128, FLOAT64))
def _lower_magnitude(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [MagnitudeStep(nodes[0], context.isa)]
