"""Strided views of tensors, and the moves between them, in which all regular data movement is expressed."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from litejit.graph import Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div


class Axis(NamedTuple):
    """`count` items, with the bytes from one to the next in the source and in the target."""

    count: int  # type: ignore[assignment]
    source: int
    target: int


def merge(axes: Iterable[Axis]) -> list[Axis]:
    """The same walk, outermost axis first, in as few axes as it can be."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == (axis.count * axis.source, axis.count * axis.target):
            merged[-1] = axis._replace(count=merged[-1].count * axis.count)
        elif axis.count != 1:
            merged.append(axis)
    return merged


def _span(offset: int, loops: Iterable[tuple[int, int]], size: int) -> range:
    reaches = [(count - 1) * stride for count, stride in loops]
    return range(offset + sum(min(r, 0) for r in reaches), offset + sum(max(r, 0) for r in reaches) + size)


@frozen
class View:
    """Some of a tensor's elements, as a NumPy array would describe them. Strides and the offset are in bytes."""

    tensor: Tensor
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor, shape: Shape | None = None) -> View:
        """All of a tensor, in its own shape or in another of the same size."""
        shape = tensor.shape if shape is None else shape
        strides = (math.prod(shape[axis + 1 :]) * tensor.dtype.itemsize for axis in range(len(shape)))
        return cls(tensor, shape, tuple(strides))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.tensor.dtype.itemsize

    @property
    def span(self) -> range:
        """From the first byte that it holds to the last."""
        return _span(self.offset, zip(self.shape, self.strides, strict=True), self.tensor.dtype.itemsize)

    def take(self, ranges: Sequence[range]) -> View:
        """These indices of the first axes."""
        pairs = list(zip([*ranges, *map(range, self.shape[len(ranges) :])], self.strides, strict=True))
        offset = self.offset + sum(indices.start * stride for indices, stride in pairs)
        return View(self.tensor, tuple(len(r) for r, _ in pairs), tuple(r.step * s for r, s in pairs), offset)

    def along(self, axis: int, indices: range) -> View:
        return self.take([*map(range, self.shape[:axis]), indices])

    def transpose(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def unfold(self, axis: int, outer: int, inner: int) -> View:
        """One axis as two."""
        shape, strides = self.shape, self.strides
        return replace(
            self,
            shape=(*shape[:axis], outer, inner, *shape[axis + 1 :]),
            strides=(*strides[:axis], inner * strides[axis], *strides[axis:]),
        )

    @property
    def keeps_to_pixels(self) -> bool:
        """Whether no axis runs from one pixel's channels on into the next one's, which `at_pitch` requires."""
        pixel = math.prod(self.tensor.shape[-1:]) * self.tensor.dtype.itemsize
        within = (int(math.fmod(stride, pixel)) for stride in self.strides)
        channels = _span(self.offset % pixel, zip(self.shape, within, strict=True), 1)
        return channels.start >= 0 and channels.stop <= pixel

    def at_pitch(self, pitch: int) -> View:
        """The same elements, if the tensor's pixels lie so many elements apart."""
        size, channels = self.tensor.dtype.itemsize, self.tensor.shape[-1]
        room = (pitch - channels) * size
        offset, *strides = (at + int(at / (channels * size)) * room for at in (self.offset, *self.strides))
        return replace(self, strides=tuple(strides), offset=offset)

    def broadcast(self, shape: Shape) -> View:
        strides = [0] * len(shape) + [s * (size > 1) for size, s in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=tuple(strides[len(strides) - len(shape) :]))


def pitchable(views: Iterable[View]) -> set[Tensor]:
    """The tensors whose pixels can have any pitch, as far as these views go."""
    regular = [(view.tensor, view.keeps_to_pixels) for view in views]
    return {tensor for tensor, _ in regular} - {tensor for tensor, keeps in regular if not keeps}


class Box(NamedTuple):
    """A walk over bytes from two offsets. Its axes are ordered so that the target's addresses only rise."""

    source: int
    target: int
    axes: list[Axis]

    @property
    def size(self) -> int:
        return math.prod(axis.count for axis in self.axes)

    @property
    def sources(self) -> range:
        """From the first byte that it reads to the last."""
        return _span(self.source, (axis[:2] for axis in self.axes), 1)

    def clip(self, start: int, stop: int) -> Iterator[Box]:
        """The parts that write these bytes of the target."""
        end = self.target + sum((axis.count - 1) * axis.target for axis in self.axes) + 1
        if start <= self.target and end <= stop:
            yield self
        elif start < end and self.target < stop:
            count, _, stride = self.axes[0]
            extent = end - self.target - (count - 1) * stride
            first = max(ceil_div(start - self.target, stride), 0)
            last = min((stop - self.target - extent) // stride, count - 1)
            if first <= last:
                yield self._items(first, last + 1)
            for edge in {first - 1, last + 1} - {-1, count}:
                yield from self._items(edge, edge + 1).clip(start, stop)

    def _items(self, start: int, stop: int) -> Box:
        outer, *inner = self.axes
        axes = [outer._replace(count=stop - start), *inner] if stop - start > 1 else inner
        return Box(self.source + start * outer.source, self.target + start * outer.target, axes)


class Move(NamedTuple):
    """target[...] = source, which is broadcast. A table maps each stored byte of the source to the target's."""

    source: View
    target: View
    table: bytes | None = None

    def box(self) -> Box:
        source, target = self.source.broadcast(self.target.shape), self.target
        axes = sorted(map(Axis, target.shape, source.strides, target.strides), key=lambda axis: -axis.target)
        return Box(source.offset, target.offset, merge([*axes, Axis(target.tensor.dtype.itemsize, 1, 1)]))
