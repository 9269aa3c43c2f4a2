"""The steps that run `Gemm` and `Depthwise`: their tiles, their packed weights and their calls."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.driver import Region
from litejit.delegate.cpu.kernels.convolution import tiling
from litejit.delegate.cpu.kernels.convolution.blocks import Packed, pack
from litejit.delegate.cpu.kernels.convolution.depthwise import Depthwise, cover, patterns
from litejit.delegate.cpu.kernels.convolution.gemm import Gemm, Walk
from litejit.delegate.cpu.kernels.convolution.layouts import Interleaved, Plain
from litejit.delegate.cpu.kernels.convolution.output import REQUANTIZING, Output
from litejit.delegate.cpu.kernels.convolution.rows import Rows, RowStep
from litejit.delegate.cpu.steps import Address, Call, Locator
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div, power_below, share

CHUNK_SIZE = 256 * 1024  # bytes of input and output that stay in cache while every block of channels passes over them
CHUNK_PIXELS = 96  # but enough pixels to pay for reading the weights again
PREFETCHED = 8 * 1024  # bytes of weights from which a layer prefetches
STREAMED = 512 * 1024  # and from which they will not have arrived before it starts
FAR = 2 * 1024 * 1024  # bytes from which a tensor is worth prefetching too
LEAD = 16 * 1024  # and how far ahead, where it is passed over only once


class LayerStep(RowStep):
    packed: Packed

    def __init__(self, source: Rows, output: Output, target: Rows) -> None:
        layer = output.layer
        super().__init__(target, layer.batch, layer.vertical.output)
        self.source, self.output, self.layer = source, output, layer
        self.nodes, self.inputs, self.macs = output.nodes, (source.tensor, *output.tensors), layer.macs

    def reads(self, tensor: Tensor, first: tuple[int, int], last: tuple[int, int]) -> range:
        spans = []
        if tensor is self.source.tensor:
            spans.append((self._input(*first), self._input(*last) + self.layer.vertical.span * self.source.row_size))
        if tensor in self.output.tensors:
            start, end = (image * self._height + row for image, row in (first, last))
            spans.append((start * tensor.nbytes // self.rows, (end + 1) * tensor.nbytes // self.rows))
        return range(min(start for start, _ in spans), max(stop for _, stop in spans))

    def _input(self, image: int, row: int) -> int:
        return (image * self.source.height + row * self.layer.vertical.stride) * self.source.row_size

    def _operands(self, image: int, row: int, columns: range, at: Locator) -> tuple[Address, Address, int]:
        return at(self.source.tensor) + self._input(image, row), self.packed.entry(columns.start), len(columns)


class GemmStep(LayerStep):
    def __init__(self, source: Rows, output: Output, target: Rows, dot: Dot, isa: Isa) -> None:
        super().__init__(source, output, target)
        layer, layout, lanes = self.layer, target.layout, isa.lanes
        width, channels = layer.horizontal.output, layer.group_channels
        pixel_size = layer.depth * dot.inputs.size
        line_stride, pixel_stride = layer.vertical.stride * source.row_size, layer.horizontal.stride * pixel_size
        if width == 1:
            pixel_stride = line_stride
        self._is_run = isinstance(layout, Plain) and line_stride == width * pixel_stride
        walk = self._walk(dot, pixel_size)
        self._steps = math.prod(count for count, _ in walk)

        line = tiling.typical_run(self._height, width) if self._is_run else width
        tile = tiling.gemm_tile(isa, dot, self._steps, ceil_div(channels, lanes), line, layout.group, self._is_run)
        self.packed = output.remembered(
            (dot, walk, tile.vectors, layout if isinstance(layout, Interleaved) else None),
            lambda: self._pack(dot, walk, tile.vectors, lanes),
        )
        stored = tile.vectors * lanes if isinstance(layout, Interleaved) else channels
        self._kernel = Gemm(
            dot=dot,
            pixels=tile.pixels,
            counts=tuple(min(lanes, stored - vector * lanes) for vector in range(tile.vectors)),
            walk=walk,
            pixel_stride=pixel_stride,
            width=None if self._is_run else width,
            line_stride=0 if self._is_run else line_stride,
            has_extras=self.packed.has_extras,
            prefetches=int(self.packed.size >= PREFETCHED),
            finish=output.finish(self.packed),
        )
        if self.packed.size >= STREAMED:
            self._kernel = replace(self._kernel, prefetches=self._kernel.lines_to_keep_up(layer.pixels))
        self.columns, self.weight_size = self.packed.count, self.packed.size
        self.least_rows = ceil_div(min(CHUNK_PIXELS, max(2 * tile.pixels, self.packed.size // 512)), width)
        self.cycles = layer.pixels * (
            layer.groups * tile.cycles + layer.channels / lanes * (output.cost - REQUANTIZING) / 2
        )
        self.label = (
            f"{layer.vertical.kernel}x{layer.horizontal.kernel} gemm, tile {tile.pixels}x{tile.vectors * lanes}"
        )
        row_size = line_stride + target.row_size
        self._chunk = max(CHUNK_SIZE // row_size, ceil_div(CHUNK_PIXELS, width)) if self.columns > 1 else self.rows

    def _walk(self, dot: Dot, pixel_size: int) -> Walk:
        """Rows of the window, then runs of inputs that lie together in one row, then dots along a run."""
        layer = self.layer
        vertical, horizontal, depth = layer.vertical, layer.horizontal, layer.group_depth
        loops = [
            (vertical.kernel, vertical.dilation * self.source.row_size),
            (horizontal.kernel, horizontal.dilation * pixel_size),
        ]
        while loops and (loops[-1][0] == 1 or loops[-1][1] == depth * dot.inputs.size):
            depth *= loops.pop()[0]
        return (*loops, (ceil_div(depth, dot.depth), dot.group_size))

    def _pack(self, dot: Dot, walk: Walk, vectors: int, lanes: int) -> Packed:
        layer, weights = self.layer, self.layer.weights()
        runs = weights.reshape(layer.channels, self._steps // walk[-1][0], -1)
        padded = np.pad(runs, [(0, 1), (0, 0), (0, -runs.shape[2] % dot.depth)])  # channel -1 is zeros
        channels, outputs = self.target.layout.blocks(layer.groups, vectors, lanes)
        # Moving a dot's weights as one word is several times faster than moving them singly.
        words = padded.reshape(len(padded), -1).view(f"V{dot.depth * padded.itemsize}")
        steps = np.ascontiguousarray(words[channels].swapaxes(1, 2)).view(padded.dtype)
        reads = sum(np.ix_(*(np.arange(count) * stride for count, stride in walk)), np.zeros(1, np.int64)).ravel()
        inputs = channels[:, 0] // layer.group_channels * layer.group_depth * dot.inputs.size
        return pack(steps, dot, reads, self.output.parameters(weights, channels), inputs, outputs)

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        width, chunks = self.layer.horizontal.output, ceil_div(len(rows), self._chunk)
        for chunk in (share(rows, number, chunks) for number in range(chunks)):
            kernel, count = self._kernel, len(chunk) * width if self._is_run else len(chunk)
            if self._is_run and count < kernel.pixels:
                kernel = replace(kernel, pixels=power_below(count))
            slots = len(columns) * ceil_div(len(chunk) * width, kernel.pixels) * kernel.slots
            start = offset + (chunk.start - rows.start) * self.target.layout.row
            output = self.output.arguments(at(self.target.tensor), start, at)
            operands = self._operands(image, chunk.start, columns, at)
            spare = self._coming(operands[0], output[0], len(chunk))
            stream = self.packed.stream(columns, slots)._replace(lines=kernel.prefetches, spare=spare)
            yield Call(kernel, (*operands, count, *output), stream)

    def _coming(self, x: Address, y: Address, rows: int) -> tuple[Address, int] | None:
        """The next rows of the input or of the output, whichever has more bytes to come from beyond the caches."""
        sides = (self.source, x, rows * self.layer.vertical.stride), (self.target, y, rows)
        far = [
            (address, count * side.row_size)
            for side, address, count in sides
            if side.tensor.nbytes > FAR and address.buffer.region != Region.SCRATCH
        ]
        if not far:
            return None
        address, size = max(far, key=lambda part: part[1])
        return address + (size if self.columns > 1 else LEAD), size


class DepthwiseStep(LayerStep):
    def __init__(self, source: Rows, output: Output, target: Rows, dot: Dot, isa: Isa) -> None:
        super().__init__(source, output, target)
        layer, layout = self.layer, source.layout
        assert isinstance(layout, Interleaved)
        vertical, horizontal = layer.vertical, layer.horizontal
        height, width = tiling.depthwise_tile(isa, dot, horizontal.output, horizontal.stride)
        self.packed = output.remembered((dot, layout, horizontal, vertical.dilation), lambda: self._pack(dot, layout))
        self._kernel = Depthwise(
            dot=dot,
            height=height,
            width=width,
            source=layout,
            horizontal=horizontal,
            taps=vertical.kernel,
            stride=vertical.stride,
            dilation=vertical.dilation,
            has_extras=self.packed.has_extras,
            finish=output.finish(self.packed),
        )
        self.columns, self.weight_size, self.least_rows = self.packed.count, self.packed.size, height
        dots = vertical.kernel * (len(cover(horizontal, dot.depth, 0)) + 0.4 * horizontal.stride)
        self.cycles = layer.pixels * layout.vectors * (dots * dot.cycles + output.cost * 0.6)
        self.label = f"{vertical.kernel}x{horizontal.kernel} depthwise, tile {height}x{width}x{layout.lanes}"

    def _pack(self, dot: Dot, layout: Interleaved) -> Packed:
        vertical, weights = self.layer.vertical, self.layer.weights()[..., 0]
        channels, outputs = self.target.layout.blocks(1, 1, layout.lanes)
        padded = np.pad(weights, [(0, 1), (0, 0), (0, 1)])  # channel -1 and tap -1 are zeros
        taps = padded[:, :, patterns(self.layer.horizontal, dot.depth)]
        steps = taps[channels].transpose(0, 2, 3, 1, 4).reshape(len(channels), vertical.kernel, -1)
        reads = np.arange(vertical.kernel) * vertical.dilation * self.source.row_size
        inputs = np.arange(len(channels)) * layout.plane * layout.type.size
        return pack(steps, dot, reads, self.output.parameters(weights, channels), inputs, outputs)

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        kernel = self._kernel if len(rows) >= self._kernel.height else replace(self._kernel, height=1)
        output = self.output.arguments(at(self.target.tensor), offset, at)
        yield Call(
            kernel, (*self._operands(image, rows.start, columns, at), len(rows), *output), self.packed.stream(columns)
        )
