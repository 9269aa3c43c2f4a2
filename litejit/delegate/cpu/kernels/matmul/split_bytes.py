"""int16 layers whose sums could pass 32 bits. The inputs' high bytes and their low bytes are multiplied apart.

Both go through one layer with twice the pixels, which reads the weights once, and on an 8-bit dot if those fit it. The
two sums are then joined in 64 bits. In a pointwise layer the two parts alternate pixel by pixel, so that the three
steps can run in bands. Otherwise the low bytes are a second batch of images.

Where the sums of a byte could pass 32 bits too, as in a deep product of two int16 tensors, there are more parts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Vec, i8, i16, i32, i64, u8
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.matmul.dots import integer_dot, wide_dot
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import shortest_band
from litejit.delegate.cpu.kernels.matmul.sum_formula import UNSCALED, SumFormula
from litejit.delegate.cpu.steps import Address, Call, Kernel, Locator, Step, constant
from litejit.delegate.formulas.expression import Formula
from litejit.graph import Tensor
from litejit.graph.frozen import frozen

PARTS = 2, 4, 8
_ZEROS = {i16: (0, 0), u8: (128, 0), i8: (0, -128)}  # what is added to the high byte and to the low one to store them


def largest_norm(parts: int) -> int:
    """Of one channel's weights, with which the sums of each part fit in 32 bits."""
    return 2**31 >> 16 // parts


def _places(k: Function, count: int) -> tuple[list[Ptr], Vec]:
    """Takes the address of the highest part, the bytes from part to part, and those from pixel to pixel."""
    first, distance = k.pointer(), k.integer()
    return [first + distance * number for number in range(count)], k.integer()


@frozen
class SplitBytes(Kernel):
    type: Type
    depth: int
    parts: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, count, (parts, stride) = k.pointer(), k.integer(), _places(k, self.parts)
        lanes, bits = isa.vector_size // 2, 16 // self.parts
        with k.loop(count) as pixel:
            for start, length in vectors(k, self.depth, lanes):
                x = (source + (pixel * self.depth + start) * 2).load(i16, lanes, length)
                values = [x >> 16 - bits, *(x >> shift & (1 << bits) - 1 for shift in range(16 - 2 * bits, -1, -bits))]
                for part, value, zero in zip(parts, values, _ZEROS[self.type] * (self.parts // 2), strict=True):
                    (part + pixel * stride + start * self.type.size).store((value + zero).to(self.type), length)


@frozen
class JoinSums(Kernel):
    """Its table has a row that is added to the low sums, and then one for each of the formula's parameters."""

    channels: int
    formula: Formula
    parameters: int
    parts: int

    def emit(self, k: Function, isa: Isa) -> None:
        target, count, (parts, stride) = k.pointer(), k.integer(), _places(k, self.parts)
        table = k.pointer()
        with k.loop(count) as pixel:
            rows = [part + pixel * stride for part in parts]
            rows += [table + 4 * self.channels * row for row in range(1 + self.parameters)]
            for start, length in vectors(k, self.channels, isa.lanes):
                values = [(row + 4 * start).load(i32, isa.lanes, length) for row in rows]
                (*higher, low), (addend, *parameters) = values[: self.parts], values[self.parts :]
                sums = (low + addend).to(i64)
                for number, part in enumerate(reversed(higher), 1):
                    sums += part.to(i64) << 16 // self.parts * number
                result = self.formula.apply(isa, table, [sums, *parameters]).to(i16)
                (target + (pixel * self.channels + start) * 2).store(result, length)


class _PartsStep(Step):
    """Passes between the pixels of an int16 tensor and those of one that has several `parts` for each."""

    def __init__(self, layer: Layer, whole: Tensor, parts: Tensor, channels: int) -> None:
        self._whole, self._parts, self._alternate = whole, parts, layer.pointwise
        self.nodes, self.rows = (layer.node,), whole.size // channels
        self.least_rows = shortest_band(self.rows, layer.batch)

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows) if self._alternate or tensor is self._whole else range(tensor.nbytes)

    def _arguments(self, rows: range, at: Locator) -> tuple[Address | int, ...]:
        count = self._parts.shape[0]
        size = self._parts.nbytes // (count * self.rows)
        stride, distance = (count * size, size) if self._alternate else (size, size * self.rows)
        return *self.starts([self._whole], rows, at), len(rows), at(self._parts) + rows.start * stride, distance, stride


class _SplitStep(_PartsStep):
    label = "split into high bytes and low"

    def __init__(self, layer: Layer, parts: Tensor, type: Type) -> None:
        super().__init__(layer, x := layer.input, parts, layer.depth)
        self.inputs, self.outputs, self.banded = () if x.constant else (x,), (parts,), layer.pointwise
        self.cycles, self._kernel = x.nbytes / 16, SplitBytes(type, layer.depth, parts.shape[0])

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        yield Call(self._kernel, self._arguments(rows, at))


class _JoinStep(_PartsStep):
    banded, label = True, "join the sums"

    def __init__(self, layer: Layer, parts: Tensor, formula: Formula, table: np.ndarray, isa: Isa) -> None:
        super().__init__(layer, layer.output, parts, layer.channels)
        self.inputs, self.outputs = (parts,), (layer.output,)
        self.cycles = layer.output.size / isa.lanes * formula.cost / 2
        self._kernel, self._table = JoinSums(layer.channels, formula, len(table) - 1, parts.shape[0]), constant(table)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        yield Call(self._kernel, (*self._arguments(rows, at), self._table))


@frozen
class _Unchanged(Formula):
    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return values[0]


def prepare(layer: Layer, requantization: SumFormula, count: int, context: Context) -> tuple[list[Step], LayerPlan]:
    """In `count` parts. The sums of `requantization` start from zero, and its formula takes them in 64 bits."""
    x, y, weights = layer.input, layer.output, layer.weights
    in_bytes = count == 2 and layer.constant and layer.matrices == 1 and weights.tensor.dtype.itemsize == 1
    dot = (integer_dot if in_bytes else wide_dot)(layer, context.isa)
    high, low = zeros = _ZEROS[dot.inputs]
    totals = weights.remember("sums", weights.sums) if any(zeros) else np.zeros(1, np.int64)

    parts = Tensor(x.name, dot.inputs.dtype, (count, x.size), UNSCALED)
    sums = Tensor(y.name, i32.dtype, (count, y.size))
    images, rows = (count, 1) if layer.matrices == 1 else (1, count)
    larger = replace(layer, batch=images * layer.batch, height=rows * layer.height)
    # Each part's images are padded with its own zero, which is given as a dynamic-range layer's zero points are.
    padding = np.array([(0, high), (0, low)] * (count // 2), np.int32).repeat(layer.batch, 0)
    ranges = Tensor(x.name, padding.dtype, padding.shape, data=padding) if layer.padded else None
    both = replace(larger, input=parts, output=sums, ranges=ranges).stacked()

    table = np.zeros((1 + requantization.length, layer.channels), np.int32)
    for row, values in zip(table, [(high - low) * totals, *requantization.parameters()[1:]], strict=True):
        row[:] = np.ravel(values)[: layer.channels]
    unchanged = SumFormula(_Unchanged(), 0, lambda: [-high * totals], ("split", high))
    join = _JoinStep(layer, sums, requantization.formula, table, context.isa)
    return [_SplitStep(layer, parts, dot.inputs)], LayerPlan(both, (), dot, unchanged, following=(join,))
