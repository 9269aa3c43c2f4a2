"""The rows of a layer's input and output in memory, steps that make such rows, and the staging of an input."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import field, replace

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Vec, f16, i32
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import cover, vectors
from litejit.delegate.cpu.kernels.matmul.layouts import Plain, RowLayout
from litejit.delegate.cpu.kernels.matmul.tile_store import fill
from litejit.delegate.cpu.kernels.repeat import by_image
from litejit.delegate.cpu.steps import Address, Call, Kernel, Locator, Step, constant
from litejit.delegate.formulas.storage import restore, zero_point
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below

# Each band takes time to plan, and one that has several images takes the most.
MOST_BANDS = 512
MANY_IMAGES = 64  # a larger batch has only this many bands

_UNROLLED = 4  # vectors of one pixel


def shortest_band(rows: int, batch: int) -> int:
    return max(1, rows // (MOST_BANDS if batch <= MANY_IMAGES else MANY_IMAGES))


def padding_value(tensor: Tensor, context: Context) -> int:
    """What stands for zero among the inputs of a dot instruction."""
    return 0 if tensor.dtype.kind == "f" else zero_point(tensor, context.isa.byte)


class Padding:
    """What stands for zero around an image, as an int32 in memory.

    It is a constant, or the zero point that each image has in `ranges` when a dynamic-range layer has quantized it.
    """

    def __init__(self, value: int = 0, ranges: Tensor | None = None) -> None:
        self._constant, self.tensors = constant(np.array(value, np.int32)), (ranges,) if ranges else ()

    def address(self, image: int, at: Locator) -> Address:
        return at(self.tensors[0]) + 8 * image + 4 if self.tensors else self._constant


@frozen
class Rows:
    """A tensor as images of `height` rows each. An image's own rows start at `top`; those around hold `padding`."""

    tensor: Tensor
    layout: RowLayout
    height: int
    top: int = 0
    padding: Padding = field(default_factory=Padding)

    @classmethod
    def like(cls, x: Tensor, layout: RowLayout, images: int, height: int, padding: Padding, top: int = 0) -> Rows:
        """New memory for another form of `x`."""
        tensor = Tensor(x.name, np.dtype(np.uint8), (images, height, layout.row * layout.type.size))
        return cls(tensor, layout, height, top, padding)

    def by_pixels(self) -> Rows:
        """The same memory with a row for each pixel. It must be plain, with no padding."""
        return replace(self, layout=replace(self.layout, width=1), height=self.height * self.layout.width)

    @property
    def row_size(self) -> int:
        return self.layout.row * self.layout.type.size

    @property
    def pixel_size(self) -> int:
        return self.layout.stride * self.layout.type.size


@frozen
class FillRows(Kernel):
    """Rows of padding, or a part of one."""

    type: Type

    def emit(self, k: Function, isa: Isa) -> None:
        target, count, lanes = k.pointer(), k.integer(), isa.vector_size // self.type.size
        fill(target, count, k.pointer().load(i32).to(self.type).splat(lanes))


@frozen
class ConvertRows(Kernel):
    """`count` rows, from a tensor's `type` to that of a plain `layout` with no padding at their ends."""

    type: Type
    layout: RowLayout
    pitch: int = 0  # of the tensor's pixels

    @property
    def pixel_size(self) -> int:
        """In the tensor."""
        return (self.pitch or self.layout.channels) * self.type.size

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, count = k.pointer(), k.pointer(), k.integer()
        self._convert_pixels(isa, source, target, count * self.layout.width)

    def _convert_pixels(self, isa: Isa, source: Ptr, target: Ptr, count: int | Vec, unrolled: int = 1) -> None:
        channels = self.layout.channels
        if not self.pitch:
            self._convert_run(isa, source, target, count * channels, unrolled)
            return
        size, width = self.layout.type.size, min(power_below(channels), isa.vector_size // self.layout.type.size)
        with source.k.loop(count) as number:
            pixel, place = source + number * self.pixel_size, target + number * (channels * size)
            if channels > _UNROLLED * width:
                self._convert_run(isa, pixel, place, channels, unrolled)
            else:
                for index in cover(channels, width):
                    values = (pixel + index * self.type.size).load(self.type, width)
                    (place + index * size).store(self._convert(isa, values))

    def _convert(self, isa: Isa, values: Vec) -> Vec:
        if values.type is f16 and self.layout.type is not f16:
            values = isa.from_half(values)
        return isa.convert(restore(values, isa.byte) if values.type.size == 1 else values, self.layout.type)

    def _convert_run(self, isa: Isa, source: Ptr, target: Ptr, length: int | Vec, unrolled: int = 1) -> None:
        size = self.layout.type.size
        lanes = unrolled * isa.vector_size // size
        for index, count in vectors(source.k, length, lanes):
            values = (source + index * self.type.size).load(self.type, lanes, count)
            (target + index * size).store(self._convert(isa, values), count)


class RowStep(Step):
    """A step that computes `batch` images of `height` rows into `target`, and fills the rows of padding around them.

    `period` is as a `Layer`'s.
    """

    banded = True

    def __init__(self, target: Rows, batch: int, height: int, period: int) -> None:
        self.target, self._height, self._period = target, height, period
        self.outputs, self.rows = (target.tensor,), batch * target.height
        self.least_rows = shortest_band(self.rows, batch)

    @abstractmethod
    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        """The calls for some rows of one image, which go `offset` elements into the target."""

    @abstractmethod
    def reads(self, tensor: Tensor, first: tuple[int, int], last: tuple[int, int]) -> range:
        """The bytes of an input that are read for all rows from `first` to `last`, each an image and a row."""

    def needs(self, tensor: Tensor, rows: range) -> range:
        def nearest(row: int) -> tuple[int, int]:
            image, row = divmod(row, self.target.height)
            return image, min(max(row - self.target.top, 0), self._height - 1)

        return self.reads(tensor, nearest(rows[0]), nearest(rows[-1]))

    def cost(self, rows: range) -> float:
        def computed(before: int) -> int:
            images, row = divmod(before, self.target.height)
            return images * self._height + min(max(row - self.target.top, 0), self._height)

        return self.cycles * (computed(rows.stop) - computed(rows.start)) / computed(self.rows)

    def padded(self, columns: range) -> range:
        """The elements of a row of padding that these columns fill."""
        return range(0 if columns.start else self.target.layout.row)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        height, period = self.target.height, self._period

        def run(number: int, part: range) -> Iterator[Call]:
            return by_image(part, height, lambda image, own: self._image(number * period + image, own, columns, at))

        return by_image(rows, period * height, run)

    def _image(self, image: int, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        target, length = self.target, self.target.layout.row
        start, stop = (min(max(row, rows.start), rows.stop) for row in (target.top, target.top + self._height))
        if start < stop:
            offset = (image * target.height + start) * length
            yield from self.compute(image, range(start - target.top, stop - target.top), offset, columns, at)
        for empty in range(rows.start, start), range(stop, rows.stop):
            if empty and (part := self.padded(columns)):
                type, padding = target.layout.type, target.padding.address(image, at)
                runs = [(empty.start, len(empty) * length)] if len(part) == length else [(n, len(part)) for n in empty]
                for row, count in runs:
                    address = at(target.tensor) + ((image * target.height + row) * length + part.start) * type.size
                    yield Call(FillRows(type), (address, count, padding))


class StagingStep(RowStep):
    """Copies `x`, whose images have `height` rows, into the type and the layout that a layer's kernel reads."""

    label = "stage the input"

    def __init__(self, node: Node, x: Tensor, height: int, kernel: ConvertRows, target: Rows) -> None:
        images = target.tensor.nbytes // (target.height * target.row_size)
        super().__init__(target, images, height, images)
        self.nodes, self.inputs = (node,), (x, *target.padding.tensors)
        self.cycles = target.tensor.nbytes * (1 + target.layout.group) / 64
        self._kernel, self._row_size = kernel, target.layout.width * kernel.pixel_size
        layout = target.layout
        unpadded = isinstance(layout, Plain) and not (layout.left or layout.right or layout.pitch or target.top)
        if unpadded and target.height == height:
            self.converts = layout.type

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        source = at(self.inputs[0]) + (image * self._height + rows.start) * self._row_size
        target = at(self.target.tensor) + offset * self.target.layout.type.size
        yield Call(self._kernel, (source, target, len(rows), self.target.padding.address(image, at)))

    def reads(self, tensor: Tensor, first: tuple[int, int], last: tuple[int, int]) -> range:
        if tensor is not self.inputs[0]:
            return range(tensor.nbytes)
        start, end = (image * self._height + row for image, row in (first, last))
        return range(start * self._row_size, (end + 1) * self._row_size)
