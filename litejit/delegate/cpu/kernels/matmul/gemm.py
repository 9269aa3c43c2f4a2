"""The kernel of every product that sums over channels. It holds a tile of pixels by output channels in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from litejit.codegen.dsl import Function, Ptr, Vec, minimum
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.layer import Walk
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved
from litejit.delegate.cpu.kernels.matmul.packed import Block, TableFormat
from litejit.delegate.cpu.kernels.matmul.tile_store import cells, pad_plane
from litejit.delegate.cpu.prefetch import Prefetcher
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.sizes import ceil_div

UNROLLED_STEPS = 3  # an innermost loop this short is written out
SMALL_TILE = 16  # sums up to which two steps share the cost of a round of the loop


@dataclass(frozen=True)
class Gemm(Kernel):
    """y[pixel, channel] = epilogue(sum over the walk of x[pixel, step] * w[step, channel]), for `count` rows.

    A row has `width` pixels. With no `width`, all pixels of the call are one run, and `count` is their number, which
    is at least a tile's; the last tile then overlaps the one before it.
    """

    dot: Dot
    pixels: int  # of a tile
    counts: tuple[int, ...]  # the lanes that are stored of each of its vectors
    walk: Walk  # over one pixel's inputs; each round of its innermost loop is a step, of one dot for each sum
    pixel_stride: int  # bytes between the inputs of neighbouring pixels
    width: int | None
    row_stride: int  # and of neighbouring rows
    table: TableFormat
    prefetches: int  # cache lines in each round of the innermost loop
    epilogue: Epilogue

    def emit(self, k: Function, isa: Isa) -> None:
        prefetcher = Prefetcher(k, self.prefetches) if self.prefetches else None
        x, table, blocks, count = k.pointer(), k.pointer(), k.integer(), k.integer()
        writer = EpilogueWriter(k, isa, self.epilogue, len(self.counts))
        layout, lanes = self.epilogue.layout, isa.lanes

        def tile(block: Block, source: Ptr, offset: Vec, pixels: int) -> None:
            sums = writer.start(block, pixels, self.dot.accumulator)
            with self.dot.arranged(sums) as arranged:
                self._sum(k, block, source, pixels, arranged, prefetcher)
            writer.write(block, sums, cells(layout, pixels, self.counts, lanes), offset)

        def run(block: Block) -> None:
            with k.loop(count, step=self.pixels) as pixel:
                pixel = minimum(pixel, count - self.pixels)
                source = x + (block.input + pixel * self.pixel_stride)
                tile(block, source, block.output + pixel * layout.channels, self.pixels)

        def rows(block: Block, width: int) -> None:
            whole, rest = divmod(width, self.pixels)
            with k.loop(count) as number:
                source, row = x + (block.input + number * self.row_stride), block.output + number * layout.row
                first, stride = row + layout.offset(layout.left, 0, lanes), layout.offset(self.pixels, 0, lanes)
                with k.loop(whole) as index:
                    tile(block, source + index * (self.pixels * self.pixel_stride), first + index * stride, self.pixels)
                if rest:
                    tile(block, source + whole * self.pixels * self.pixel_stride, first + whole * stride, rest)
                if isinstance(layout, Interleaved):
                    start, padding = writer.output + row * layout.type.size, writer.padding()
                    for vector in range(len(self.counts)):
                        pad_plane(start + vector * layout.plane * layout.type.size, layout, padding)

        with k.loop(blocks) as number:
            if self.width is None:
                run(Block(table, number, self.table))
            else:
                rows(Block(table, number, self.table), self.width)

    @property
    def _steps(self) -> int:
        return math.prod(count for count, _ in self.walk)

    @property
    def _unrolled(self) -> int:
        count = self.walk[-1][0]
        if count <= UNROLLED_STEPS:
            return count
        small = self.pixels * len(self.counts) <= SMALL_TILE and count % 2 == 0
        return min(count, max(self.dot.span, 2 if small else 1))

    @property
    def slots(self) -> int:
        """How often each tile prefetches."""
        count = self.walk[-1][0]
        return self._steps // count * (count // self._unrolled) if self.prefetches else 0

    def lines_to_keep_up(self, pixels: int) -> int:
        """The cache lines that a round must prefetch for a block to arrive while the one before serves `pixels`."""
        return ceil_div(
            len(self.counts) * self._unrolled * self.dot.step_size(self.counts[0]), LINE * ceil_div(pixels, self.pixels)
        )

    def _sum(
        self, k: Function, block: Block, source: Ptr, pixels: int, sums: Sums, prefetcher: Prefetcher | None
    ) -> None:
        step_size = len(self.counts) * self.dot.step_size(sums[0][0].lanes)
        *outer, (count, stride) = self.walk
        unrolled = self._unrolled
        rounds, rest = divmod(count, unrolled)

        def multiply(inputs: Ptr, weights: Ptr, steps: int) -> None:
            self.dot.multiply(sums, [inputs + pixel * self.pixel_stride for pixel in range(pixels)], weights, steps)

        with _nest(k, tuple(outer), source, block.weights, step_size * count) as (inputs, weights):
            with _nest(k, ((rounds, stride * unrolled),), inputs, weights, step_size * unrolled) as operands:
                if prefetcher:
                    prefetcher.slot()
                multiply(*operands, unrolled)
            if rest:
                multiply(inputs + (count - rest) * stride, weights + (count - rest) * step_size, rest)
        if self.table.has_extras:
            with block.extra_steps(self._steps, step_size) as (offset, weights):
                multiply(source + offset, weights, 1)


@contextmanager
def _nest(k: Function, loops: Walk, inputs: Ptr, weights: Ptr, step_size: int) -> Iterator[tuple[Ptr, Ptr]]:
    """Yields the inputs and the weights of each step; the weights simply follow one another."""
    span = step_size * math.prod(count for count, _ in loops)
    with ExitStack() as stack:
        for count, stride in loops:
            span //= count
            if count > 1:
                index = stack.enter_context(k.loop(count))
                inputs, weights = inputs + index * stride, weights + index * span
        yield inputs, weights
