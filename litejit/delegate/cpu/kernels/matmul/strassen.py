"""Pointwise 8-bit layers with fewer multiplications, where the ISA's dot takes 16-bit values in any case.

In Strassen's method, sums of up to 16 bytes, or of 16 weights, fit in 16 bits, and the sums of their products may wrap,
so the results are those of the direct method. Two levels take 49 products in place of 64, for weights that are three
times as large. Both it and the direct method may also take the `inner_product`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from litejit.codegen.dsl import i16, i32, u8
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul import strassen_kernels as kernels
from litejit.delegate.cpu.kernels.matmul.dots import run_cycles
from litejit.delegate.cpu.kernels.matmul.epilogue import FLOAT, Epilogue
from litejit.delegate.cpu.kernels.matmul.gemm import Gemm
from litejit.delegate.cpu.kernels.matmul.inner_product import PAIR, InnerProductDot
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved, Plain
from litejit.delegate.cpu.kernels.matmul.packing import Packing, Parameters, fold
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.step import LayerStep
from litejit.delegate.cpu.kernels.matmul.tiling import gemm_tile
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.kernels.repeat import in_chunks
from litejit.delegate.cpu.steps import Address, Call, Locator, Stream
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up

# In the cycles that a `Dot` counts. Tuned on a Zen 5.
FACTOR_CYCLES = 3.2  # for a vector of one product's inputs
RESULT_CYCLES = 2.5  # for a vector of its sums: to start, to store and to add it, and its share of one more pass
HEADER_CYCLES = 2.5, 1.1, 0.3  # for a pixel, for each vector of its inputs, and for each vector of sums
WEIGHT_BYTE = 0.4  # the least that the products take, as their weights arrive from the shared cache
LEAST_GAIN = 1.01  # of Strassen's method, for its memory and its time to compile

LARGEST_WEIGHTS = 2**20  # elements
CHUNK_PIXELS = 200  # that share one pass over the weights
SMALLEST_TILE = 2  # rows of a product
FINISHED_PIXELS = 4  # of the epilogue's tile


class Method(NamedTuple):
    dot: Dot
    levels: int = 0
    vectors: int = 1  # of channels in one product

    def cycles(self, layer: Layer, isa: Isa) -> float:
        """For one pixel, or infinity if the layer's sizes do not allow it."""
        dot, levels, vectors = self
        side, pixels = 2**levels, min(CHUNK_PIXELS, (layer.image_rows or 1) * layer.width)
        if layer.depth % (side * (PAIR if dot.header else dot.depth)) and (levels or dot.header):
            return np.inf
        if levels and (layer.depth < side * 2 * isa.lanes or layer.channels < side * vectors * isa.lanes):
            return np.inf
        inputs, rows = ceil_div(layer.depth, side * 2 * isa.lanes), ceil_div(pixels, side)
        sums = ceil_div(layer.channels, side * vectors * isa.lanes) * vectors
        row = sums * run_cycles(layer, dot, isa) / side + (dot.header and np.dot(HEADER_CYCLES, (1, inputs, sums)))
        if not levels:
            return row
        rows = round_up(rows, SMALLEST_TILE)
        row += inputs * FACTOR_CYCLES + sums * RESULT_CYCLES
        waiting = sums * isa.lanes * layer.depth / side * i16.size * WEIGHT_BYTE
        return LEAST_GAIN * 7**levels * max(rows * row, waiting) / pixels


@frozen
class StrassenDot(Dot):
    """It stands for the method in a `LayerPlan`, and takes the layer's inputs as they are."""

    method: Method | None = None


def chosen(layer: Layer, dot: Dot, isa: Isa) -> Dot:
    """The fastest of these methods, or `dot` if that is faster. The batch has no part in this."""
    plain = layer.pointwise and layer.groups == layer.matrices == 1 and layer.image_rows
    if not plain or dot.nibbles or isa.dot is not isa.int16_dot or isa.downloaded:
        return dot
    dots = [isa.dot, *([InnerProductDot.staged(isa)] if isa.spare_adders else [])]
    methods = [Method(dot), *map(Method, dots[1:])]
    if layer.weights.size <= LARGEST_WEIGHTS and layer.width <= 2 * CHUNK_PIXELS and not layer.node.extent:
        methods += [Method(one, levels, vectors) for one in dots for levels in (1, 2) for vectors in (2, 3)]
    best = min(methods, key=lambda method: method.cycles(layer, isa))
    return StrassenDot(u8, i16, i32, 1, isa.dot.accumulate, method=best) if best.levels else best.dot


@frozen
class _SumsPacking(Packing):
    """The epilogue's blocks. Each `side` of them find their sums side by side."""

    side: int = 1

    def blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        channels, _, outputs = super().blocks()
        return channels, np.arange(len(channels)) % self.side * self.width * i32.size, outputs


@frozen
class _ProductsPacking(Packing):
    """A block for each product, which has a plane of inputs and a plane of sums."""

    output_stride: int = 0

    def blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        channels, inputs, _ = super().blocks()
        return channels, inputs, np.arange(len(channels)) * self.output_stride


def _weight_factors(weights: Weights, channels: np.ndarray, levels: int) -> Weights:
    """Its rows are [set of blocks, product, lane], for the `channels` of [set, block, lane]."""
    (sets, side, width), count = channels.shape, 7**levels
    length = weights.columns // side

    def read(rows: np.ndarray, span: slice) -> np.ndarray:
        first, last = rows.min() // (count * width), rows.max() // (count * width)
        values = weights.read(channels[first : last + 1].ravel(), slice(0, weights.columns)).astype(np.int16)
        values = values.reshape(-1, side, width, side, length)[..., span]
        parts = [values[:, column, :, row] for row, column in kernels.places(levels)]
        every = np.stack(list(kernels.factors(kernels.weight_factors, parts)), 1)
        return every.reshape(-1, every.shape[-1])[rows - first * count * width]

    return weights.derived(("Strassen", channels.shape, channels.tobytes()), read, sets * count * width, length)


class StrassenStep(LayerStep):
    """Each column is a set of 2^levels blocks of channels."""

    _kernel: kernels.Strassen

    def __init__(self, plan: LayerPlan, source: Rows, target: Rows, context: Context) -> None:
        super().__init__(plan, source, target, context)
        assert isinstance(plan.dot, StrassenDot)
        assert plan.dot.method
        layer, isa, (dot, levels, vectors) = self.layer, context.isa, plan.dot.method
        side, count, width, length = 2**levels, 7**levels, vectors * isa.lanes, layer.depth >> levels
        self._chunk, walk = max(1, CHUNK_PIXELS // layer.width), ((length // dot.depth, dot.group_size),)
        finish, channels = self._finishing(isa, side, vectors)

        typical = ceil_div(min(self._chunk, layer.image_rows or 1) * layer.width, side)
        # The inner product is at its fastest on the smallest tile, which also wastes the fewest rows.
        pixels = (
            SMALLEST_TILE if dot.header else gemm_tile(isa, dot, walk[0][0], vectors, typical, 1, True, vectors).pixels
        )
        rows = max(pixels, ceil_div(self._chunk * layer.width, side))
        row_size = dot.header + round_up(length * i16.size, isa.vector_size)
        # Planes are an odd number of cache lines apart, so that they meet different sets of the cache.
        inputs, sums = (round_up(rows * size, LINE) | LINE for size in (row_size, width * i32.size))
        sizes = count * inputs, count * sums, rows * side * side * width * i32.size
        self.scratch = tuple(Tensor("Strassen", np.dtype(np.uint8), (size,)) for size in sizes)

        weights, order = _weight_factors(layer.weights, channels, levels), Plain(i32, count * width, 1)
        packing = _ProductsPacking(dot, walk, isa.lanes, vectors, order, count, inputs, output_stride=sums // i32.size)
        lanes = np.arange(weights.rows).reshape(-1, width)
        zeros = Parameters(np.full(len(lanes), FLOAT), np.ones(len(lanes), int), np.zeros((1, *lanes.shape), np.int32))
        self._products = weights.remember(packing, lambda: fold(packing, weights, zeros, lanes))
        raw = Epilogue(Plain(i32, width, 1), (FLOAT,), (False, False), i32)
        multiply = Gemm(dot, pixels, finish.counts, walk, row_size, None, 0, self._products.table, 1, raw)
        self._kernel = kernels.Strassen(levels, length, source.pixel_size, (inputs, sums), multiply, finish)

        self.columns, self.weight_size = len(channels), self._products.size * len(channels)
        self.least_rows = max(self.least_rows, min(self._chunk, layer.height))
        finishing = layer.channels / isa.lanes * self.epilogue.cost / 2
        self.cycles = layer.pixels * (plan.dot.method.cycles(layer, isa) + finishing)
        self.label = f"1x1 gemm, Strassen's {count}, tile {pixels}x{width}"

    def _finishing(self, isa: Isa, side: int, vectors: int) -> tuple[Gemm, np.ndarray]:
        """The epilogue's kernel, and the channels of [set, block, lane]. The last block fills up its set."""
        layer, layout = self.layer, self.target.layout
        summed, one_step = kernels.Summed(i16, i16, i32, 2, isa.dot.accumulate), ((1, 0),)
        by_rows = isinstance(layout, Interleaved)
        order = layout if by_rows else Plain(i32, layout.channels, 1)
        packing = _SumsPacking(summed, one_step, isa.lanes, vectors, order, side=side)
        self.packed = self.epilogue.fold(packing, layer.weights.sliced(range(summed.depth)))
        pixel_size = side * packing.width * i32.size
        kernel = Gemm(
            dot=summed,
            pixels=FINISHED_PIXELS if by_rows else min(FINISHED_PIXELS, layer.width),
            counts=(isa.lanes,) * vectors,
            walk=one_step,
            pixel_stride=pixel_size,
            width=layer.width if by_rows else None,
            row_stride=layer.width * pixel_size * by_rows,
            table=self.packed.table,
            prefetches=0,
            epilogue=self.epilogue.describe(self.packed),
        )
        blocks = np.minimum(np.arange(round_up(self.packed.blocks, side)), self.packed.blocks - 1)
        return kernel, packing.blocks()[0][blocks].reshape(-1, side, packing.width)

    def compute(self, image: int, rows: range, offset: int, columns: range, at: Locator) -> Iterator[Call]:
        kernel, products, side = self._kernel, self._products, 2**self._kernel.levels
        weights = products.place
        assert isinstance(weights, Address)
        blocks = range(self.packed.blocks)[columns.start * side : columns.stop * side]

        def calls(chunk: range) -> list[Call]:
            pixels, start = len(chunk) * self.layer.width, offset + (chunk.start - rows.start) * self.target.layout.row
            x, table, count = self._operands(image, chunk.start, blocks, at)
            tiles = len(columns) * products.blocks * ceil_div(pixels, side * kernel.multiply.pixels)
            # The epilogue's parameters follow the products' weights, and are read at the same pace.
            size = len(columns) * (products.size + self.packed.size // self.columns)
            stream = Stream(weights + columns.start * products.size, size, tiles * kernel.multiply.slots)
            output = self.epilogue.arguments(at(self.target.tensor), start, at)
            first, scratch = products.entry(columns.start, 0, at), map(at, self.scratch)
            return [Call(kernel, (x, first, table, count, pixels, *scratch, *output), stream)]

        return in_chunks(rows, self._chunk, calls)
