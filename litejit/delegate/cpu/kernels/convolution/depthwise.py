"""The depthwise kernel. Its input is `Interleaved`, so that one dot instruction takes several taps of a row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from litejit.codegen.dsl import Function, Ptr, Vec, minimum, u32
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved
from litejit.delegate.cpu.kernels.matmul.packed import Block, TableFormat
from litejit.delegate.cpu.kernels.matmul.tile_store import cells
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.sizes import round_up
from litejit.ops import Window

MOST_TAPS = 32  # in a row of the window, whose dots are written out

Pattern = tuple[int, ...]  # the tap that each of a dot's products takes, or -1 for none


def cover(window: Window, group: int, output: int) -> list[tuple[int, Pattern]]:
    """The dots that make one output from one row: the pixel at which each starts, and its taps.

    Pixels count from the start of the padded row. A dot starts on a group, or in the middle of a group of four, which
    costs one shift that two outputs share; that way three taps are always one dot.
    """
    first = round_up(window.before, group) - window.before + output * window.stride
    taps = {first + tap * window.dilation: tap for tap in range(window.kernel)}
    dots = []
    while taps:
        start = min(taps) - min(taps) % min(group, 2)
        dots.append((start, tuple(taps.pop(start + place, -1) for place in range(group))))
    return dots


def patterns(window: Window, group: int) -> list[Pattern]:
    """The vectors of weights that each row of the window needs."""
    outputs = range(min(window.output, 2))
    return list(dict.fromkeys(pattern for output in outputs for _, pattern in cover(window, group, output)))


def input_layout(window: Window, channels: int, dot: Dot, lanes: int) -> Interleaved:
    left = round_up(window.before, dot.depth)
    read = max(cover(window, dot.depth, output)[-1][0] for output in range(window.output)[-2:]) + dot.depth
    right = round_up(max(read, left + window.size), dot.depth) - left - window.size
    return Interleaved(dot.inputs, channels, window.size, left, right, lanes, dot.depth)


@dataclass(frozen=True)
class Depthwise(Kernel):
    """`count` rows of output, at least `height` of them, in tiles of `height` by `width` pixels of one vector."""

    dot: Dot
    height: int
    width: int
    source: Interleaved
    horizontal: Window
    taps: int  # rows of the window
    stride: int  # vertical, as is the dilation
    dilation: int
    table: TableFormat
    epilogue: Epilogue

    def emit(self, k: Function, isa: Isa) -> None:
        x, table, blocks, count = k.pointer(), k.pointer(), k.integer(), k.integer()
        writer = EpilogueWriter(k, isa, self.epilogue, 1)
        layout, lanes = self.epilogue.layout, self.source.lanes
        step_size = len(patterns(self.horizontal, self.dot.depth)) * isa.vector_size

        def tile(block: Block, source: Ptr, offset: Vec, width: int) -> None:
            sums = writer.start(block, self.height * width, self.dot.accumulator)
            with k.loop(self.taps) as tap:
                self._step(isa, source + tap * (self.dilation * self._row), block.weights + tap * step_size, sums)
            if self.table.has_extras:
                with block.extra_steps(self.taps, step_size) as (row, weights):
                    self._step(isa, source + row, weights, sums)
            writer.write(block, sums, cells(layout, width, [min(lanes, layout.channels)], lanes, self.height), offset)

        whole, rest = divmod(self.horizontal.output, self.width)
        advance = self.width * self.horizontal.stride * lanes * self.dot.inputs.size
        with k.loop(count, step=self.height) as row, k.loop(blocks) as number:
            row, block = minimum(row, count - self.height), Block(table, number, self.table)
            source, first = x + (block.input + row * (self.stride * self._row)), block.output + row * layout.row
            with k.loop(whole) as index:
                tile(block, source + index * advance, first + index * (self.width * layout.channels), self.width)
            if rest:
                tile(block, source + whole * advance, first + whole * self.width * layout.channels, rest)

    @property
    def _row(self) -> int:
        return self.source.row * self.dot.inputs.size

    def _step(self, isa: Isa, source: Ptr, weights: Ptr, sums: Sums) -> None:
        """Add one row of the window to every sum."""
        dot, size, width = self.dot, isa.vector_size, len(sums) // self.height
        known = patterns(self.horizontal, dot.depth)

        @cache
        def vector(pattern: Pattern) -> Vec:
            return (weights + known.index(pattern) * size).load(dot.weights, size // dot.weights.size)

        @cache
        def pixels(row: int, start: int) -> Vec:
            group, within = divmod(start, dot.depth)
            if not within:
                return (source + row * self.stride * self._row + group * size).load(dot.inputs, size // dot.inputs.size)
            low, high = (pixels(row, start + step).view(u32) for step in (-within, within))
            return high.apply("fshr", low, 16).view(dot.inputs)

        for pixel, (sum_,) in enumerate(sums):
            for start, pattern in cover(self.horizontal, dot.depth, pixel % width):
                sum_.value = dot.accumulate(sum_.value, pixels(pixel // width, start), vector(pattern))
