"""The step that runs `Gemm`: its tile, its packed weights and its calls."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from litejit.codegen.dsl import bf16, f32
from litejit.codegen.isa import Dot
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.driver import Region
from litejit.delegate.cpu.kernels.matmul import narrowing, tiling
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import REQUANTIZING
from litejit.delegate.cpu.kernels.matmul.gemm import Gemm, Taps
from litejit.delegate.cpu.kernels.matmul.layer import FEW_PIXELS, Box, Walk
from litejit.delegate.cpu.kernels.matmul.layer_step import LayerStep
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved, Plain, channel_order
from litejit.delegate.cpu.kernels.matmul.packed import Scales
from litejit.delegate.cpu.kernels.matmul.packing import Packing
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.repeat import in_chunks
from litejit.delegate.cpu.steps import Address, Call, Locator
from litejit.graph import Tensor
from litejit.graph.memo import remember
from litejit.graph.sizes import ceil_div, power_below, round_up

# Shares of the second-level cache.
CHUNK_SHARE = 1 / 4  # for the input and output that stay there while every block of channels passes over them
STREAMED_SHARE = 1 / 2  # from which a layer's weights will not have arrived before it starts
BLOCK_SHARE = 3 / 8  # for a block of a dense layer's weights; the one in use and the next must both stay there
FAR_SHARE = 2  # from which a tensor is worth prefetching too
WIDENED_SHARE = 1  # for a block that is widened once
SHARED_CACHE = 16  # up to which a model's constants are taken to stay in the cache that the cores share

MOST_JOINED = 8  # runs whose last steps are joined, and steps in each
BOX_PIXELS = 24  # the fewest in an average box of integers, which pay for summing its padding
CHUNK_PIXELS = 96  # the fewest in a chunk, which pay for reading the weights again
PREFETCHED = 8 * 1024  # bytes of weights from which a layer prefetches
SELF_PREFETCHED = 64 * 1024  # from which one that reads them only once prefetches them by itself
# How far ahead it does so. On a Zen 5, each of these is up to a tenth slower in the other's place.
AHEAD_IN_CACHE = 6 * 1024
AHEAD_IN_MEMORY = 8 * 1024
TENSOR_DISTANCE = 16 * 1024  # how far ahead a tensor is prefetched, where it is passed over only once
# On Intel's cores, widening to floats takes a turn of a unit that multiplies. From this many tiles on, it is done once.
WIDENING_TILES = 4


class GemmStep(LayerStep):
    _kernel: Gemm

    def __init__(self, plan: LayerPlan, source: Rows, target: Rows, context: Context) -> None:
        if narrowing.cuts_rows(plan.layer, source, target, context.threads):
            plan, source, target = plan._replace(layer=plan.layer.by_pixels()), source.by_pixels(), target.by_pixels()
        super().__init__(plan, source, target, context)
        layer, dot, isa, layout, lanes = self.layer, plan.dot, context.isa, target.layout, context.isa.lanes
        width, channels, self._l2 = layer.width, layer.group_channels, isa.caches.l2
        self._lanes = lanes
        row_stride, pixel_stride = layer.strides(source)
        if width == 1:
            pixel_stride = row_stride
        # Whether the pixels of all rows follow one another evenly, so that tiles can cross from one row to the next.
        self._flat = isinstance(layout, Plain) and row_stride == width * pixel_stride
        walk = self._walk(dot, plan.scales)
        tile = self._tile(dot, math.prod(count for count, _ in walk), context)
        if dot.nibbles and tile.vectors % 2 == 0:  # two vectors widen with half the loads and no shuffle
            dot = replace(dot, nibbles=2)
        order = channel_order(layout, dot.accumulator)
        packing = Packing(dot, walk, lanes, tile.vectors, order, layer.groups, layer.group_depth * dot.inputs.size)
        self.packed = packed = plan.pack(self.epilogue, packing)
        # The schedule's prefetches follow one stream of weights, in a layer that has other tiles to work on meanwhile.
        size = packed.size if isinstance(packed.place, Address) else 0
        one_tile = self._flat and layer.pixels <= tile.pixels
        ahead = _ahead(context) if one_tile and size >= SELF_PREFETCHED else 0
        fetched = size if tile.blocks == 1 and not ahead else 0
        stored = tile.vectors * lanes if isinstance(layout, Interleaved) else channels
        staged = source.tensor is not layer.input  # so it lies in the arena, which has room past its end
        self._kernel = Gemm(
            dot=replace(dot, overreads=True) if staged and walk[-1][0] % dot.span == 3 else dot,
            pixels=tile.pixels,
            counts=tuple(min(lanes, stored - vector * lanes) for vector in range(tile.vectors)),
            walk=walk,
            pixel_stride=pixel_stride,
            width=None if self._flat else width,
            row_stride=0 if self._flat else row_stride,
            table=packed.table,
            prefetches=int(fetched >= PREFETCHED),
            epilogue=self.epilogue.describe(packed),
            blocks=tile.blocks,
            odd=dot.inputs is bf16 and layer.weights.columns // packing.runs % 2 == 1,
            tail=_tail(dot, walk, layer.weights.columns // packing.runs) if tile.vectors > 1 else 0,
            ahead=ahead,
            group_size=packing.input_stride if dot.header and layer.groups > 1 else 0,
            scales=plan.scales,
        )
        widened = packing.runs * packing.run_steps * dot.widened.step_size(packing.width)
        reused = layer.height * width >= WIDENING_TILES * tile.pixels and tile.blocks == 1
        if dot.widens and (dot.inputs.floating or dot.nibbles) and reused and widened <= WIDENED_SHARE * self._l2:
            self._kernel = replace(self._kernel, widens_once=True)
            self.scratch = (Tensor("widened", np.dtype(np.uint8), (widened,)),)
        if fetched >= STREAMED_SHARE * self._l2:
            self._kernel = replace(self._kernel, prefetches=self._kernel.lines_to_keep_up(layer.pixels))
        if isinstance(packed.place, Tensor):
            self.inputs += (packed.place,)
        self.columns, self.weight_size = packed.blocks, packed.size
        # Each band reads all the weights again, so a layer with many of them wants more pixels in a band.
        efficient = ceil_div(min(CHUNK_PIXELS, max(2 * tile.pixels, packed.size // 512)), width)
        self.least_rows = max(efficient, self.least_rows)
        if layer.joined > 1:
            self.units, self.least_rows = (layer.joined, tile.pixels), round_up(self.least_rows, layer.joined)
        self.cycles = layer.pixels * (
            layer.groups * tile.cycles + layer.channels / lanes * (self.epilogue.cost - REQUANTIZING) / 2
        )
        self.label = f"{'x'.join(map(str, layer.window))} gemm, tile {tile.pixels}x{tile.blocks * packing.width}"
        cached_rows = int(CHUNK_SHARE * self._l2) // (row_stride + target.row_size)
        self._chunk = max(cached_rows, ceil_div(CHUNK_PIXELS, width)) if self.columns > 1 else self.rows

    def _tile(self, dot: Dot, steps: int, context: Context) -> tiling.GemmTile:
        """Its blocks decide the packed weights, so wherever those are shared, their width ignores the batch."""
        layer, layout, isa = self.layer, self.target.layout, context.isa
        vectors = ceil_div(layer.group_channels, isa.lanes)
        best = partial(tiling.gemm_tile, isa, dot, steps, vectors, group=layout.group, overlaps=self._flat)
        best = partial(best, stores_int32=layout.type.size == 4 and not dot.accumulator.floating)
        shared = partial(narrowing.for_threads, layer=layer, dot=dot, vectors=vectors, threads=context.threads)
        if not self._flat:
            return shared(best(layer.width), lambda _, block: best(layer.width, block=block))
        width = layer.width * layer.joined
        length = tiling.typical_length(layer.height // layer.joined, width)
        if layer.image_rows:
            return shared(best(length, block=best(tiling.typical_length(layer.image_rows, width)).vectors), best)
        if layer.serves_any_rows:
            if (block := best(tiling.MANY_PIXELS).vectors) < vectors:
                held = dot.widened if dot.inputs.floating else dot
                fitting = max(2, int(BLOCK_SHARE * self._l2) // (steps * held.step_size(isa.lanes)))
                block = best(tiling.MANY_PIXELS, most_vectors=min(block, fitting)).vectors
            if width == 1 and layer.height <= CHUNK_PIXELS:  # the overlap of the last tile counts, among so few
                length = layer.height
            # Widening four vectors of nibbles covers the dot's latency, and one stream of them arrives sooner than two.
            joins = layer.groups == 1 and length <= FEW_PIXELS and not (dot.nibbles and block >= 4)
            return best(length, block=block, joins=joins)
        return shared(best(length), best)

    def _walk(self, dot: Dot, scales: Scales | None) -> Walk:
        """The taps, of which those that lie together in memory make one run, and then the dots along a run."""
        loops, depth = list(self.layer.taps(self.source)), self.layer.group_depth
        while loops and (loops[-1][0] == 1 or loops[-1][1] == depth * dot.inputs.size):
            depth *= loops.pop()[0]
        for run in scales and scales.run, dot.most_steps * dot.depth:
            if run:
                loops.append((depth // run, run * dot.inputs.size))
                depth = run
        return (*loops, (ceil_div(depth, dot.depth), dot.group_size))

    def cost(self, rows: range) -> float:
        """The last tile of a flat row overlaps the one before it, which counts where there are few."""
        pixels = len(rows) * self.layer.width
        if not self._flat or len(rows) == self.rows:
            return super().cost(rows)
        return super().cost(rows) * round_up(pixels, self._tile_pixels(pixels)) / pixels

    def _tile_pixels(self, pixels: int) -> int:
        """For a flat call of so many. Powers of two keep kernels few, but a cut by tiles leaves only one remainder."""
        tile = self._kernel.pixels
        return min(tile, pixels) if pixels >= tile or self.layer.joined > 1 else power_below(pixels)

    def columns_writing(self, channels: range) -> range:
        if not isinstance(layout := self.target.layout, Interleaved):
            return range(self.columns)
        width = len(self._kernel.counts) * layout.lanes
        return range(channels.start // width, ceil_div(channels.stop, width))

    def padded(self, columns: range) -> range:
        if not isinstance(layout := self.target.layout, Interleaved):
            return super().padded(columns)
        vectors = len(self._kernel.counts)
        return range(layout.row)[columns.start * vectors * layout.plane : columns.stop * vectors * layout.plane]

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        def calls(box: Box | None, chunk: range) -> list[Call]:
            start = offset + (chunk.start - rows.start) * self.target.layout.row
            return [self._call(image, chunk, start, columns, at, box)]

        boxes: Sequence[Box | None] = (self.layer.boxes(rows) if self._takes_boxes() else None) or [None]
        for box in boxes:
            yield from in_chunks(box.rows if box else rows, self._chunk, partial(calls, box))

    def _takes_boxes(self) -> bool:
        layer, kernel, dot = self.layer, self._kernel, self._kernel.dot
        loops, taps = kernel.walk[:-1], layer.taps(self.source)
        if self._flat or not isinstance(self.target.layout, Plain) or not loops or loops not in (taps, taps[:1]):
            return False
        if dot.accumulator.floating:
            return dot.inputs is dot.weights is f32
        if dot.header or dot.most_steps or kernel.tail or kernel.scales or kernel.widens_once:
            return False
        return layer.height * layer.width >= BOX_PIXELS * len(layer.boxes(range(layer.height)) or ())

    def _for_box(self, box: Box) -> Gemm:
        kernel, width = self._kernel, len(box.columns)
        (high, down), *columns, run = kernel.walk
        # Taps that lie side by side are one run, which is taken whole.
        (taps, across), wide = (columns[0], box.across) if columns else ((1, 0), range(1))
        size = run[0] * len(kernel.counts) * kernel.dot.step_size(self._lanes)  # of one tap's weights

        def part(ys: range, xs: range) -> Taps:
            walk = ((len(ys), down), *[(len(xs), across)] * len(columns), run)
            skipped = (ys.start * taps + xs.start) * size, (taps - len(xs)) * size
            return Taps(walk, skipped, ys.start * down + xs.start * across)

        around = [(ys, range(taps)) for ys in (range(box.down.start), range(box.down.stop, high))]
        around += [(box.down, xs) for xs in (range(wide.start), range(wide.stop, taps))]
        return replace(
            kernel,
            **part(box.down, wide)._asdict(),
            padding=() if kernel.dot.accumulator.floating else tuple(part(*sides) for sides in around if all(sides)),
            width=width,
            pixels=kernel.pixels if width == kernel.width else ceil_div(width, ceil_div(width, kernel.pixels)),
        )

    def _call(self, image: int, rows: range, offset: int, columns: range, at: Locator, box: Box | None) -> Call:
        kernel, left = (self._for_box(box), box.columns.start) if box else (self._kernel, 0)
        width = self.layer.width
        pixels, offset = len(rows) * width, offset + (left * self.target.layout.stride if box else 0)
        if self._flat and pixels < kernel.pixels:
            kernel = replace(kernel, pixels=self._tile_pixels(pixels))
        if len(columns) < kernel.blocks:
            kernel = replace(kernel, blocks=1)
        output = self.epilogue.arguments(at(self.target.tensor), offset, at)
        operands = self._operands(image, rows.start, columns, at)
        operands = operands[0] + left * kernel.pixel_stride, *operands[1:]
        slots = len(columns) * ceil_div(len(rows) * (kernel.width or width), kernel.pixels) * kernel.slots
        if stream := self.packed.stream(image % self.packed.matrices, columns, slots):
            lead = self.packed.size // self.columns if self.packed.size >= STREAMED_SHARE * self._l2 else 0
            spare = self._coming(operands[0], output[0], len(rows))
            stream = stream._replace(lines=kernel.prefetches, spare=spare, lead=lead)
        unit, least = (1, kernel.pixels) if self._flat else (self.layer.width, 1)
        rest = *output, *map(at, self.scratch)
        clip = self._clip(image, rows, unit, least, len(rest), at)
        return Call(kernel, (*operands, pixels // unit, *rest), stream, clip)

    def _coming(self, x: Address, y: Address, rows: int) -> tuple[Address, int] | None:
        """The next rows of the input or of the output, whichever has more bytes to come from beyond the caches."""
        sides = (self.source, x, self.layer.strides(self.source)[0]), (self.target, y, self.target.row_size)
        far = [
            (address, rows * stride)
            for side, address, stride in sides
            if side.tensor.nbytes > FAR_SHARE * self._l2 and address.buffer.region != Region.SCRATCH
        ]
        if not far:
            return None
        address, size = max(far, key=lambda part: part[1])
        return address + (size if self.columns > 1 else TENSOR_DISTANCE), size


def _ahead(context: Context) -> int:
    """`Gemm.ahead`, by where all the model's constants will be at its next call. In a core's own cache, it is none."""
    graph, l2 = context.graph, context.isa.caches.l2
    size = remember(graph, _ahead, lambda: sum(tensor.nbytes for tensor in graph.consumers if tensor.constant))
    if size <= STREAMED_SHARE * l2:
        return 0
    return AHEAD_IN_CACHE if size <= SHARED_CACHE * l2 else AHEAD_IN_MEMORY


def _tail(dot: Dot, walk: Walk, run: int) -> int:
    """`Gemm.tail`. A 3x3 window on three channels takes seven steps in place of nine, but as many loads."""
    plain = dot.by_vector and dot.depth == dot.group_size == 4 and not dot.limit
    few = len(walk) == 2 and walk[0][0] <= MOST_JOINED and 1 < walk[1][0] <= MOST_JOINED
    return run % dot.depth if plain and few and run % dot.depth <= 2 else 0
