"""The choice of `Gemm`'s tile, from shapes and the ISA."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from litejit.codegen.isa import Dot, Isa
from litejit.graph.sizes import ceil_div

LOADS_PER_CYCLE = 1.1  # two can issue, but tiles that need more than this were measured to be slower
LOAD_CYCLES = 0.3  # what a load costs even so, since operands come from the second-level cache
WEIGHT_CYCLES = 0.02  # more for a load of weights, which breaks ties toward narrow blocks
WIDENING_CYCLES = 0.5  # and more again to widen them from bytes
ISSUES_PER_CYCLE = 4
SUM_CYCLES = 1.5  # to start, finish and store a vector of sums
TILE_CYCLES = 8  # to enter and leave a tile's loops
MANY_PIXELS = 840  # a multiple of every likely tile
MOST_PIXELS = 16  # more would run out of registers for addresses, for no gain
MOST_VECTORS = 8  # or three blocks of three, since two such have too few sums to cover the latency
OVERLAPPED_STORES = 12  # of whole vectors; more of them hold up the next tile's products. Measured on a Zen 5.
STORE_CYCLES = 16


class GemmTile(NamedTuple):
    pixels: int
    vectors: int  # of one block of weights
    blocks: int
    cycles: float  # for each pixel of all channels


def typical_length(height: int, width: int) -> int:
    """The pixels that a tile should divide: a few rows, as in a band. Long columns all share one kernel."""
    if width == 1 and height > 2 * MOST_PIXELS:
        return MANY_PIXELS
    return width * (height if height * width < 100 else ceil_div(100, 2 * width) * 2)


@lru_cache(maxsize=4096)
def gemm_tile(
    isa: Isa,
    dot: Dot,
    steps: int,
    vectors: int,
    width: int,
    group: int,
    overlaps: bool,
    block: int = 0,
    joins: bool = False,
    stores_int32: bool = False,
    most_vectors: int = MOST_VECTORS,
) -> GemmTile:
    """The fastest tile for rows of `width` pixels and `vectors` vectors of channels.

    Tiles start on multiples of `group` pixels. With `overlaps` a row ends on a whole tile, else on a smaller one.
    With `block`, the weights come in blocks of so many vectors, and otherwise of up to `most_vectors`. A tile that
    `joins` may take several blocks, to have enough sums to cover the dot's latency.
    """
    # Floats and nibbles are widened once for all the tiles, where there are several.
    weight = WEIGHT_CYCLES + WIDENING_CYCLES * (dot.widens and not dot.nibbles and not dot.inputs.floating)

    def cycles(pixels: int, across: int) -> float:
        sums, loads = pixels * across, dot.step_loads(pixels, across)
        step = max(
            dot.step_cycles(pixels, across), dot.latency, loads / LOADS_PER_CYCLE, (sums + loads + 4) / ISSUES_PER_CYCLE
        )
        waiting = STORE_CYCLES * max(0, sums - OVERLAPPED_STORES) * stores_int32
        # Without masks, bytes that end in a lone word take several instructions to store.
        stores_bytes = not (stores_int32 or dot.inputs.floating)
        if isa.load_store and stores_bytes and group == 1 and across % 2 and across < vectors:
            waiting += sums
        return steps * (step + LOAD_CYCLES * loads + weight * across) + SUM_CYCLES * sums + waiting + TILE_CYCLES

    def tile(pixels: int, across: int) -> GemmTile:
        whole, rest = divmod(width, pixels)
        row = whole * cycles(pixels, across)
        if rest:
            row += cycles(pixels, across) if overlaps else cycles(rest, across) + 0.02 * row  # twice the code
        return GemmTile(pixels, block or across, across // (block or across), ceil_div(vectors, across) * row / width)

    widest = block if block and not joins else min(vectors, most_vectors + (block == 3))
    unit = block or (2 if dot.nibbles and vectors % 2 == 0 else 1)
    widths = range(unit, widest + 1, unit)
    candidates = [
        tile(pixels, across)
        for across in widths
        for pixels in range(1, min(width, MOST_PIXELS) + 1)
        if (pixels % group == 0 or pixels == width) and dot.registers(pixels, across, steps) <= isa.registers
    ]
    return min(candidates, key=lambda tile: tile.cycles)
