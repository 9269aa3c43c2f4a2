"""The rows of a layer's input and output in memory, and the step that stages an input."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import Layer, by_image
from litejit.delegate.cpu.kernels.convolution.layouts import Layout, Plain
from litejit.delegate.cpu.kernels.convolution.output import padding_value
from litejit.delegate.cpu.kernels.convolution.staging import Fill, Stage
from litejit.delegate.cpu.steps import Call, Locator, Step
from litejit.graph import Node, Tensor


@dataclass(frozen=True)
class Rows:
    """A tensor as images of `height` rows each. Row `top` is an image's first; the rows around it are padding."""

    tensor: Tensor
    layout: Layout
    height: int
    top: int = 0
    padding: int = 0

    @classmethod
    def staged(cls, reader: Layer, layout: Layout, context: Context) -> Rows:
        """New memory for exactly the rows that a layer's windows pass over."""
        height = reader.vertical.extent
        tensor = Tensor(reader.input.name, np.dtype(np.uint8), (reader.batch, height, layout.row * layout.type.size))
        return cls(tensor, layout, height, reader.vertical.before, padding_value(reader.input, context))

    @classmethod
    def of_result(cls, layer: Layer, tail: Sequence[Node], context: Context) -> Rows:
        """The tensor that a layer gives, after the nodes of its tail."""
        result = (layer.node, *tail)[-1].output
        return cls(
            result, Plain(context.stored(result), layer.channels, layer.horizontal.output), layer.vertical.output
        )

    @property
    def row_size(self) -> int:
        return self.layout.row * self.layout.type.size


class RowStep(Step):
    """A step that makes the rows of `target` from images of `height` rows, and fills its rows of padding."""

    banded = True

    def __init__(self, target: Rows, batch: int, height: int) -> None:
        self.target, self._height = target, height
        self.outputs, self.rows = (target.tensor,), batch * target.height

    @abstractmethod
    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        """The calls for some rows of one image, which go `offset` elements into the target."""

    @abstractmethod
    def reads(self, tensor: Tensor, first: tuple[int, int], last: tuple[int, int]) -> range:
        """The bytes that are read for all from one image and row to another."""

    def needs(self, tensor: Tensor, rows: range) -> range:
        def nearest(row: int) -> tuple[int, int]:
            image, row = divmod(row, self.target.height)
            return image, min(max(row - self.target.top, 0), self._height - 1)

        return self.reads(tensor, nearest(rows[0]), nearest(rows[-1]))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        target, length = self.target, self.target.layout.row
        for image, own in by_image(rows, target.height):
            start, stop = (min(max(row, own.start), own.stop) for row in (target.top, target.top + self._height))
            if start < stop:
                offset = (image * target.height + start) * length
                yield from self.compute(image, range(start - target.top, stop - target.top), offset, columns, at)
            for empty in range(own.start, start), range(stop, own.stop):
                if empty and not columns.start:
                    address = at(target.tensor) + (image * target.height + empty.start) * target.row_size
                    yield Call(Fill(target.layout.type), (address, len(empty) * length, target.padding))


class StageStep(RowStep):
    def __init__(self, layer: Layer, target: Rows, context: Context) -> None:
        super().__init__(target, layer.batch, layer.vertical.size)
        self.nodes, self.inputs, self.label = (layer.node,), (layer.input,), "stage the input"
        self.cycles = target.tensor.nbytes * (1 + target.layout.group) / 64
        self._kernel = Stage(context.stored(layer.input), target.layout)
        self._row_size = layer.input.nbytes // (layer.batch * self._height)

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        source = at(self.inputs[0]) + (image * self._height + rows.start) * self._row_size
        target = at(self.target.tensor) + offset * self.target.layout.type.size
        yield Call(self._kernel, (source, target, len(rows), self.target.padding))

    def reads(self, tensor: Tensor, first: tuple[int, int], last: tuple[int, int]) -> range:
        start, end = (image * self._height + row for image, row in (first, last))
        return range(start * self._row_size, (end + 1) * self._row_size)
