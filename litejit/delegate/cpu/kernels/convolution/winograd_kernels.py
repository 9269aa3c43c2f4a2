"""The transforms of Winograd's F(4x4, 3x3), at the points 0, ±1, ±2 and infinity.

A tile of 4x4 outputs is Aᵀ (sum over channels of (G w Gᵀ) * (Bᵀ patch B)) A, with 36 products for each pair of channels
in place of 144. Between the kernels here, a tile is 36 places, each with all its channels.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice, product

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Var, Vec, f32, fma, i32, maximum, minimum
from litejit.codegen.isa import Isa, Sums
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.packed import Block, TableFormat
from litejit.delegate.cpu.kernels.matmul.tile_store import cells
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.sizes import ceil_div

TILE, TAPS, PATCH = 4, 3, 6
PLACES = PATCH * PATCH

# An output's error is about 3e-7 of the root of the sum of its tile's squared products, and seldom ten times that. On
# ordinary data that root is about ten times a typical output.
MOST_CANCELLED = 256
_SQUARED_SAFELY = 1e-15, 1e15  # the magnitudes between which those squares neither vanish nor overflow

_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def transform_weights(weights: Weights) -> Weights:
    """G w Gᵀ: from [channels, 3 * 3 * depth] to [36 * channels, depth]."""
    channels, depth, factors = weights.rows, weights.columns // TAPS**2, np.kron(_G, _G).astype(np.float32)

    def read(rows: np.ndarray, span: slice) -> np.ndarray:
        places, own = np.divmod(rows, channels)
        wanted, positions = np.unique(own, return_inverse=True)
        taps = np.stack([weights.sliced(range(at, at + depth)).read(wanted, span) for at in range(0, 9 * depth, depth)])
        first = places.min()
        return np.tensordot(factors[first : places.max() + 1], taps, 1)[places - first, positions]

    return weights.derived("Winograd", read, PLACES * channels, depth)


def _forward(d: Sequence[Vec]) -> list[Vec]:
    """Bᵀ d."""
    even, odd, far_even, far_odd = fma(d[2], -4, d[4]), fma(d[1], -4, d[3]), d[4] - d[2], d[3] - d[1]
    first, last = fma(d[0] - d[2], 4, far_even), fma(far_odd, -4, d[5] - d[3])
    return [first, even + odd, even - odd, fma(far_odd, 2, far_even), fma(far_odd, -2, far_even), last]


def _backward(m: Sequence[Vec]) -> list[Vec]:
    """Aᵀ m."""
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + even + far_even, fma(far_odd, 2, odd), fma(far_even, 4, even), fma(far_odd, 8, odd + m[5])]


def _both_ways(transform: Callable[[Sequence[Vec]], list[Vec]], load: Callable[[int, int], Vec]) -> Iterator[list[Vec]]:
    """The rows of the result, each made only when it is wanted, which keeps few values alive."""
    columns = [transform([load(row, column) for row in range(PATCH)]) for column in range(PATCH)]
    return map(transform, zip(*columns, strict=True))


def _exceeds(values: Vec, limit: Vec) -> Vec:
    """Whether any lane is greater, or NaN."""
    return (values <= limit).select(values.like(0).view(i32), 1).reduce(operator.or_) > 0


def _least_of_largest(vectors: Sequence[Vec]) -> Vec:
    """The least, over the vectors, of the largest magnitude in each.

    Each round merges two vectors into one that has half as many lanes for each of those that it stands for.
    """
    vectors, lanes = [abs(vector) for vector in vectors], len(vectors[0])
    for stride in (lanes >> round_ for round_ in range(1, lanes.bit_length())):
        low = [lanes + lane - stride if lane & stride else lane for lane in range(lanes)]
        high = [pick + stride for pick in low]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [maximum(a.shuffle(low, b), a.shuffle(high, b)) for a, b in pairs]
    return reduce(minimum, vectors).reduce(minimum)


@dataclass(frozen=True)
class Patches(Kernel):
    """`count` rows of tiles from padded rows. Tiles lie `stride` bytes apart."""

    source: Plain
    stride: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, count = k.pointer(), k.pointer(), k.integer()
        pixel, line = 4 * self.source.channels, 4 * self.source.row
        across = line // pixel // TILE
        with k.loop(count) as row, k.loop(across) as tile, tiles(k, pixel, isa.vector_size) as channel:
            patch = source + ((row * line + tile * pixel) * TILE + channel)
            places = target + ((row * across + tile) * self.stride + channel)
            rows = _both_ways(_forward, lambda y, x: (patch + y * line + x * pixel).load(f32, isa.lanes))
            for y, values in enumerate(rows):
                for x, value in enumerate(values):
                    (places + (y * PATCH + x) * pixel).store(value)


@dataclass(frozen=True)
class Tiles(Kernel):
    """The outputs of `count` rows of tiles, each `height` pixels high.

    The transforms mix a patch's values, so each output's error is in proportion to the products of the whole tile, even
    those of inputs that its window misses. A tile is therefore summed again, directly from the padded rows and the
    blocks' own weights, unless

        sqrt(the sum over its places of product²)  <=  MOST_CANCELLED * min(weakest, ceiling)

    in every channel. `weakest` is the least, over the tile's pixels, of a pixel's largest |sum| among the channels of
    one vector. Any vector will do, so it is found again only when the last one's is too small. A NaN, an infinity and
    an overflow fail the test too.
    """

    source: Plain
    height: int
    ceiling: float  # no result is larger, however large the sums are
    table: TableFormat
    epilogue: Epilogue

    def emit(self, k: Function, isa: Isa) -> None:
        products, source, table, blocks, count = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        writer, layout = EpilogueWriter(k, isa, self.epilogue, 1), self.epilogue.layout
        place, across = 4 * layout.channels, ceil_div(layout.width, TILE)

        def tile(row: Vec, column: Vec, width: int) -> None:
            limit = Var(k.constant(f32, -1))
            with k.loop(blocks) as number:
                block = Block(table, number, self.table)
                places = products + ((row * across + column) * (PLACES * place) + 4 * block.output)
                sums = writer.start(block, self.height * width, f32)
                bias, squares = sums[0][0].value, [Var(k.constant(f32, 0, isa.lanes)) for _ in range(2)]

                def load(y: int, x: int) -> Vec:
                    (places + (PLACES + y * PATCH + x) * place).prefetch()
                    value = (places + (y * PATCH + x) * place).load(f32, isa.lanes)
                    squares[x % 2].value = fma(value, value, squares[x % 2].value)
                    return value + bias if y == x == 1 else value  # this place counts once in every output

                rows = islice(_both_ways(_backward, load), self.height)
                values = [value for outputs in rows for value in outputs[:width]]
                for (sum_,), value in zip(sums, values, strict=True):
                    sum_.value = value
                energy = squares[0].value + squares[1].value
                with k.when(_exceeds(energy, limit.value)):
                    limit.value = self._limit(values)
                    with k.when(_exceeds(energy, limit.value)):
                        patch = source + (row * self.source.row + column * self.source.channels) * (4 * TILE)
                        self._sum_directly(patch, block, bias, sums, width)
                offset = (row * layout.row + column * layout.channels) * TILE + block.output
                writer.write(block, sums, cells(layout, width, [isa.lanes], isa.lanes, self.height), offset)

        whole, rest = divmod(layout.width, TILE)
        with k.loop(count) as row:
            with k.loop(whole) as column:
                tile(row, column, TILE)
            if rest:
                tile(row, k.index(whole), rest)

    def _limit(self, sums: Sequence[Vec]) -> Vec:
        """The square of the test's right side, or -1, which nothing meets, where squares could have vanished."""
        least, most = _SQUARED_SAFELY
        weakest = minimum(_least_of_largest(sums), min(self.ceiling, most))
        root = weakest * MOST_CANCELLED
        return ((weakest >= least) | weakest.equals(0)).select(root * root, -1)

    def _sum_directly(self, patch: Ptr, block: Block, bias: Vec, sums: Sums, width: int) -> None:
        k, lanes, run = patch.k, len(bias), TAPS * self.source.channels
        for (sum_,) in sums:
            sum_.value = bias
        with k.loop(TAPS) as row, k.loop(run) as step:
            weights = (block.weights + (row * run + step) * (4 * lanes)).load(f32, lanes)
            inputs = patch + (row * self.source.row + step) * 4
            for (sum_,), (y, x) in zip(sums, product(range(self.height), range(width)), strict=True):
                value = (inputs + 4 * (y * self.source.row + x * self.source.channels)).load(f32)
                sum_.value = fma(weights, value, sum_.value)
