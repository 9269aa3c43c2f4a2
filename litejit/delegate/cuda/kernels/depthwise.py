"""DEPTHWISE_CONV_2D. A thread takes a few rows and columns of up to four channels.

For bytes, four pixels of four channels are transposed into a word for each channel, so that one dot instruction takes
up to four taps. The same words serve several columns of outputs, each with the weights shifted to its place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Var, Vec, f32, fma, i32, i64, type_of, u32
from litejit.codegen.dsl.gpu import WARP, Thread, lanes_of, vector_of
from litejit.codegen.isa.ptx import PTX, dot4, transpose_bytes
from litejit.delegate.common.buffers import constant
from litejit.delegate.cuda import costs
from litejit.delegate.cuda.kernels import output_stage
from litejit.delegate.cuda.kernels.dense import centred
from litejit.delegate.cuda.kernels.epilogue import Epilogue, Sink, absorbs
from litejit.delegate.cuda.kernels.indexing import all_of, unravel, vector_lanes
from litejit.delegate.cuda.kernels.output_stage import Channels, OutputStage
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Argument, Call, Context, Kernel, Step, lowers
from litejit.graph import Node
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops import Window
from litejit.passes.padding import PaddedDepthwiseConv2D

CHUNK = 32  # the constants have channels for a whole number of these
_MOST_UNROLLED = 25  # taps
_MOST_DOTTED = 49
_MOST_SUMS = 56  # of a thread, for windows of 9 taps; larger ones need the registers for their inputs

Read = Callable[[int | Vec, int | Vec], Vec]  # the channels of the pixel so far below and right of a tile's first


@dataclass(frozen=True)
class Taps:
    """The arithmetic of one thread's tile."""

    type: Type  # of the input
    rows: Window
    columns: Window
    channels: int  # with the spare ones
    lanes: int
    across: int
    dots: Type | None = None  # the type of the weights, if they are bytes for `dot4`
    input_sums: bool = False  # as in `Product`
    down: int = 1

    @property
    def count(self) -> int:
        return self.rows.kernel * self.columns.kernel

    def _quads(self, column: int) -> range:
        """The words of four pixels that an output's window meets."""
        start = column * self.columns.stride
        return range(start // 4, ceil_div(start + self.columns.kernel, 4))

    @property
    def _placings(self) -> list[tuple[int, int]]:
        return [(column, quad) for column in range(self.across) for quad in self._quads(column)]

    def _place(self, row: np.ndarray, column: int, quad: int) -> np.ndarray:
        """Taps, along the last axis, as the four bytes that meet a word of pixels."""
        shifted = np.pad(row, [(0, 0)] * (row.ndim - 1) + [(column * self.columns.stride, 3)])
        return shifted[..., 4 * quad : 4 * quad + 4]

    def pack(self, weights: np.ndarray, zero: int) -> np.ndarray:
        """[row, column, channel] as words for each row, each tap or placing, and each channel."""
        weights = np.pad(weights, ((0, 0), (0, 0), (0, self.channels - weights.shape[2])))
        if not self.dots:
            return weights if self.type.floating else weights.astype(np.int32) - zero
        return np.stack([self._place(weights.swapaxes(1, 2), *placing) for placing in self._placings], 1)

    def sums(self, k: Thread, read: Read, weights: Ptr, constants: Ptr, bias: Vec) -> dict[tuple[int, int], Vec]:
        """For each row and column of the tile. `weights` are those of its first channel."""
        rows, columns, pitch = self.rows, self.columns, 4 * self.channels
        if self.dots:
            return self._by_dots(cache(read), weights, constants, bias)

        sums = {place: Var(bias) for place in product(range(self.down), range(self.across))}
        pixel = cache(read)
        for i in _indices(k, rows.kernel, self.count <= _MOST_UNROLLED):
            for j in _indices(k, columns.kernel, columns.kernel <= _MOST_UNROLLED):
                w = (weights + (i * columns.kernel + j) * pitch).load(bias.type, self.lanes)
                dy, dx = i * rows.dilation, j * columns.dilation
                for (y, x), total in sums.items():
                    value = PTX.convert(pixel(y * rows.stride + dy, x * columns.stride + dx), bias.type)
                    total.value = fma(value, w, total.value) if bias.type is f32 else total.value + value * w
        return {place: total.value for place, total in sums.items()}

    def _by_dots(self, read: Read, weights: Ptr, constants: Ptr, bias: Vec) -> dict[tuple[int, int], Vec]:
        assert self.dots
        k, last, placings = bias.k, (self.across - 1) * self.columns.stride + self.columns.kernel - 1, self._placings
        places = list(product(range(self.down), range(self.across)))
        sums = dict.fromkeys(places, lanes_of(bias))
        inputs = dict.fromkeys(places, [k.constant(i32, 0)] * 4)

        @cache
        def words(line: int, quad: int) -> list[Vec]:
            return transpose_bytes([read(line, min(4 * quad + at, last)).view(u32).lane(0) for at in range(4)])

        def add(totals: Sequence[Vec], pixels: Sequence[Vec], taps: Sequence[Vec], type: Type) -> list[Vec]:
            return [dot4(total, x, self.type, w, type) for total, x, w in zip(totals, pixels, taps, strict=True)]

        for number, (i, (x, quad)) in enumerate(product(range(self.rows.kernel), placings)):
            taps = lanes_of((weights + number * 4 * self.channels).load(u32, 4))
            ones = k.index(int(self._place(np.ones(self.columns.kernel, np.uint8), x, quad).view("<u4")[0]))
            for y in range(self.down):
                pixels = words(y * self.rows.stride + i * self.rows.dilation, quad)
                sums[y, x] = add(sums[y, x], pixels, taps, self.dots)
                if self.input_sums:
                    inputs[y, x] = add(inputs[y, x], pixels, [ones] * 4, self.dots)
        if not self.input_sums:
            return {place: vector_of(sums[place]) for place in places}
        zero = OutputStage.weights_zero(constants)
        return {place: vector_of(sums[place]) - vector_of(inputs[place]) * zero for place in places}

    def heights(self) -> list[Taps]:
        """With each number of rows that its registers allow."""
        room = _MOST_SUMS * 9 // max(self.count, 9) // (1 if self.dots and not self.input_sums else 2)
        most = min(max(room // (self.across * self.lanes), 1), self.rows.output)
        return [replace(self, down=down) for down in range(1, min(most, 8) + 1)]

    def instructions(self, per_value: float) -> float:
        """Of one tile, roughly."""
        lines = (self.down - 1) * self.rows.stride + self.rows.kernel
        pixels = (self.across - 1) * self.columns.stride + self.columns.kernel
        finishing = self.down * self.across * (self.lanes * per_value + 4) + 50
        if self.dots:
            dots = self.rows.kernel * len(self._placings) * (1 + 4 * self.down * (1 + self.input_sums))
            return lines * (3 * pixels + 8 * ceil_div(pixels, 4)) + dots + finishing
        return lines * pixels * (3 + self.lanes) + self.count * (1 + self.down * self.across * self.lanes) + finishing


@dataclass(frozen=True)
class Depthwise(Kernel):
    taps: Taps
    stage: OutputStage
    epilogue: Epilogue
    images: int
    channels: int  # of the output
    multiplier: int

    @property
    def _counts(self) -> tuple[int, int, int]:
        taps = self.taps
        return (
            ceil_div(taps.rows.output, taps.down),
            ceil_div(taps.columns.output, taps.across),
            self.channels // taps.lanes,
        )

    @property
    def grid(self) -> Grid:
        return Grid(self.images * int(np.prod(self._counts)), self.threads)

    @property
    def tile(self) -> str:
        return f"tile {self.taps.down}x{self.taps.across}x{self.taps.lanes}"

    def emit(self, k: Thread) -> None:
        source, weights, constants = k.pointer(), k.pointer(), k.pointer()
        sink, target = Sink(k, self.epilogue), k.pointer(written=True)
        taps, rows, columns = self.taps, self.taps.rows, self.taps.columns
        pixel_size = self.channels // self.multiplier * taps.type.size
        with k.when(k.place < k.rows * self.grid.items):
            image, band, strip, vector = unravel(k.place, *self._counts)
            top, left, channel = band * taps.down, strip * taps.across, vector * taps.lanes
            y, x = top * rows.stride - rows.before, left * columns.stride - columns.before
            corner = (image * rows.size + y).to(i32).to(i64) * columns.size + x.to(i32).to(i64)
            first = source + corner * pixel_size + channel // self.multiplier * taps.type.size
            padding = self.stage.padding(constants).load(taps.type, taps.lanes)

            def read(dy: int | Vec, dx: int | Vec) -> Vec:
                inside = all_of([_inside(y, dy, rows, taps.down), _inside(x, dx, columns, taps.across)])
                down, across = (d.to(i64) if isinstance(d, Vec) else d for d in (dy, dx))
                return k.load_if(inside, first + (down * columns.size + across) * pixel_size, padding)

            sums = taps.sums(k, read, weights + channel * 4, constants, self.stage.bias(constants, channel, taps.lanes))
            stage = Channels(self.stage, constants, channel, taps.lanes)
            for (row, column), total in sums.items():
                pixel = (image * rows.output + top + row) * columns.output + left + column
                with k.when((top + row < rows.output) & (left + column < columns.output)):
                    sink.store(target, pixel * self.channels + channel, stage.finish(total))

    def cycles(self, rows: int) -> float:
        instructions = self.taps.instructions(self.stage.cost + self.epilogue.cost)
        return costs.duration(ceil_div(rows * self.grid.items, WARP), instructions * costs.INSTRUCTION, 2)

    def tiled(self, rows: int) -> Depthwise:
        return min((replace(self, taps=taps) for taps in self.taps.heights()), key=lambda kernel: kernel.cycles(rows))


def _indices(k: Thread, count: int, unrolled: bool) -> Iterator[int | Vec]:
    if unrolled or count == 1:
        yield from range(count)
    else:
        with k.rolled_loop(count, 1) as index:
            yield index


def _inside(start: Vec, offset: int | Vec, window: Window, tile: int) -> Vec | None:
    """Whether a position is in the image; None if it is for every tile."""
    last_start = (round_up(window.output, tile) - tile) * window.stride - window.before
    always = isinstance(offset, int) and offset >= window.before and last_start + offset < window.size
    return None if always else start + offset < window.size


class Layer(NamedTuple):
    kernel: Depthwise  # whose rows are yet to be chosen
    arguments: list[Argument]  # those between the source and the target


def plan(nodes: Sequence[Node], context: Context) -> Layer:
    node, type = nodes[0], context.stored(nodes[0].input())
    (rows, columns), channels, multiplier = node.op.windows(node), node.op.channels(node), node.op.multiplier(node)
    values, zero = centred(node.input(1))
    lanes = vector_lanes(type, channels, most=4) if multiplier == 1 else 1
    taps = Taps(type, rows, columns, round_up(channels, CHUNK), lanes, 1)
    if columns.dilation == 1 and columns.stride <= 2 and columns.output > 1:
        taps = replace(taps, across=2)
    if columns.dilation == 1 and lanes == 4 and not type.floating and taps.count <= _MOST_DOTTED:
        across = 1 if -columns.kernel % 4 < columns.stride else taps.across  # unless the second would need more words
        taps = replace(taps, across=across, dots=type_of(values.dtype), input_sums=bool(zero))
    weight_sums = np.zeros(1) if type.floating else values[0].sum((0, 1), np.int64) - taps.count * zero
    stage, constants = OutputStage.of(node, weight_sums, zero, 1, taps.channels)
    epilogue, arguments = Epilogue.after(nodes, context, stage.type)
    kernel = Depthwise(taps, stage, epilogue, node.output.shape[0], channels, multiplier)
    return Layer(kernel, [constant(taps.pack(values[0], zero)), constants, *arguments])


def macs(node: Node) -> int:
    return node.output.size * node.input(1).size // node.output.shape[3]


def _refusal(node: Node) -> str | None:
    weights = node.input(1)
    if not weights.constant:
        return "its weights are known only at run time"
    if 16 * weights.size // weights.shape[3] * round_up(weights.shape[3], CHUNK) > MAX_TENSOR_BYTES:
        return "its packed weights would pass the limit for a tensor"
    return output_stage.refusal(node)


@lowers(ops.DepthwiseConv2D, PaddedDepthwiseConv2D, refusal=_refusal, absorbs=absorbs)
def _lower(nodes: Sequence[Node], context: Context) -> Step:
    kernel, arguments = plan(nodes, context)
    ends = [nodes[0].input(), *arguments, nodes[-1].output]
    return Step(nodes, "depthwise", lambda rows: [Call(kernel.tiled(rows), ends)], macs(nodes[0]))
