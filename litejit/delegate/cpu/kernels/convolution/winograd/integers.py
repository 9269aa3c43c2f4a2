"""Winograd's method on 8-bit values, which gives exactly the sums of the direct one.

With G scaled to integers, both operands of the products fit in 16 bits. Their sums and the output's transform may wrap,
which leaves scale² times each true sum, modulo 2^32. That factor is 9 * 2^n. Multiplying by the inverse of 9 modulo
2^32 leaves 2^n times the sum, and a shift gives the sum itself if its magnitude is under 2^(31 - n). The weights decide
that while compiling. Where they do not allow it, the depth is cut into parts whose sums are recovered separately.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from litejit.codegen.dsl import Ptr, Vec, i32
from litejit.delegate.cpu.kernels.convolution.winograd.kernels import Outputs, Tile
from litejit.delegate.cpu.kernels.convolution.winograd.transforms import TAPS, TILE, Transform
from litejit.delegate.cpu.kernels.matmul.epilogue import EpilogueWriter
from litejit.delegate.cpu.kernels.matmul.packed import Block
from litejit.delegate.cpu.kernels.matmul.tile_store import cells
from litejit.delegate.cpu.kernels.matmul.weights import Weights

MOST_PARTS = 4  # each takes a few kilobytes of the stack
_INPUT_RANGE = 255  # the inputs lie in an interval of this length, which includes 0
_INVERSE_OF_9 = pow(9, -1, 2**32)


def _shift(transform: Transform) -> int:
    return (transform.scale**2 // 9).bit_length() - 1


def exact_parts(transform: Transform, weights: Weights) -> int | None:
    """The fewest equal parts of the depth with which every sum is exact, for any input."""
    depth = weights.columns // TAPS**2

    def reach(parts: int) -> int:
        """The largest total, in any part of any channel, of its positive weights or of its negative ones."""
        runs = (weights.sliced(range(at, at + depth // parts)) for at in range(0, weights.columns, depth // parts))
        totals = [(run.sums(lambda values: np.maximum(values, 0)), run.sums()) for run in runs]
        positive, total = np.reshape(totals, (TAPS**2, parts, 2, -1)).sum(0).swapaxes(0, 1)
        return int(np.maximum(positive, positive - total).max())

    def search() -> int | None:
        largest = max(int(np.abs(values, dtype=np.int32).max()) for _, values in weights.pieces())
        if largest * int(np.abs(transform.factors).sum(1).max()) ** 2 >= 2**15:
            return None  # only uint8 weights that lie far from their zero point
        counts = (parts for parts in range(1, MOST_PARTS + 1) if depth % parts == 0)
        return next((parts for parts in counts if _INPUT_RANGE * reach(parts) < 2 ** (31 - _shift(transform))), None)

    return weights.remember(("parts", transform), search)


@dataclass(frozen=True)
class IntegerOutputs(Outputs):
    """The columns are transformed onto the stack, and then a loop takes the rows, so the epilogue is written once."""

    parts: int

    def _write(self, writer: EpilogueWriter, tile: Tile, width: int, blocks: Iterator[Block], offset: Vec) -> None:
        k, lanes, size = writer.k, writer.isa.lanes, writer.isa.vector_size
        transform, layout, patch = self.transform, self.epilogue.layout, self.transform.patch
        place, row_size = 4 * layout.channels * self.parts, self.parts * patch * size
        rows = Ptr.at((k.stack(TILE * row_size + size) + size).address & -size)  # so that none crosses a cache line

        def exact_sums(row: Ptr) -> list[Vec]:
            scaled = transform.backward([(row + x * size).load(i32, lanes) for x in range(patch)])
            return [value * _INVERSE_OF_9 >> _shift(transform) for value in scaled]

        for block in blocks:
            with k.loop(self.parts) as part:
                places = tile.places + (block.output + part * layout.channels) * 4
                for x in range(patch):
                    column = [(places + (y * patch + x) * place).load(i32, lanes) for y in range(patch)]
                    for y, value in enumerate(transform.backward(column)):
                        (rows + part * (patch * size) + y * row_size + x * size).store(value)
            with k.loop(self.height) as row:
                parts = [exact_sums(rows + row * row_size + part * patch * size) for part in range(self.parts)]
                sums = writer.start(block, width, i32)
                for (sum_,), *values in zip(sums, *parts, strict=False):
                    sum_.value = reduce(operator.add, values, sum_.value)
                writer.write(
                    block, sums, cells(layout, width, [lanes], lanes), offset + block.output + row * layout.row
                )
