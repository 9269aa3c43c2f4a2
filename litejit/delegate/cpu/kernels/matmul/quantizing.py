"""The steps that quantize the input of dynamic-range layers, once for all the layers that read it.

Each of the input's equal parts has a scale and a zero point. A short part, such as a token's row, is done in one go,
and so can share a band with the step that makes it. An image's range is known only when it is whole. The layer
that makes it finds its extremes, or else its pieces are searched, and its values are then quantized in bands with the
layer that reads them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from litejit.codegen.dsl import Type, f32
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.hybrid import PIECE, ImageRanges, PieceExtremes, QuantizeRows, QuantizeRun
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.rows import shortest_band
from litejit.delegate.cpu.kernels.matmul.sum_formula import UNSCALED
from litejit.delegate.cpu.kernels.repeat import by_image, for_each
from litejit.delegate.cpu.steps import Call, Locator, Step
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div
from litejit.ops import Reshaping

SHORT_ROW = 256  # values, up to which the length of a row is compiled in
LARGE_PART = 4 * PIECE  # values, from which threads share the work on one part


class Quantized(NamedTuple):
    values: Tensor
    ranges: Tensor  # the scale and the zero point of each part


class _InputStep(Step):
    def __init__(self, layer: Layer, parts: int) -> None:
        self._x = x = layer.input
        self.nodes, self.inputs, self._length = (layer.node,), () if x.constant else (x,), x.size // parts

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows) if tensor is self._x else range(tensor.nbytes)


class _RowsStep(_InputStep):
    label = "quantize the input"

    def __init__(self, layer: Layer, result: Quantized, context: Context) -> None:
        self.outputs, self.rows = tuple(result), result.ranges.shape[0]
        super().__init__(layer, self.rows)
        self.cycles, self.least_rows = 3 * self._x.size / context.isa.lanes, shortest_band(self.rows, layer.batch)
        types, short = (context.stored(self._x), context.stored(result.values)), self._length <= SHORT_ROW
        self._kernel = QuantizeRows(*types, True, self._length if short else None)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        yield Call(self._kernel, (*self.starts((self._x, *self.outputs), rows, at), len(rows), self._length))


class _ExtremesStep(_InputStep):
    """Its rows are the pieces of all images."""

    label = "find the input's extremes"

    def __init__(self, layer: Layer, images: int, context: Context) -> None:
        super().__init__(layer, images)
        self._pieces, lanes = ceil_div(self._length, PIECE), context.isa.lanes
        self.rows, self.cycles = images * self._pieces, self._x.size / lanes
        self.outputs = (Tensor(self._x.name, f32.dtype, (images, self._pieces * 2 * lanes)),)
        self._kernel = PieceExtremes(context.stored(self._x))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return range(tensor.nbytes)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        def calls(image: int, own: range) -> list[Call]:
            source = at(self._x) + image * self._length * self._x.dtype.itemsize
            (target,) = self.starts(self.outputs, range(image * self._pieces + own.start, self.rows), at)
            return [Call(self._kernel, (source, target, own.start, len(own), self._length))]

        return by_image(rows, self._pieces, calls)


class _RangesStep(Step):
    """Also gives the factors by which `QuantizeRun` takes each image."""

    label = "find the input's scale"

    def __init__(self, layer: Layer, extremes: Tensor, result: Quantized, context: Context) -> None:
        self.factors = Tensor(result.ranges.name, f32.dtype, result.ranges.shape)
        self.nodes, self.inputs, self.outputs = (layer.node,), (extremes,), (result.ranges, self.factors)
        self.rows, self.cycles = result.ranges.shape[0], extremes.size / context.isa.lanes
        self._kernel = ImageRanges(context.stored(result.values))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        def calls(image: int) -> list[Call]:
            places = self.starts((*self.inputs, *self.outputs), range(image, image + 1), at)
            return [Call(self._kernel, (*places, self.inputs[0].shape[1]))]

        return for_each(rows, calls)


class _ImagesStep(_InputStep):
    """Its rows are the pixels of all images."""

    banded, label = True, "quantize the input"

    def __init__(self, layer: Layer, values: Tensor, factors: Tensor, context: Context) -> None:
        super().__init__(layer, factors.shape[0])
        self._depth, self._factors = layer.depth, factors
        self.inputs, self.outputs = (*self.inputs, factors), (values,)
        self.rows, self.cycles = values.size // layer.depth, 2 * values.size / context.isa.lanes
        self._kernel = QuantizeRun(context.stored(self._x), context.stored(values))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        pixels = self._length // self._depth

        def calls(image: int, own: range) -> list[Call]:
            places = self.starts((self._x, *self.outputs), range(image * pixels + own.start, self.rows), at)
            return [Call(self._kernel, (*places, at(self._factors) + 8 * image, len(own) * self._depth))]

        return by_image(rows, pixels, calls)


def quantize(layer: Layer, parts: int, type: Type, context: Context) -> tuple[list[Step], Quantized]:
    """The layer's input as integers of this type, and the steps that make them, unless an earlier layer has."""
    x = origin = layer.input
    while (node := context.graph.producers.get(origin)) and node in context.views and isinstance(node.op, Reshaping):
        origin = node.input()
    forms = {} if origin.variable else context.forms[origin]
    if (parts, type) in forms:
        return [], forms[parts, type]
    result = Quantized(Tensor(x.name, type.dtype, x.shape, UNSCALED), Tensor(x.name, f32.dtype, (parts, 2)))
    forms[parts, type] = result
    if x.size // parts < max(LARGE_PART, 2 * layer.depth):
        return [_RowsStep(layer, result, context)], result
    steps: list[Step] = []
    if not (extremes := Step in forms and forms[Step].find_extremes(parts)):
        steps.append(_ExtremesStep(layer, parts, context))
        (extremes,) = steps[0].outputs
    ranges = _RangesStep(layer, extremes, result, context)
    return [*steps, ranges, _ImagesStep(layer, result.values, ranges.factors, context)], result
