"""Winograd's method on 8-bit values, which gives exactly the sums of the direct one.

With G scaled to integers, both operands of the products fit in 16 bits. Their sums and the output's transform may wrap,
which leaves scale² times each true sum, modulo 2^32. That factor is 9 * 2^n. Multiplying by the inverse of 9 modulo
2^32 leaves 2^n times the sum, and a shift gives the sum itself if its magnitude is under 2^(31 - n). The weights decide
that while compiling. Where they do not allow it, the depth is cut into parts whose sums are recovered separately.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from litejit.codegen.dsl import Ptr, Vec, i32
from litejit.codegen.isa import Sums
from litejit.delegate.cpu.kernels.convolution.winograd.kernels import Image, Outputs, Tile
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TAPS, Transform
from litejit.delegate.cpu.kernels.matmul.packed import Block
from litejit.delegate.cpu.kernels.matmul.weights import PIECE, Weights, boxes
from litejit.graph.frozen import frozen

MOST_PARTS = 4
_INPUT_RANGE = 255  # the inputs lie in an interval of this length, which includes 0
# At each place of Bᵀ patch B, the factors of one sign add up to at most 68.
_LARGEST_PLACE = 68 * _INPUT_RANGE
_INVERSE_OF_9 = pow(9, -1, 2**32)


def _shift(transform: Transform) -> int:
    return (transform.scale**2 // 9).bit_length() - 1


def _reaches(transform: Transform, weights: Weights) -> np.ndarray:
    """A bound on the magnitude of G w Gᵀ at each place."""

    def largest() -> int:
        return max(int(np.abs(values, dtype=np.int32).max()) for _, values in weights.pieces())

    along_axis = np.abs(transform.factors).sum(1)
    return weights.remember("largest", largest) * np.kron(along_axis, along_axis)


def sums_fit_16_bits(transform: Transform, weights: Weights) -> bool:
    """Whether any transformed input plus any transformed weight does. Only places that are in doubt are read."""
    room, transformed = 2**15 - _LARGEST_PLACE, transform.weights(weights, 1)

    def fits(place: int) -> bool:
        for rows, span in boxes((weights.rows, transformed.columns), PIECE):
            values = transformed.read(place * weights.rows + np.array(rows), slice(span.start, span.stop))
            if values.min() <= -room or values.max() >= room:
                return False
        return True

    return transformed.remember("fit", lambda: all(map(fits, np.flatnonzero(_reaches(transform, weights) >= room))))


def exact_parts(transform: Transform, weights: Weights) -> int | None:
    """The fewest equal parts of the depth with which every sum is exact, for any input."""
    depth = weights.columns // TAPS**2

    def reach(parts: int) -> int:
        """The largest total, in any part of any channel, of its positive weights or of its negative ones."""
        length = depth // parts if parts > 1 else weights.columns
        runs = (weights.sliced(range(at, at + length)) for at in range(0, weights.columns, length))
        totals = [(run.sums(lambda values: np.maximum(values, 0)), run.sums()) for run in runs]
        positive, total = np.reshape(totals, (-1, parts, 2, weights.rows)).sum(0).swapaxes(0, 1)
        return int(np.maximum(positive, positive - total).max())

    def search() -> int | None:
        if _reaches(transform, weights).max() >= 2**15:
            return None  # only uint8 weights that lie far from their zero point
        counts = (parts for parts in range(1, MOST_PARTS + 1) if depth % parts == 0)
        return next((parts for parts in counts if _INPUT_RANGE * reach(parts) < 2 ** (31 - _shift(transform))), None)

    return weights.remember(("parts", transform), search)


@frozen
class IntegerOutputs(Outputs):
    parts: int

    def _summing(self, image: Image, tile: Tile, width: int) -> Callable[[Block, Sums], None]:
        def add_sums(block: Block, sums: Sums) -> None:
            with tile.row.k.loop(self.parts) as part:
                places = tile.places + (block.output + part * self.epilogue.layout.channels) * 4
                for (sum_,), value in zip(sums, self._sums(places, width, sums[0][0].lanes), strict=True):
                    sum_.value += value

        return add_sums

    def _sums(self, places: Ptr, width: int, lanes: int) -> Iterator[Vec]:
        """Of one part, pixel by pixel."""
        transform, stride = self.transform, 4 * self.epilogue.layout.channels * self.parts

        def load(y: int, x: int) -> Vec:
            return (places + (y * transform.patch + x) * stride).load(i32, lanes)

        for row in islice(transform.both_ways(transform.backward, load), self.height):
            yield from (value * _INVERSE_OF_9 >> _shift(transform) for value in row[:width])
