"""Expand, depthwise and project in one kernel, so that the two wide tensors between them never reach memory.

A block takes one tile of the output, and goes through the wide channels 32 at a time. It expands the tile and its halo
into shared memory, runs the depthwise layer from there into more of it, and adds that chunk to the projection's sums.
The halo is expanded again by each neighbour, so it pays for large images and narrow inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, minimum, u32
from litejit.codegen.dsl.gpu import WARP, WIDEST_ACCESS, Thread
from litejit.delegate.cuda import costs
from litejit.delegate.cuda.kernels import dense, depthwise
from litejit.delegate.cuda.kernels.depthwise import CHUNK, Depthwise
from litejit.delegate.cuda.kernels.epilogue import Sink
from litejit.delegate.cuda.kernels.gemm import Gemm, store_channels
from litejit.delegate.cuda.kernels.indexing import unravel
from litejit.delegate.cuda.kernels.output_stage import Channels, OutputStage
from litejit.delegate.cuda.kernels.patches import Corner, is_pointwise
from litejit.delegate.cuda.kernels.product import TILE_PATCHES, Sums, loaded_patches, summed_patches
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import THREADS, Call, Context, Kernel, Step
from litejit.graph import Node, is_scalar
from litejit.graph.sizes import ceil_div, round_up

_WARPS = THREADS // WARP
_VECTORS = CHUNK // 4  # of a pixel, for the depthwise layer
_SIDES = (4, 7, 8, 14, 16)
_BANDS = 2  # that a warp expands at a time
_MOST_SUMS = 48  # of a thread
_MOST_STEPS = 4  # of the expansion, whose weights stay in registers


@dataclass(frozen=True)
class Bottleneck(Kernel):
    expand: Gemm
    middle: Depthwise
    project: Gemm
    height: int  # of a tile
    width: int

    @property
    def tiles(self) -> tuple[int, int]:
        taps = self.middle.taps
        return ceil_div(taps.rows.output, self.height), ceil_div(taps.columns.output, self.width)

    @property
    def halo(self) -> tuple[int, int]:
        """The size of the tile's input."""
        rows, columns = self.middle.taps.rows, self.middle.taps.columns
        return (self.height - 1) * rows.stride + rows.span, (self.width - 1) * columns.stride + columns.span

    @property
    def pitches(self) -> tuple[int, int]:
        """The bytes of a pixel in each shared buffer. The spare ones keep neighbours in different banks."""
        wide, narrow = (CHUNK * layer.epilogue.type.size + WIDEST_ACCESS for layer in (self.expand, self.middle))
        return wide, narrow

    @property
    def sizes(self) -> tuple[int, int]:
        return self.halo[0] * self.halo[1] * self.pitches[0], self.height * self.width * self.pitches[1]

    @property
    def bands(self) -> int:
        """Of the tile's pixels, for each warp."""
        return ceil_div(self.height * self.width, _WARPS * TILE_PATCHES)

    @property
    def tasks(self) -> int:
        return self.height // self.middle.taps.down * (self.width // self.middle.taps.across)

    @property
    def grid(self) -> Grid:
        return Grid(self.middle.images * self.tiles[0] * self.tiles[1], 1)

    @property
    def tile(self) -> str:
        return f"tile {self.height}x{self.width}"

    def emit(self, k: Thread) -> None:
        _Block(k, self).run()

    def cycles(self, rows: int) -> float:
        expand, middle, project = self.expand, self.middle, self.project
        expanding, filtering, finishing = (x.stage.cost + x.epilogue.cost for x in (expand, middle, project))
        turns, chunks = ceil_div(math.prod(self.halo), _WARPS * _BANDS * TILE_PATCHES), expand.product.groups
        instructions = turns * (8 * _BANDS * expanding + 50) + 30
        instructions += ceil_div(self.tasks * _VECTORS, THREADS) * middle.taps.instructions(filtering)
        products = chunks * turns * expand.product.steps * expand.product.step_cycles(_BANDS, 1)
        products += project.product.steps * project.product.step_cycles(self.bands, project.product.groups)
        cycles = (chunks * instructions + self._sums * finishing) * costs.INSTRUCTION + products
        return costs.duration(self.grid.blocks(rows) * _WARPS, cycles, 3 * chunks)

    @property
    def _sums(self) -> int:
        return self.bands * self.project.product.channels // 4

    def tilings(self) -> Iterator[Bottleneck]:
        for height, width, taps in product(_SIDES, _SIDES, self.middle.taps.heights()):
            tiled = replace(
                self, middle=replace(self.middle, taps=taps), height=height, width=round_up(width, taps.across)
            )
            if height % taps.down == 0 and tiled._sums <= _MOST_SUMS and sum(tiled.sizes) <= costs.SHARED_MEMORY:
                yield tiled


class _Layer(NamedTuple):
    weights: Ptr
    constants: Ptr
    sink: Sink


class _Block:
    def __init__(self, k: Thread, kernel: Bottleneck) -> None:
        self._k, self._kernel, self._taps, self._source = k, kernel, kernel.middle.taps, k.pointer()
        epilogues = kernel.expand.epilogue, kernel.middle.epilogue, kernel.project.epilogue
        self._layers = [_Layer(k.pointer(), k.pointer(), Sink(k, epilogue)) for epilogue in epilogues]
        self._target, (self._wide, self._narrow) = k.pointer(written=True), map(k.shared, kernel.sizes)
        self._image, down, across = unravel(k.block, *kernel.tiles)
        self._top, self._left = down * kernel.height, across * kernel.width

    def run(self) -> None:
        k, kernel, (weights, constants, sink) = self._k, self._kernel, self._layers[2]
        layout, stage, type = kernel.project.product, kernel.project.stage, kernel.project.patches.type
        first_pixel, groups = k.warp * (kernel.bands * TILE_PATCHES), list(map(k.index, range(layout.groups)))
        firsts = [layout.first_channel(k, group) for group in groups]
        sums = Sums(k, layout, kernel.bands, [stage.bias(constants, first, layout.lane_channels) for first in firsts])
        steps, size = CHUNK // (4 * layout.lane_depth), layout.lane_depth * type.size
        loaded = (minimum(at, kernel.height * kernel.width - 1) for at in loaded_patches(k, first_pixel, kernel.bands))
        places = [self._narrow + (pixel * kernel.pitches[1] + k.lane % 4 * size) for pixel in loaded]

        with k.loop(kernel.expand.product.groups) as chunk:
            self._expand(chunk)
            k.barrier()
            self._depthwise(chunk)
            k.barrier()
            for step in range(steps):
                inputs = [(place + step * 4 * size).load(type, layout.lane_depth) for place in places]
                sums.add(inputs, layout.load_weights(k, weights, groups, chunk * steps + step))

        pixels = list(map(self._output_pixel, summed_patches(k, first_pixel, kernel.bands)))
        for group, first in enumerate(firsts):
            values = map(Channels(stage, constants, first, layout.lane_channels).finish, sums.results(group, constants))
            store_channels(k, sink, self._target, values, pixels, first, kernel.project.channels)

    def _output_pixel(self, number: Vec) -> tuple[Vec, Vec]:
        height, width = self._taps.rows.output, self._taps.columns.output
        dy, dx = unravel(number, self._kernel.width)
        y, x = self._top + dy, self._left + dx
        index = ((self._image * height + y) * width + x) * self._kernel.project.channels
        return (dy < self._kernel.height) & (y < height) & (x < width), index

    def _input_pixel(self, number: Vec) -> tuple[Vec, Corner]:
        """Whether it is in the image, and if so where."""
        rows, columns = self._taps.rows, self._taps.columns
        dy, dx = unravel(number, self._kernel.halo[1])
        y, x = self._top * rows.stride - rows.before + dy, self._left * columns.stride - columns.before + dx
        inside = (y < rows.size) & (x < columns.size)
        pixel = inside.select((self._image * rows.size + y) * columns.size + x, 0)
        return inside, self._kernel.expand.patches.corner(pixel)

    def _expand(self, chunk: Vec) -> None:
        k, gemm, (weights, constants, sink) = self._k, self._kernel.expand, self._layers[0]
        layout, count, size = gemm.product, math.prod(self._kernel.halo), 4 * gemm.epilogue.type.size
        first = layout.first_channel(k, chunk)
        bias, channels = gemm.stage.bias(constants, first, 4), Channels(gemm.stage, constants, first, 4)
        matrix = [layout.load_weights(k, weights, [chunk], step) for step in range(layout.steps)]
        padding = OutputStage.padding(self._layers[1].constants).load(u32).splat(size // 4)
        with k.loop(count, k.warp * (_BANDS * TILE_PATCHES), _WARPS * _BANDS * TILE_PATCHES) as start:
            inside, corners = zip(*map(self._input_pixel, loaded_patches(k, start, _BANDS)), strict=True)
            sums = Sums(k, layout, _BANDS, [bias])
            for step, fragments in enumerate(matrix):
                places = gemm.patches.places(k, layout, self._source, OutputStage.padding(constants), corners, step)
                sums.add(gemm.patches.load(layout, places), fragments)
            # Lanes 8 * t and 8 * t + 4 have loaded the two pixels of a band whose sums this lane has.
            votes = [k.ballot(condition) >> k.lane % 4 * 8 for condition in inside]
            real = [(vote & bit).differs(0) for vote in votes for bit in (1, 1 << 4)]
            pixels = summed_patches(k, start, _BANDS)
            for pixel, is_real, total in zip(pixels, real, sums.results(0, constants), strict=True):
                values = is_real.select(sink.apply([channels.finish(total)]).view(u32), padding)
                with k.when(pixel < count):
                    (self._wide + (pixel * self._kernel.pitches[0] + k.lane // 4 * size)).store(values)

    def _depthwise(self, chunk: Vec) -> None:
        k, kernel, taps, (weights, constants, sink) = self._k, self._kernel, self._taps, self._layers[1]
        stage, (pitch, narrow_pitch), width = kernel.middle.stage, kernel.pitches, kernel.halo[1]
        vector = k.thread % _VECTORS * 4
        channel = chunk * CHUNK + vector
        bias, channels = stage.bias(constants, channel, 4), Channels(stage, constants, channel, 4)
        with k.loop(kernel.tasks, k.thread // _VECTORS, THREADS // _VECTORS) as task:
            down, across = unravel(task, kernel.width // taps.across)
            y, x = down * taps.down, across * taps.across
            corner = y * (taps.rows.stride * width) + x * taps.columns.stride
            first = self._wide + (corner * pitch + vector * taps.type.size)

            def read(dy: int | Vec, dx: int | Vec) -> Vec:
                return (first + (dy * width + dx) * pitch).load(taps.type, 4)

            for (row, column), total in taps.sums(k, read, weights + channel * 4, constants, bias).items():
                values = sink.apply([channels.finish(total)])
                if values.type.floating and kernel.middle.channels % CHUNK:  # a spare channel may be NaN
                    values = (channel < kernel.middle.channels).select(values, 0)
                place = self._narrow + ((y * kernel.width + x) * narrow_pitch + vector * values.type.size)
                (place + (row * kernel.width + column) * narrow_pitch).store(values)


def _is_pointwise(node: Node) -> bool:
    if not (isinstance(node.op, ops.Conv2D) and node.op.dense(node) and node.input(1).constant):
        return False
    return is_pointwise(node.op.windows(node))


def _is_private(group: Sequence[Node], reader: Sequence[Node], context: Context) -> bool:
    """Whether only the reader sees the group's result, which depends on nothing but the layer's own."""
    made, result = {node.output for node in group}, group[-1].output
    closed = all(x in made or is_scalar(x) for node in group[1:] for x in filter(None, node.inputs))
    return closed and context.graph.consumers[result] == [reader[0]] and not context.is_external(result)


def fuse(groups: Sequence[Sequence[Node]], context: Context, sizes: Sequence[int]) -> Step | None:
    """One step for three groups, of which each feeds the next, if it is no slower at any of these numbers of rows."""
    first, second, third = groups
    if not (_is_pointwise(first[0]) and isinstance(second[0].op, ops.DepthwiseConv2D) and _is_pointwise(third[0])):
        return None
    if not (_is_private(first, second, context) and _is_private(second, third, context)):
        return None
    expand, project = dense.plan(first, context), dense.plan(third, context, CHUNK)
    middle = depthwise.plan(second, context)
    if middle.kernel.taps.lanes != 4 or expand.kernel.product.tiles != 2 or expand.kernel.product.steps > _MOST_STEPS:
        return None
    tilings = list(Bottleneck(expand.kernel, middle.kernel, project.kernel, 0, 0).tilings())

    def tiled(rows: int) -> Bottleneck:
        return min(tilings, key=lambda kernel: kernel.cycles(rows))

    def saving(rows: int) -> float:
        apart = sum(layer.kernel.tiled(rows).cycles(rows) for layer in (expand, middle, project))
        between = sum(group[-1].output.size * context.stored(group[-1].output).size for group in (first, second))
        return apart + costs.traffic(2 * rows * between) - tiled(rows).cycles(rows)

    if not tilings or min(map(saving, sizes)) < 0:
        return None
    arguments = [expand.source, *expand.arguments, *middle.arguments, *project.arguments, third[-1].output]
    macs = dense.macs(first[0]) + depthwise.macs(second[0]) + dense.macs(third[0])
    return Step(
        [*first, *second, *third], "expand, depthwise and project", lambda rows: [Call(tiled(rows), arguments)], macs
    )
