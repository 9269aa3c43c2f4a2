"""Copying a convolution's input into the padded form that its kernel reads."""

from __future__ import annotations

from dataclasses import replace

from litejit.codegen.dsl import Function, Ptr, Sizes, Type, Var, Vec, concat, f32, i32, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved, Plain
from litejit.delegate.cpu.kernels.matmul.rows import ConvertRows, Rows, StagingStep
from litejit.delegate.cpu.kernels.matmul.tile_store import fill, pad_plane
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up
from litejit.ops import Window


def padded_layout(horizontal: Window, type: Type, channels: int) -> Plain:
    return Plain(type, channels, horizontal.size, horizontal.before, horizontal.after)


def over_padding(window: Window) -> Window:
    """The same window on an input that already has its padding."""
    return window._replace(size=window.before + window.size + window.after, before=0)


def pad_floats(node: Node, x: Tensor, vertical: Window, horizontal: Window, context: Context) -> StagingStep:
    """The step that gives a batch of float images as a float32 tensor with the padding of these windows."""
    layout = padded_layout(horizontal, f32, x.shape[-1])
    height, width = over_padding(vertical).size, over_padding(horizontal).size
    padded = Rows(Tensor(x.name, f32.dtype, (x.shape[0], height, width, x.shape[-1])), layout, height, vertical.before)
    return StagingStep(node, x, vertical.size, PadRows(context.stored(x), layout), padded)


@frozen
class PadRows(ConvertRows):
    """To any layout. Its last argument is the address of the `Padding`."""

    def emit(self, k: Function, isa: Isa) -> None:
        layout = self.layout
        length = layout.width * layout.channels
        if isinstance(layout, Plain) and layout.row == length:
            super().emit(k, isa)
            return
        source, target, count = k.pointer(), k.pointer(), k.integer()
        padding = k.pointer().load(i32).to(layout.type).splat(isa.vector_size // layout.type.size)
        planes = Var(target.address)
        with k.loop(count) as row:
            pixels = source + row * (layout.width * self.pixel_size)
            if isinstance(layout, Interleaved):
                self._interleave(isa, layout, pixels, planes, padding)
            else:
                padded, left = target + row * (layout.row * layout.type.size), layout.left * layout.channels
                fill(padded, left, padding)
                self._convert_pixels(
                    isa, pixels, padded + left * layout.type.size, layout.width, 1 + 3 * isa.load_store
                )
                fill(padded + (left + length) * layout.type.size, layout.right * layout.channels, padding)

    def generalized(self, size: Sizes, isa: Isa) -> PadRows:
        if self.pitch or (isinstance(self.layout, Plain) and not isa.masks):
            return self
        return replace(self, layout=replace(self.layout, channels=size(self.layout.channels, isa.lanes)))

    def _interleave(self, isa: Isa, layout: Interleaved, source: Ptr, planes: Var, padding: Vec) -> None:
        """`planes` is the address of the next plane to write."""
        k, lanes, group, size = source.k, layout.lanes, layout.group, layout.type.size
        pixel_size, span = self.pixel_size, len(padding) // lanes  # pixels in a vector

        def move(pixels: Ptr, plane: Ptr, first: int | Vec, count: int) -> None:
            start = pixels + first * pixel_size
            parts = [(start + x * pixel_size).load(self.type, lanes, min(lanes, layout.channels)) for x in range(count)]
            values = self._convert(isa, concat(parts).part(0, len(padding)))
            order = ((x, lane) for at in range(0, span, group) for lane in range(lanes) for x in range(at, at + group))
            values = values.shuffle([x * lanes + lane if x < count else len(padding) for x, lane in order], padding)
            (plane + (first + layout.left) * (lanes * size)).store(values, round_up(count, group) * lanes)

        whole = layout.width - layout.width % span
        with k.loop(layout.channels, step=lanes) as channel:
            pixels = source + minimum(channel, max(layout.channels, lanes) - lanes) * self.type.size
            plane = Ptr.at(planes.value)
            planes.value += layout.plane * size
            with k.loop(whole, step=span) as first:
                move(pixels, plane, first, span)
            if whole < layout.width:
                move(pixels, plane, whole, layout.width - whole)
            pad_plane(plane, layout, padding)
