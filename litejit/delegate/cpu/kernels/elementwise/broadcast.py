"""The tile of a broadcast that fills vectors best."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from litejit.graph import Shape
from litejit.graph.sizes import ceil_div

# In instructions, which is also how the cost of an expression is counted.
_LOOP_TURN = 2
_LOOP_ENTRY = 12
_CODE_PER_TILE = 128  # bounds how far the expression is unrolled
_LARGE = 50_000  # elements, which repay three times as much code
MOST_VECTORS = 9


@lru_cache(maxsize=1024)
def choose_tile(sizes: Shape, lanes: int, cost: float) -> Shape:
    """The box that one turn of the innermost loop computes: a part of one axis, and all of the axes after it.

    It is the one that wastes least on lanes left empty, on elements computed twice at the axis's end, and on loops.
    """
    code = _CODE_PER_TILE * (3 if math.prod(sizes) >= _LARGE else 1)
    longest = lanes * int(np.clip(code // cost, 2, MOST_VECTORS))

    def price(tile: Shape) -> float:
        axis, vectors = len(sizes) - len(tile), ceil_div(math.prod(tile), lanes)
        straddling = 1.25 if math.prod(tile) % lanes else 1  # the vectors of a ragged tile cross cache lines
        turn = vectors * cost * straddling + _LOOP_TURN
        return math.prod(sizes[:axis]) * (ceil_div(sizes[axis], tile[0]) * turn + _LOOP_ENTRY) * (1 + vectors / 50)

    tiles = set()
    for axis, size in enumerate(sizes):
        block = math.prod(sizes[axis + 1 :])
        tiles |= {(min(size, room // block), *sizes[axis + 1 :]) for room in range(longest, block - 1, -lanes)}
    return min(sorted(tiles), key=price)
