"""The kernel of every product that sums over channels. It holds a tile of pixels by output channels in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from litejit.codegen.dsl import Function, Ptr, Vec, minimum
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.layer import Walk
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved
from litejit.delegate.cpu.kernels.matmul.packed import SCALE_STEPS, Block, TableFormat, load_scales
from litejit.delegate.cpu.kernels.matmul.tile_store import cells, pad_plane
from litejit.delegate.cpu.prefetch import Prefetcher
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.sizes import ceil_div

UNROLLED_STEPS = 3  # an innermost loop this short is written out
SMALL_TILE = 16  # sums up to which two steps share the cost of a round of the loop


@dataclass(frozen=True)
class Gemm(Kernel):
    """y[pixel, channel] = epilogue(sum over the walk of x[pixel, step] * w[step, channel]), for `count` rows.

    A row has `width` pixels. With no `width`, all pixels of the call are one flat row, and `count` is their number,
    which is at least a tile's; the last tile then overlaps the one before it.
    """

    dot: Dot
    pixels: int  # of a tile
    counts: tuple[int, ...]  # the lanes that are stored of each vector of a block
    walk: Walk  # over one pixel's inputs; each round of its innermost loop is a step, of one dot for each sum
    pixel_stride: int  # bytes between the inputs of neighbouring pixels
    width: int | None
    row_stride: int  # and of neighbouring rows
    table: TableFormat
    prefetches: int  # cache lines in each round of the innermost loop
    epilogue: Epilogue
    # The blocks of weights that each tile of a flat row takes. They share inputs, and a call has at least so many.
    blocks: int = 1
    # Whether the first tile of a flat row widens its block of narrow weights for all the others, into scratch memory,
    # whose address is the last argument.
    widens_once: bool = False
    scaled_runs: bool = False  # whether each run of steps follows the scales by which its weights are multiplied

    def emit(self, k: Function, isa: Isa) -> None:
        prefetcher = Prefetcher(k, self.prefetches) if self.prefetches else None
        x, table, blocks, count = k.pointer(), k.pointer(), k.integer(), k.integer()
        writer = EpilogueWriter(k, isa, self.epilogue, len(self.counts))
        scratch = k.pointer() if self.widens_once else None
        layout, lanes = self.epilogue.layout, isa.lanes

        def tile(
            group: Sequence[Block], source: Ptr, offsets: Sequence[Vec], pixels: int, first: Vec | None = None
        ) -> None:
            sums = [writer.start(block, pixels, self.dot.accumulator) for block in group]
            with ExitStack() as stack:
                arranged = [stack.enter_context(self.dot.arranged(part)) for part in sums]
                weights = [block.weights for block in group]
                if scratch and first is not None:
                    with k.when(first):
                        self._sum(arranged, source, pixels, weights, scratch, prefetcher)
                    with k.when(~first):
                        self._sum(arranged, source, pixels, [], scratch, prefetcher)
                else:
                    self._sum(arranged, source, pixels, weights, None, prefetcher)
                for block, part in zip(group, arranged, strict=True):
                    self._add_extras(part, source, pixels, block)
            for block, part, offset in zip(group, sums, offsets, strict=True):
                writer.write(block, part, cells(layout, pixels, self.counts, lanes), offset)

        def flat(group: Sequence[Block]) -> None:
            with k.loop(count, step=self.pixels) as pixel:
                pixel = minimum(pixel, count - self.pixels)
                source = x + (group[0].input + pixel * self.pixel_stride)
                offsets = [block.output + pixel * layout.channels for block in group]
                tile(group, source, offsets, self.pixels, pixel.equals(0) if scratch else None)

        def rows(block: Block, width: int) -> None:
            (whole, rest), advance = divmod(width, self.pixels), self.pixels * self.pixel_stride
            with k.loop(count) as number:
                source, row = x + (block.input + number * self.row_stride), block.output + number * layout.row
                first, stride = row + layout.offset(layout.left, 0, lanes), layout.offset(self.pixels, 0, lanes)
                with k.loop(whole) as index:
                    tile([block], source + index * advance, [first + index * stride], self.pixels)
                if rest:
                    tile([block], source + whole * advance, [first + whole * stride], rest)
                if isinstance(layout, Interleaved):
                    start, padding = writer.output + row * layout.type.size, writer.padding()
                    for vector in range(len(self.counts)):
                        pad_plane(start + vector * layout.plane * layout.type.size, layout, padding)

        with tiles(k, blocks, self.blocks) as first:
            group = [Block(table, first + number if number else first, self.table) for number in range(self.blocks)]
            if self.width is None:
                flat(group)
            else:
                rows(group[0], self.width)

    @property
    def _steps(self) -> int:
        return math.prod(count for count, _ in self.walk)

    @property
    def _unrolled(self) -> int:
        count = self.walk[-1][0]
        if count <= UNROLLED_STEPS:
            return count
        # A tall tile's widened weights of two steps would not fit the registers.
        most = SMALL_TILE // 2 if self.dot.widens and self.pixels > 1 else SMALL_TILE
        small = self.pixels * self.blocks * len(self.counts) <= most and count % 2 == 0
        return min(count, max(self.dot.span, 2 if small else 1))

    @property
    def slots(self) -> int:
        """How often each tile prefetches."""
        count = self.walk[-1][0]
        return self._steps // count * (count // self._unrolled) if self.prefetches else 0

    def lines_to_keep_up(self, pixels: int) -> int:
        """The cache lines that a round must prefetch for a block to arrive while the one before serves `pixels`."""
        size = len(self.counts) * self._unrolled * self.dot.step_size(self.counts[0])
        return ceil_div(size, LINE * ceil_div(pixels, self.pixels))

    def _sum(
        self,
        sums: Sequence[Sums],
        source: Ptr,
        pixels: int,
        blocks: Sequence[Ptr],
        scratch: Ptr | None,
        prefetcher: Prefetcher | None,
    ) -> None:
        """`sums` is by block. With `scratch`, the weights are read there, after any `blocks` are widened into it."""
        wide, lanes, vectors = self.dot.widened, sums[0][0][0].lanes, len(self.counts)
        *outer, (count, stride) = self.walk
        unrolled, head = self._unrolled, SCALE_STEPS if self.scaled_runs else 0
        rounds, rest = divmod(count, unrolled)
        streams = [_Steps(block, vectors * self.dot.step_size(lanes), head) for block in blocks]
        streams += [_Steps(scratch, vectors * wide.step_size(lanes))] if scratch else []

        def multiply(dots: Sequence[Dot], first: Ptr, places: Sequence[_Steps], steps: int) -> None:
            if scratch:
                *stored, widened = (place.start for place in places)
                for vector in range(steps * vectors if stored else 0):
                    (widened + vector * wide.step_size(lanes)).store(dots[0].load_weights(stored[0], vector, lanes))
                dots, places = [wide], places[-1:]
            for part, dot, place in zip(sums, dots, places, strict=True):
                dot.multiply(part, self._inputs(first, pixels), place.start, steps)

        with _nest(tuple(outer), source, streams, count) as (run, heads):
            dots = [
                replace(self.dot, factors=load_scales(place.start, vectors, lanes)) if head else self.dot
                for place in heads[: len(blocks)]
            ]
            places = [_Steps(place.start + place.head * place.size, place.size) for place in heads]
            with _nest(((rounds, stride * unrolled),), run, places, unrolled) as operands:
                if prefetcher:
                    prefetcher.slot()
                multiply(dots, *operands, unrolled)
            if rest:
                done = count - rest
                multiply(dots, run + done * stride, [place.moved(done * place.size) for place in places], rest)

    def _add_extras(self, sums: Sums, source: Ptr, pixels: int, block: Block) -> None:
        if self.table.has_extras:
            step_size = len(self.counts) * self.dot.step_size(sums[0][0].lanes)
            with block.extra_steps(self._steps, step_size) as (offset, weights):
                self.dot.multiply(sums, self._inputs(source + offset, pixels), weights, 1)

    def _inputs(self, first: Ptr, pixels: int) -> list[Ptr]:
        return [first + pixel * self.pixel_stride for pixel in range(pixels)]


class _Steps(NamedTuple):
    """Weights in memory: steps of `size` bytes that follow one another, with room for `head` more before each run."""

    start: Ptr
    size: int
    head: int = 0

    def moved(self, offset: int | Vec) -> _Steps:
        return self._replace(start=self.start + offset)


@contextmanager
def _nest(loops: Walk, inputs: Ptr, weights: Sequence[_Steps], steps: int) -> Iterator[tuple[Ptr, Sequence[_Steps]]]:
    """Yields the inputs and the weights of each innermost round, which takes so many steps."""
    rounds = math.prod(count for count, _ in loops)
    with ExitStack() as stack:
        for count, stride in loops:
            rounds //= count
            if count > 1:
                index = stack.enter_context(inputs.k.loop(count))
                inputs += index * stride
                weights = [place.moved(index * (rounds * (place.head + steps) * place.size)) for place in weights]
        yield inputs, weights
