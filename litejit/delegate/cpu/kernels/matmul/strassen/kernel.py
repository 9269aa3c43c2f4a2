"""The sums and differences of Strassen's method, in Winograd's form, and the kernel that takes them.

One level cuts the inputs X, the weights W and the result Y in halves both ways, and makes Y's four quarters from seven
products of quarters in place of eight. Two levels apply that to each product again. Quarters are numbered row by row,
and with two levels the first cut gives the high digit. X's rows are pixels and its columns the depth, so W's rows are
the depth and its columns the channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from litejit.codegen.dsl import Function, Ptr, Vec, i16, i32, maximum, minimum, u8
from litejit.codegen.isa import Dot, Isa, Sums
from litejit.delegate.cpu.kernels.matmul.gemm import Gemm
from litejit.delegate.cpu.kernels.matmul.inner_product import pieces, store_header
from litejit.delegate.cpu.steps import Kernel
from litejit.graph.frozen import frozen

Quarter = Any  # a `Vec`, or an array


class _Parts(tuple[Quarter, ...]):
    """A quarter that the next level cuts up."""

    def __add__(self, other: _Parts) -> _Parts:  # type: ignore[override]
        return _Parts(a + b for a, b in zip(self, other, strict=True))

    def __sub__(self, other: _Parts) -> _Parts:
        return _Parts(a - b for a, b in zip(self, other, strict=True))


def input_factors(x11: Quarter, x12: Quarter, x21: Quarter, x22: Quarter) -> Iterator[Quarter]:
    yield x11
    yield x12
    yield (difference := (lower := x21 + x22) - x11)
    yield lower
    yield x12 - difference
    yield x11 - x21
    yield x22


def weight_factors(w11: Quarter, w12: Quarter, w21: Quarter, w22: Quarter) -> Iterator[Quarter]:
    yield w11
    yield w21
    yield (difference := w22 - (upper := w12 - w11))
    yield upper
    yield w22
    yield w22 - w12
    yield difference - w21


def _results(products: Iterator[Quarter]) -> Iterator[Quarter]:
    """It asks for each product only when it needs it, so that few are in registers at once."""
    yield (first := next(products)) + next(products)
    shared, right = first + next(products), next(products)
    yield shared + right + next(products)
    yield (lower := shared + next(products)) - next(products)
    yield lower + right


def factors(form: Callable[..., Iterator[Quarter]], parts: Sequence[Quarter]) -> Iterator[Quarter]:
    """One side's factor of each product, from its 4 or 16 parts."""
    if len(parts) == 1:
        yield parts[0]
        return
    size = len(parts) // 4
    for quarter in form(*(_Parts(parts[start : start + size]) for start in range(0, len(parts), size))):
        yield from factors(form, quarter)


def results(products: Iterator[Quarter], levels: int) -> Iterable[Quarter]:
    if not levels:
        return islice(products, 1)
    quarters = _results(_Parts(results(products, levels - 1)) for _ in range(7))
    return (part for quarter in quarters for part in quarter)


def places(levels: int) -> list[tuple[int, int]]:
    """The row and the column of each part."""
    if not levels:
        return [(0, 0)]
    return [(2 * row + n // 2, 2 * column + n % 2) for row, column in places(levels - 1) for n in range(4)]


class Summed(Dot):
    """For a `Gemm` that only runs an epilogue: its one step adds sums that lie where the inputs would."""

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        for source, row in zip(inputs, sums, strict=True):
            for vector, sum_ in enumerate(row):
                sum_.value += (source + vector * 4 * sum_.lanes).load(i32, sum_.lanes)


@frozen
class Strassen(Kernel):
    """Some rows of a pointwise layer, for some sets of 2^levels blocks of channels.

    Each 2^levels pixels make a row in each product's plane of inputs, and the last pixel stands in for any that are
    missing. Then each set takes its products into planes of sums, their results, and the epilogue.
    """

    levels: int
    length: int  # of a part of a pixel's inputs
    pixel_stride: int
    planes: tuple[int, int]  # bytes from one product's inputs to the next one's, and the same for their sums
    multiply: Gemm  # with a block for each product
    finish: Gemm  # on a `Summed`

    def emit(self, k: Function, isa: Isa) -> None:
        fetched, pace = k.integer(), k.integer()  # for the `Prefetcher`
        x, products, table, blocks, pixels = k.pointer(), k.pointer(), k.pointer(), k.integer(), k.integer()
        inputs, parts, sums = k.pointer(), k.pointer(), k.pointer()
        side, count, multiply, finish = 2**self.levels, 7**self.levels, self.multiply, self.finish
        self._make_factors(isa, x, inputs, pixels)
        rows = (pixels + side - 1) >> self.levels
        slots = (rows + multiply.pixels - 1) // multiply.pixels * (count * multiply.slots)
        with k.loop(blocks, step=side) as block:
            number = block >> self.levels
            entries = products + number * (count * multiply.table.entry_size)
            # A tile may take some rows that hold anything. Plain sums need no constants, so any address will do.
            whole = maximum(rows, multiply.pixels)
            k.supply(fetched + number * slots * pace, pace, inputs, entries, count, whole, parts, parts)
            multiply.emit(k, isa)
            self._make_results(isa, parts, sums, rows)
            entries = table + block * finish.table.entry_size
            k.supply(sums, entries, minimum(blocks - block, side), pixels // (finish.width or 1))
            finish.emit(k, isa)

    def _make_factors(self, isa: Isa, x: Ptr, planes: Ptr, count: Vec) -> None:
        k, side, lanes, header = x.k, 2**self.levels, 2 * isa.lanes, self.multiply.dot.header
        rest = self.length % lanes
        with k.loop(count, step=side) as first:
            pixels = [x + minimum(first + row, count - 1) * self.pixel_stride for row in range(side)]
            start = planes + (first >> self.levels) * self.multiply.pixel_stride

            def transform(index: int | Vec, part: int) -> None:
                sources = (pixels[row] + index + column * self.length for row, column in places(self.levels))
                parts, target = [source.load(u8, lanes, part).to(i16) for source in sources], start + index * i16.size
                for product, factor in enumerate(factors(input_factors, parts)):
                    (target + header + product * self.planes[0]).store(factor)

            with k.loop(self.length - rest, step=lanes) as index:
                transform(index, lanes)
            if rest:
                transform(self.length - rest, rest)
            if header:
                with k.cursors(7**self.levels, (start, self.planes[0])) as (row,):
                    vectors = (row + header + at * i16.size for at, _ in pieces(k, self.length, lanes))
                    store_header(isa, row, (vector.load(i16, lanes) for vector in vectors))

    def _make_results(self, isa: Isa, planes: Ptr, sums: Ptr, rows: Vec) -> None:
        k, side, size = planes.k, 2**self.levels, len(self.multiply.counts) * isa.vector_size
        with k.loop(rows) as number, k.loop(size, step=isa.vector_size) as offset:
            source, target = planes + (number * size + offset), sums + (number * (side * side * size) + offset)
            products = ((source + product * self.planes[1]).load(i32, isa.lanes) for product in range(7**self.levels))
            for (row, column), sum_ in zip(places(self.levels), results(products, self.levels), strict=True):
                (target + (row * side + column) * size).store(sum_)
