"""The depthwise kernel. Its input is `Interleaved`, so that one dot instruction takes several taps of a row."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from litejit.codegen.dsl import Function, Ptr, Sizes, Vec, minimum, u16, u32
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.gemm import only_half
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved
from litejit.delegate.cpu.kernels.matmul.packed import Block, TableFormat
from litejit.delegate.cpu.kernels.matmul.tile_store import cells
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.frozen import frozen
from litejit.graph.sizes import round_up
from litejit.ops import Window

MOST_TAPS = 128  # in a row of the window, whose dots are written out

Pattern = tuple[int, ...]  # the tap that each of a dot's products takes, or -1 for none


class Cover(NamedTuple):
    """How dots make the outputs of a row from one row of the input. Pixels count from the start of the padded row.

    A dot starts on a multiple of `align`. Starting in the middle of a group of four costs a shift, which two outputs
    share; that way three taps are always one dot. With `blends` it costs a blend instead, which does not hold up the
    dots as a shift may, but leaves the two pairs of pixels swapped and so needs twice as many patterns of weights.
    """

    window: Window
    depth: int  # of a dot
    group: int  # pixels that lie together in a lane
    align: int
    blends: bool = False

    @classmethod
    def of(cls, window: Window, dot: Dot) -> Cover:
        return cls(window, dot.depth, dot.together, min(dot.depth, 2))

    def dots(self, output: int) -> list[tuple[int, Pattern]]:
        """The pixel at which each of an output's dots starts, and its taps."""
        window = self.window
        first = round_up(window.before, self.group) - window.before + output * window.stride
        taps = {first + tap * window.dilation: tap for tap in range(window.kernel)}
        dots = []
        while taps:
            start = min(taps) - min(taps) % self.align
            pattern = tuple(taps.pop(start + place, -1) for place in range(self.depth))
            swapped = start % self.group if self.blends else 0
            dots.append((start, pattern[swapped:] + pattern[:swapped]))
        return dots

    @property
    def patterns(self) -> list[Pattern]:
        """The vectors of weights that each row of the window needs."""
        outputs = range(min(self.window.output, max(2, self.group if self.blends else self.align)))
        return list(dict.fromkeys(pattern for output in outputs for _, pattern in self.dots(output)))


def filled_half(pattern: Pattern) -> int | None:
    """Which half of a lane has all its taps, if one does."""
    return next((half for half in (0, 1) if max(pattern[2 - 2 * half : 4 - 2 * half]) < 0), None)


def _join_halves(first: Vec, second: Vec, half: int) -> Vec:
    """That half of each lane of the first, and in the other half, the same of the second."""
    kept, swapped = first.view(u16), second.view(u32).apply("fshl", second.view(u32), 16).view(u16)
    return kept.shuffle((n + (n % 2 != half) * len(kept) for n in range(len(kept))), swapped).view(first.type)


def input_layout(window: Window, channels: int, dot: Dot, lanes: int) -> Interleaved:
    """It also has all the groups that dots of any wider alignment read."""
    cover, left = Cover.of(window, dot), round_up(window.before, dot.together)
    read = max(cover.dots(output)[-1][0] for output in range(window.output)[-2:]) + dot.depth
    right = round_up(max(read, left + window.size), cover.group) - left - window.size
    return Interleaved(dot.inputs, channels, window.size, left, right, lanes, cover.group)


class DepthwiseTile(NamedTuple):
    height: int
    width: int
    vectors: int = 1
    unrolled: bool = False  # the rows of the window are written out, so that the tile's rows share their inputs
    pairs_rows: bool = False  # two rows of the window share each dot of which either would fill only one half


@frozen
class Depthwise(Kernel):
    """`count` rows of output, at least a tile's."""

    dot: Dot
    tile: DepthwiseTile
    source: Interleaved
    cover: Cover
    taps: int  # rows of the window
    stride: int  # vertical, as is the dilation
    dilation: int
    table: TableFormat
    epilogue: Epilogue
    sweep: int = 1  # rows of tiles that a block takes before the next one starts

    def emit(self, k: Function, isa: Isa) -> None:
        x, table, blocks, count = k.pointer(), k.pointer(), k.integer(), k.integer()
        height, full, vectors, unrolled, pairs_rows = self.tile
        writer = EpilogueWriter(k, isa, self.epilogue, vectors)
        layout, lanes = self.epilogue.layout, self.source.lanes

        def tile(block: Block, source: Ptr, offset: Vec, width: int) -> None:
            sums = writer.start(block, height * width, self.dot.accumulator)
            if unrolled:
                self._add_rows(isa, source, block.weights, sums, self.taps)
            else:
                together = 2 if pairs_rows else 1
                walks = (block.weights, together * self._step_size), (source, together * self.dilation * self._row)
                with k.cursors(self.taps // together, *walks) as (weights, first):
                    self._add_rows(isa, first, weights, sums, together)
                if self.taps % together:
                    last = source + (self.taps - 1) * self.dilation * self._row
                    self._add_rows(isa, last, block.weights + (self.taps - 1) * self._step_size, sums, 1)
            if self.table.has_extras:
                with block.extra_steps(self.taps * self._step_size, self._step_size) as (row, _, weights):
                    self._add_rows(isa, source + row, weights, sums, 1)
            counts = [min(lanes, layout.channels)] * vectors
            writer.write(block, sums, cells(layout, width, counts, lanes, height), offset)

        whole, rest = divmod(self.cover.window.output, full)
        advance = full * self.cover.window.stride * lanes * self.dot.inputs.size
        swept = self.sweep * height
        with k.loop(count, step=swept) as top, k.loop(blocks) as number:
            block = Block(table, number, self.table, isa)
            with k.loop(minimum(count, top + swept), top, height) if self.sweep > 1 else nullcontext(top) as row:
                row = minimum(row, count - height)
                source, first = x + (block.input + row * (self.stride * self._row)), block.output + row * layout.row
                with k.loop(whole) as index:
                    tile(block, source + index * advance, first + index * (full * layout.stride), full)
                if rest:
                    tile(block, source + whole * advance, first + whole * full * layout.stride, rest)

    def generalized(self, size: Sizes, isa: Isa) -> Depthwise:
        source, epilogue = self.source.generalized(size, isa.lanes), self.epilogue.generalized(size, isa.lanes)
        return replace(self, source=source, epilogue=epilogue, sweep=size(self.sweep, least=2))

    @property
    def _row(self) -> int:
        return self.source.row * self.dot.inputs.size

    @property
    def _step_size(self) -> int:
        return len(self.cover.patterns) * self.dot.step_size(self.tile.vectors * self.source.lanes)

    def _add_rows(self, isa: Isa, source: Ptr, weights: Ptr, sums: Sums, taps: int) -> None:
        """Add so many rows of the window to every sum."""
        dot, cover, (height, _, vectors, unrolled, pairs_rows) = self.dot, self.cover, self.tile
        width, known, pixels = len(sums) // height, cover.patterns, self._reader(isa, source)
        join = cache(_join_halves)

        @cache
        def factors(tap: int, pattern: Pattern, vector: int) -> Vec:
            number = known.index(pattern) * vectors + vector
            return dot.load_weights(weights + tap * self._step_size, number, self.source.lanes)

        work = [(n, pixel, *each) for pixel in range(len(sums)) for n, each in enumerate(cover.dots(pixel % width))]
        if unrolled:
            work.sort()  # so that no dot waits for the one just before it
        # LLVM starts all that it can at once, which must be held to what the registers take.
        between = dot.temporaries or (len(work) if taps > 3 or dot.depth == 1 else 0)
        for tap, vector in product(range(taps), range(vectors)):
            for (*_, pattern), neighbour in product(work, range(vectors)) if unrolled else ():
                factors(tap, pattern, neighbour)  # their loads pair up
            for done, (_, pixel, start, pattern) in enumerate(work, 1):
                sum_, row = sums[pixel][vector], pixel // width * self.stride + tap * self.dilation
                x, w = pixels(row, start, vector), factors(tap, pattern, vector)
                if pairs_rows and taps == 2 and (half := filled_half(pattern)) is not None:
                    if not tap:
                        continue
                    x = join(pixels(row - self.dilation, start, vector), x, half)
                    w = join(factors(0, pattern, vector), w, half)
                if cover.group < dot.depth and max(pattern[cover.group :]) < 0:
                    x, w = (operand.part(0, cover.group * self.source.lanes) for operand in (x, w))
                if dot.accumulator.floating and min(pattern) < 0:  # zero times infinity is NaN
                    x = only_half(x, pattern.index(max(pattern)))
                sum_.value = dot.accumulate(sum_.value, x, w)
                if unrolled and between and (done % between == 0 or done == len(work)):
                    source.k.keep_order(sum_.value)

    def _reader(self, isa: Isa, source: Ptr) -> Callable[[int, int, int], Vec]:
        """Gives a dot's inputs by their row, first pixel and vector, and makes each only once."""
        type, layout = self.dot.inputs, self.source

        @cache
        def line(row: int) -> Ptr:
            # Loads pair up only at small offsets from a register.
            return (source + row * self._row).opaque() if self.tile.unrolled else source + row * self._row

        @cache
        def pixels(row: int, start: int, vector: int) -> Vec:
            group, within = divmod(start, layout.group)
            if not within:
                place = line(row) + (vector * layout.plane + start * layout.lanes) * type.size
                return place.load(type, isa.vector_size // type.size)
            low, high = (pixels(row, start + step, vector).view(u16) for step in (-within, within))
            if self.cover.blends:
                return high.shuffle((pair + pair % 2 * len(high) for pair in range(len(high))), low).view(type)
            return isa.straddle(low.view(u32), high.view(u32), bool(group % 2)).view(type)

        return pixels
