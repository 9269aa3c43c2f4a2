"""Kernels that copy rows of a tensor into the padded form, and the type, that a convolution reads."""

from __future__ import annotations

from dataclasses import dataclass

from litejit.codegen.dsl import Function, Ptr, Type, Vec, concat, f16, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.convolution.layouts import Interleaved, Layout, Plain
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.steps import Kernel
from litejit.delegate.cpu.storage import restore
from litejit.graph.sizes import round_up


def _fill(target: Ptr, count: int, padding: Vec) -> None:
    size = padding.type.size
    whole = count - count % len(padding)
    if whole:
        with target.k.loop(whole * size, step=len(padding) * size) as offset:
            (target + offset).store(padding)
    if count > whole:
        (target + whole * size).store(padding, count - whole)


def pad_plane(plane: Ptr, layout: Interleaved, padding: Vec) -> None:
    """Fill the groups on both sides that hold no pixel."""
    end = (layout.left + round_up(layout.width, layout.group)) * layout.lanes
    _fill(plane, layout.left * layout.lanes, padding)
    _fill(plane + end * layout.type.size, layout.plane - end, padding)


@dataclass(frozen=True)
class Fill(Kernel):
    """Whole rows of padding."""

    type: Type

    def emit(self, k: Function, isa: Isa) -> None:
        target, count, lanes = k.pointer(), k.integer(), isa.vector_size // self.type.size
        padding = k.integer().to(self.type).splat(lanes)
        for start, part in vectors(k, count, lanes):
            (target + start * self.type.size).store(padding, part)


@dataclass(frozen=True)
class Stage(Kernel):
    """`count` rows, from a tensor's `type` to `layout`."""

    type: Type
    layout: Layout

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, count, layout = k.pointer(), k.pointer(), k.integer(), self.layout
        padding = k.integer().to(layout.type).splat(isa.vector_size // layout.type.size)
        length = layout.width * layout.channels
        if isinstance(layout, Plain) and layout.row == length:
            self._convert_run(isa, source, target, count * length)
            return
        with k.loop(count) as row:
            pixels, padded = source + row * (length * self.type.size), target + row * (layout.row * layout.type.size)
            if isinstance(layout, Interleaved):
                self._interleave(isa, layout, pixels, padded, padding)
            else:
                left = layout.left * layout.channels
                _fill(padded, left, padding)
                self._convert_run(isa, pixels, padded + left * layout.type.size, length)
                _fill(padded + (left + length) * layout.type.size, layout.right * layout.channels, padding)

    def _convert(self, isa: Isa, values: Vec) -> Vec:
        if values.type is f16 and self.layout.type is not f16:
            values = isa.from_half(values)
        return isa.convert(restore(values, isa.byte) if values.type.size == 1 else values, self.layout.type)

    def _convert_run(self, isa: Isa, source: Ptr, target: Ptr, length: int | Vec) -> None:
        size = self.layout.type.size
        lanes = isa.vector_size // size
        for index, count in vectors(source.k, length, lanes):
            values = (source + index * self.type.size).load(self.type, lanes, count)
            (target + index * size).store(self._convert(isa, values), count)

    def _interleave(self, isa: Isa, layout: Interleaved, source: Ptr, target: Ptr, padding: Vec) -> None:
        k, lanes, group, size = source.k, layout.lanes, layout.group, layout.type.size
        pixel_size = layout.channels * self.type.size

        def move(pixels: Ptr, plane: Ptr, first: int | Vec, count: int) -> None:
            start = pixels + first * pixel_size
            parts = [(start + x * pixel_size).load(self.type, lanes, layout.channels) for x in range(count)]
            values = self._convert(isa, concat(parts).part(0, group * lanes))
            picks = [x * lanes + lane if x < count else group * lanes for lane in range(lanes) for x in range(group)]
            (plane + (first + layout.left) * (lanes * size)).store(values.shuffle(picks, padding))

        whole = layout.width - layout.width % group
        with k.loop(layout.vectors) as vector:
            pixels = source + minimum(vector * lanes, max(0, layout.channels - lanes)) * self.type.size
            plane = target + vector * (layout.plane * size)
            with k.loop(whole, step=group) as first:
                move(pixels, plane, first, group)
            if whole < layout.width:
                move(pixels, plane, whole, layout.width - whole)
            pad_plane(plane, layout, padding)
