"""The kernel of every product that sums over channels. It holds a tile of pixels by output channels in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import or_
from typing import NamedTuple

from litejit.codegen.dsl import Function, Ptr, Sizes, Symbolic, Var, Vec, f32, fma, minimum, u32
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.guarded import GuardedDot
from litejit.delegate.cpu.kernels.matmul.layer import Walk
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved
from litejit.delegate.cpu.kernels.matmul.loops import PackedSteps, indexed_loops, pointer_loops
from litejit.delegate.cpu.kernels.matmul.packed import Block, Scales, TableFormat, scales_size
from litejit.delegate.cpu.kernels.matmul.tile_store import cells, pad_plane
from litejit.delegate.cpu.prefetch import Prefetcher
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div

UNROLLED_STEPS = 3  # an innermost loop this short is written out
SMALL_TILE = 16  # sums up to which two steps share the cost of a round of the loop
DEEP_RUN = 32  # steps from which two of a dot's spans do


def only_half(pairs: Vec, half: int) -> Vec:
    """Pairs of 16-bit floats, with zero in place of the other half of each."""
    return (pairs.view(u32) & 0xFFFF << 16 * half).view(pairs.type)


class Taps(NamedTuple):
    """A rectangle of a window."""

    walk: Walk
    skipped: tuple[int, int]  # as in `Gemm`
    offset: int  # bytes to its first input from that of the whole window


@frozen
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
    # The blocks of weights that each tile of a flat row takes. They share its inputs.
    blocks: int = 1
    # Whether the first tile of a call widens its block of narrow weights for all the others, into scratch memory,
    # whose address is the last argument.
    widens_once: bool = False
    odd: bool = False  # whether each run ends on half a pair of 16-bit floats, of which the other half may be NaN
    # If each run of bytes ends on a step with only so many, the last steps of several runs are joined into one.
    tail: int = 0
    # If it reads its weights only once, it fetches them just ahead of their use, with so many bytes on their way.
    ahead: int = 0
    scattered: bool = False  # whether each pixel of a flat row has a cache line of inputs, far from the next one's
    group_size: int = 0  # bytes of a group's inputs, if there are several groups and the dot has a header
    # The bytes of a block's weights for taps that lie in the padding: at its start, and after each row of the window.
    skipped: tuple[int, int] = (0, 0)
    offset: int = 0  # and the bytes of their inputs, before the first that is read
    # Integers are padded with their zero point. Those taps are summed once in a call, for all of its pixels.
    padding: tuple[Taps, ...] = ()
    scales: Scales | None = None  # with these, each run's integer sums are scaled and added up as floats

    def emit(self, k: Function, isa: Isa) -> None:
        prefetcher = Prefetcher(k, self.prefetches) if self.prefetches else None
        x, table, blocks, count = k.pointer(), k.pointer(), k.integer(), k.integer()
        writer = EpilogueWriter(k, isa, self.epilogue, len(self.counts))
        scratch = k.pointer() if self.widens_once else None
        layout, lanes = self.epilogue.layout, isa.lanes

        def tile(
            group: Sequence[Block], source: Ptr, offsets: Sequence[Vec], pixels: int, first: Vec | None = None,
            start: Ptr | None = None,
        ) -> None:  # fmt: skip
            type = f32 if self.scales else self.dot.accumulator
            if start:
                starts = [(start + vector * isa.vector_size).load(type, lanes) for vector in range(len(self.counts))]
                sums: list[Sums] = [[[Var(value) for value in starts] for _ in range(pixels)]]
            else:
                sums = [writer.start(block, pixels, type) for block in group]
            if isinstance(self.dot, GuardedDot):
                self._sum_guarded(isa, self.dot, sums, source, pixels, group, prefetcher)
                return write(group, sums, offsets)
            if self.dot.header:
                self._add_headers(sums, source + self._to_header(group[0]), pixels)
                source += self.dot.header
            with nullcontext(sums) if self._by_runs else self._arranged(sums) as arranged:
                weights, inputs = [block.weights + self.skipped[0] for block in group], source + self.offset
                if first is not None:
                    with k.when(first):
                        self._sum(isa, arranged, inputs, pixels, weights, scratch, prefetcher)
                    with k.when(~first):
                        self._sum(isa, arranged, inputs, pixels, weights, scratch, prefetcher, widened=True)
                else:
                    self._sum(isa, arranged, inputs, pixels, weights, scratch, prefetcher, widened=bool(scratch))
                for block, part in zip(group, arranged, strict=True):
                    self._add_extras(part, source, pixels, block)
            if isa.loads_early:  # or the epilogue's parameters would take registers from a tile that has no loop
                k.keep_order(sums[-1][-1][-1].value)
            return write(group, sums, offsets)

        def write(group: Sequence[Block], sums: Sequence[Sums], offsets: Sequence[Vec]) -> None:
            for block, part, offset in zip(group, sums, offsets, strict=True):
                writer.write(block, part, cells(layout, len(part), self.counts, lanes), offset)

        def flat(group: Sequence[Block]) -> None:
            with k.loop(count, step=self.pixels) as pixel:
                pixel = minimum(pixel, count - self.pixels)
                source = x + (group[0].input + pixel * self.pixel_stride)
                offsets = [block.output + pixel * layout.stride for block in group]
                if self.scattered:
                    self._prefetch_pixels(source, writer.output + offsets[0] * layout.type.size)
                tile(group, source, offsets, self.pixels, pixel.equals(0) if scratch else None)

        def rows(block: Block, width: int) -> None:
            (whole, rest), advance = divmod(width, self.pixels), self.pixels * self.pixel_stride
            start = self._sum_padding(isa, writer, block, x + block.input) if self.padding else None
            with k.loop(count) as number:
                source, row = x + (block.input + number * self.row_stride), block.output + number * layout.row
                first, stride = row + layout.offset(layout.left, 0, lanes), layout.offset(self.pixels, 0, lanes)
                with k.loop(whole) as index:
                    widens = (number | index).equals(0) if scratch else None
                    tile([block], source + index * advance, [first + index * stride], self.pixels, widens, start)
                if rest:
                    tile([block], source + whole * advance, [first + whole * stride], rest, None, start)
                if isinstance(layout, Interleaved):
                    plane, padding = writer.output + row * layout.type.size, writer.padding()
                    for vector in range(len(self.counts)):
                        pad_plane(plane + vector * layout.plane * layout.type.size, layout, padding)

        # The blocks of a tile lie far apart, so that each is read as part of a long stream, which the CPU prefetches.
        distance = (blocks + self.blocks - 1) // self.blocks if self.blocks > 1 else blocks
        with k.loop(distance) as first:
            others = (minimum(first + distance * number, blocks - 1) for number in range(1, self.blocks))
            group = [Block(table, number, self.table, isa) for number in (first, *others)]
            if self.width is None:
                flat(group)
            else:
                rows(group[0], self.width)

    def generalized(self, size: Sizes, isa: Isa) -> Gemm:
        (*outer, (count, stride)), unrolled, counts, epilogue = self.walk, self._unrolled, self.counts, self.epilogue
        if count > UNROLLED_STEPS and not self.scales:
            count = size(count, unrolled + self._ends, unrolled)
        if counts[-1] == isa.lanes or (isa.masks and len(counts) > 1 and not self.scattered):
            epilogue = epilogue.generalized(size, isa.lanes)
        if counts[-1] < isa.lanes and isinstance(epilogue.layout.channels, Symbolic):
            counts = (*counts[:-1], size(counts[-1]))
        walk = (*((rounds, size(apart)) for rounds, apart in outer), (count, stride))
        pixel, row = size(self.pixel_stride), size(self.row_stride)
        general = replace(self, pixel_stride=pixel, row_stride=row, group_size=size(self.group_size))
        return replace(general, counts=counts, walk=walk, offset=size(self.offset), epilogue=epilogue)

    @property
    def _steps(self) -> int:
        return math.prod(count for count, _ in self.walk)

    @property
    def _ends(self) -> bool:
        """Whether the last step of each run is taken apart from the others."""
        return self.odd or self.tail > 0

    @property
    def _by_runs(self) -> bool:
        """Whether the dot starts afresh on each run of steps."""
        return bool(self.scales or self.dot.most_steps)

    @property
    def _unrolled(self) -> int:
        count = self.walk[-1][0]
        if isinstance(count, Symbolic):
            return count.factor
        if self.dot.for_extras is not self.dot:  # each step is several rounds already
            return 1
        if count <= UNROLLED_STEPS:
            return max(count - self._ends, 1)
        # A tall tile's widened weights of two steps would not fit the registers.
        most = SMALL_TILE // 2 if self.dot.widens and self.pixels > 1 else SMALL_TILE
        small = self.pixels * self.blocks * len(self.counts) <= most and count % 2 == 0
        deep = count >= DEEP_RUN and count % (2 * self.dot.span) == 0
        spans = 2 if deep and self.dot.span > 1 and self.dot.cycles < 1 and not self.group_size else 1
        return min(count, max(spans * self.dot.span, 2 if small else 1))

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
        isa: Isa,
        sums: Sequence[Sums],
        source: Ptr,
        pixels: int,
        blocks: Sequence[Ptr],
        scratch: Ptr | None,
        prefetcher: Prefetcher | None,
        widened: bool = False,
    ) -> None:
        """`sums` is by block. With `scratch`, the weights are read there, and first put there unless `widened`."""
        dot, wide, lanes, vectors = self.dot, self.dot.widened, sums[0][0][0].lanes, len(self.counts)
        *outer, (count, stride) = self.walk
        nest = indexed_loops if self.scales else pointer_loops
        rounds, rest = divmod(count - self._ends, unrolled := self._unrolled)
        gap = scales_size(self.scales.type.size, vectors, lanes) if self.scales else self.skipped[1]
        streams = [] if widened else [PackedSteps(block, vectors * dot.step_size(lanes), gap) for block in blocks]
        streams += [PackedSteps(scratch, vectors * wide.step_size(lanes))] if scratch else []

        def multiply(parts: Sequence[Sums], first: Ptr, places: Sequence[PackedSteps], steps: int) -> None:
            if scratch and not widened:
                (stored, target), width = (place.start for place in places), lanes // dot.pixels
                for vector in range(steps * vectors * dot.pixels):
                    (target + vector * wide.step_size(width)).store(dot.load_weights(stored, vector, width))
            for part, place in zip(parts, places[-len(parts) :], strict=True):
                chosen, span = wide if scratch else dot, dot.span if steps > max(dot.span, UNROLLED_STEPS) else steps
                for done in range(0, steps, span):
                    inputs = self._inputs(first + done * stride, pixels)
                    chosen.multiply(part, inputs, place.start + done * place.size, span)

        with (
            nest(tuple(outer), source, streams, count) as (run, places, indices),
            self._run_sums(isa, sums, blocks, indices) as parts,
        ):
            with pointer_loops(((max(rounds, 1), stride * unrolled),), run, places, unrolled) as (first, current, _):
                if prefetcher:
                    prefetcher.slot()
                for place in current if self.ahead else ():
                    for offset in range(0, unrolled * place.size + gap, LINE):  # any round may be the last before a gap
                        (place.start + self.ahead // self.blocks + offset).prefetch(level=1)
                if rounds:  # there are none if a run is only half a pair
                    multiply(parts, first, current, unrolled)
            if rest:
                done = rounds * unrolled
                multiply(parts, run + done * stride, [place.moved(done * place.size) for place in places], rest)
            if self.odd:
                halved = replace(dot, accumulate=lambda sum_, x, w: dot.accumulate(sum_, only_half(x, 0), w))
                for part, place in zip(parts, places, strict=True):
                    inputs = self._inputs(run + (count - 1) * stride, pixels)
                    halved.multiply(part, inputs, place.start + (count - 1) * place.size, 1)
        for part, block in zip(sums, blocks, strict=True) if self.tail else ():
            self._add_tails(part, source, block)

    def _sum_guarded(
        self, isa: Isa, dot: GuardedDot, sums: Sequence[Sums], source: Ptr, pixels: int, group: Sequence[Block],
        prefetcher: Prefetcher | None,
    ) -> None:  # fmt: skip
        weights = [block.weights for block in group]
        safe = reduce(or_, ((header + 4).load(u32) for header in self._inputs(source, pixels))).equals(0)
        with source.k.when(safe):
            self._add_headers(sums, source, pixels)
            self._sum(isa, sums, source + dot.header, pixels, weights, None, prefetcher)
        with source.k.when(~safe):
            for part, start in zip(sums, weights, strict=True):  # the biases have the surplus taken off
                surplus = dot.surplus_at(start, self._steps, len(self.counts), isa.lanes)
                for row in part:
                    for sum_, term in zip(row, surplus, strict=True):
                        sum_.value += term
            replace(self, dot=dot.plain)._sum(isa, sums, source + dot.header, pixels, weights, None, None)

    def _sum_padding(self, isa: Isa, writer: EpilogueWriter, block: Block, source: Ptr) -> Ptr:
        """Where it leaves a block's biases plus the sums of one pixel's taps in the padding."""
        sums, place = writer.start(block, 1, self.dot.accumulator), source.k.stack(len(self.counts) * isa.vector_size)
        for walk, skipped, offset in self.padding:
            with self._arranged([sums]) as arranged:
                part = replace(self, walk=walk, skipped=skipped)
                part._sum(isa, arranged, source + offset, 1, [block.weights + skipped[0]], None, None)
        for vector, sum_ in enumerate(sums[0]):
            (place + vector * isa.vector_size).store(sum_.value)
        return place

    def _add_tails(self, sums: Sums, source: Ptr, weights: Ptr) -> None:
        """Each run's last inputs are loaded into bytes of their own, and its weights are moved to match."""
        dot, lanes, across, bits = self.dot, sums[0][0].lanes, len(self.counts), 8 * self.tail
        (runs, apart), (count, stride) = self.walk
        for first in range(0, runs, dot.depth // self.tail):
            joined = list(enumerate(range(runs)[first : first + dot.depth // self.tail]))
            steps = [(n, weights + ((run + 1) * count - 1) * across * dot.step_size(lanes)) for n, run in joined]
            vectors = [
                reduce(or_, (dot.load_weights(step, vector, lanes).view(u32) << n * bits for n, step in steps))
                for vector in range(across)
            ]
            for pixel, row in zip(self._inputs(source + (count - 1) * stride, len(sums)), sums, strict=True):
                x, *others = ((pixel + run * apart + -n * self.tail).broadcast(u32, lanes) for n, run in joined)
                for n, other in enumerate(others, 1):
                    x ^= (x ^ other) & 2**32 - 2 ** (n * bits)
                for sum_, w in zip(row, vectors, strict=True):
                    sum_.value = dot.accumulate(sum_.value, x.view(dot.inputs), w.view(dot.weights))

    @contextmanager
    def _arranged(self, sums: Sequence[Sums]) -> Iterator[Sequence[Sums]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.dot.arranged(part)) for part in sums]

    @contextmanager
    def _run_sums(
        self, isa: Isa, sums: Sequence[Sums], blocks: Sequence[Ptr], indices: Sequence[int | Vec]
    ) -> Iterator[Sequence[Sums]]:
        """Yields what the steps of one run add to. `indices` are those of the outer loops."""
        if not self.scales:
            with self._arranged(sums) if self._by_runs else nullcontext(sums) as arranged:
                yield arranged
            return
        zeros = blocks[0].k.constant(self.dot.accumulator, 0, isa.lanes)
        integers = [[[Var(zeros) for _ in row] for row in part] for part in sums]
        with self._arranged(integers) as arranged:
            yield arranged
        vectors, type = len(self.counts), self.scales.type
        steps_size = self._steps // self.walk[0][0] * vectors * self.dot.step_size(isa.lanes)
        for block, part, terms in zip(blocks, sums, integers, strict=True):
            start = block + steps_size + indices[0] * (steps_size + scales_size(type.size, vectors, isa.lanes))
            for vector in range(vectors):
                scales = isa.convert((start + vector * isa.lanes * type.size).load(type, isa.lanes), f32)
                for row, term in zip(part, terms, strict=True):
                    row[vector].value = fma(term[vector].value.to(f32), scales, row[vector].value)

    def _to_header(self, block: Block) -> int | Vec:
        """From where a block's inputs would lie if there were no header, to its word of the header."""
        return block.input // self.group_size * 4 - block.input if self.group_size else 0

    def _add_headers(self, sums: Sequence[Sums], source: Ptr, pixels: int) -> None:
        for header, *rows in zip(self._inputs(source, pixels), *sums, strict=True):
            term = header.broadcast(self.dot.accumulator, rows[0][0].lanes)
            for sum_ in chain(*rows):
                sum_.value += term

    def _add_extras(self, sums: Sums, source: Ptr, pixels: int, block: Block) -> None:
        if not self.table.has_extras:
            return
        dot, lanes, vectors = self.dot.for_extras, sums[0][0].lanes, len(self.counts)
        steps = self._steps + sum(math.prod(count for count, _ in taps.walk) for taps in self.padding)
        start = steps * self.dot.step_size(vectors * lanes)
        with block.extra_steps(start, dot.step_size(vectors * lanes)) as (offset, used, weights):
            inputs = self._inputs(source + offset, pixels)
            if dot.by_vector and vectors > 1:
                for vector, column in enumerate(zip(*sums, strict=True)):
                    with source.k.when((used & 1 << vector).differs(0)):
                        dot.multiply([[sum_] for sum_ in column], inputs, weights + vector * dot.step_size(lanes), 1)
            else:
                dot.multiply(sums, inputs, weights, 1)

    def _prefetch_pixels(self, source: Ptr, target: Ptr) -> None:
        """A tile's outputs, and the next tile's inputs."""
        layout = self.epilogue.layout
        for pixel in range(self.pixels):
            (source + (self.pixels + pixel) * self.pixel_stride + self.dot.header).prefetch(level=1)
            for offset in range(0, sum(self.counts) * layout.type.size, LINE):
                (target + (pixel * layout.stride * layout.type.size + offset)).prefetch(level=1)

    def _inputs(self, first: Ptr, pixels: int) -> list[Ptr]:
        return [first + pixel * self.pixel_stride for pixel in range(pixels)]
