"""The choice of `Depthwise`'s tile, from shapes and the ISA."""

from __future__ import annotations

from functools import lru_cache
from itertools import product

from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.convolution.depthwise import Cover, DepthwiseTile, filled_half
from litejit.graph.sizes import ceil_div
from litejit.ops import Window

MOST_UNROLLED = 64  # taps of a window whose rows are written out
SMALL_WINDOW = 9  # the same where loads are part of other instructions, so that writing them out saves less
NARROW = 5  # pixels; a tile no wider takes several rows, to have enough sums to cover the dot's latency
BLENDED_TAPS = 7  # of a row; the patterns of more would not stay in registers
BLENDED_PIXELS = 100  # of an image, to repay reading the further patterns
BAND = 14  # rows that a call is taken to have

# In instructions.
LOAD = 0.6  # most pair up
SHIFT = 1.5
PER_SUM = 4  # to start and to finish it
PER_TILE = 6
PER_ROW = 16  # of tiles


@lru_cache(maxsize=1024)
def depthwise_tile(
    isa: Isa, dot: Dot, vertical: Window, horizontal: Window, channels: int
) -> tuple[DepthwiseTile, Cover]:
    cover, width, most = Cover.of(horizontal, dot), horizontal.output, isa.registers // 2
    taps = vertical.kernel * horizontal.kernel
    if isa.load_store and taps <= MOST_UNROLLED and horizontal.stride <= 4:
        return _fewest_instructions(isa, dot, vertical, cover, channels)
    if not isa.load_store and horizontal.kernel <= BLENDED_TAPS and vertical.output * width >= BLENDED_PIXELS:
        cover = min(cover._replace(align=cover.group), cover._replace(blends=True), key=_dots_of_a_group)
    roomy = not isa.load_store and isa.registers > 16 and dot.depth == 4  # for the further operands
    if roomy and taps <= SMALL_WINDOW:
        # The CPU prefetches for each load instruction, so in a wide image each row of the window gets its own.
        if width > 2 * most:
            return DepthwiseTile(1, most, unrolled=True), cover
        if NARROW < width <= most // 2 and channels % (2 * isa.lanes) == 0:
            return DepthwiseTile(1, width, vectors=2, unrolled=True), cover
    most //= 2 if isa.loads_early and horizontal.stride > dot.depth else 1
    # A 5x5 window then takes eight dots in place of ten, and some blends, which are free only on spare units.
    pairs = roomy and isa.spare_adders and vertical.kernel > 1 and horizontal.kernel <= BLENDED_TAPS
    pairs = pairs and any(filled_half(pattern) is not None for pattern in cover.patterns)
    if width <= most:
        return DepthwiseTile(1 if width > NARROW else most * 3 // 4 // width, width, pairs_rows=pairs), cover
    return DepthwiseTile(1, min(range(most, 7, -4), key=lambda pixels: width % pixels > 0), pairs_rows=pairs), cover


def _dots_of_a_group(cover: Cover) -> int:
    return sum(len(cover.dots(output)) for output in range(cover.group))


def _fewest_instructions(
    isa: Isa, dot: Dot, vertical: Window, shifting: Cover, channels: int
) -> tuple[DepthwiseTile, Cover]:
    """Where each load is an instruction: several rows share inputs, and several vectors share stores."""
    length, rows = shifting.window.output, min(vertical.output, BAND)

    def one_tile(cover: Cover, height: int, width: int, vectors: int) -> float:
        starts = [start for output in range(width) for start, _ in cover.dots(output)]
        shifted = {start for start in starts if start % cover.group}
        loaded = {start + step for start in shifted for step in (-2, 2)} | set(starts) - shifted
        read = {
            row * vertical.stride + tap * vertical.dilation for row in range(height) for tap in range(vertical.kernel)
        }
        inputs = len(read) * (ceil_div(len(loaded), 2) + SHIFT * len(shifted))
        weights = LOAD * (vertical.kernel * len(cover.patterns) + 3)
        dots = height * vertical.kernel * len(starts) * max(1, dot.cycles)
        stores = height * width * (vectors if dot.accumulator.floating else 2 if vectors == 1 else 1)
        return vectors * (inputs + weights + dots + PER_SUM * height * width) + stores + PER_TILE

    def registers(tile: DepthwiseTile, cover: Cover) -> int:
        """The sums, some weights, the inputs that are kept for the next row of the tile, and those in use."""
        height, width, vectors, *_ = tile
        inputs = len({start for output in range(width) for start, _ in cover.dots(output)})
        kept = min(len(cover.patterns), 4) + inputs * (height - 1)
        return vectors * (height * width + kept) + inputs + dot.temporaries // 2 + 1

    def cost(tile: DepthwiseTile, cover: Cover) -> float:
        height, width, vectors, *_ = tile
        whole, rest = divmod(length, width)
        row = whole * one_tile(cover, height, width, vectors) + (rest and one_tile(cover, height, rest, vectors))
        return (row + PER_ROW) * ceil_div(rows, height) * ceil_div(channels, vectors * isa.lanes)

    tallest = min(rows, 4) if vertical.stride == 1 or length <= 4 else 1  # rows far apart share too little
    widths = [width for width in range(1, min(length, 16) + 1) if width == length or width % shifting.group == 0]
    blocks = [
        vectors
        for vectors in (1, 2, 4)
        if vectors == 1 or (channels % isa.lanes == 0 and channels >= vectors * isa.lanes)
    ]
    tiles = [
        DepthwiseTile(height, width, vectors, unrolled=True)
        for height, width, vectors in product(range(1, tallest + 1), widths, blocks)
        if height * width * vectors <= isa.registers // 2
    ]
    covers = dict.fromkeys([shifting, shifting._replace(align=shifting.group)])
    return min(product(tiles, covers), key=lambda choice: (max(registers(*choice), isa.registers), cost(*choice)))
