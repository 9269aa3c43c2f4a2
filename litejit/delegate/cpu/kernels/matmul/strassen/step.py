"""The step that runs `Strassen`: its packed weights, its scratch memory and its calls."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from litejit.codegen.dsl import i16, i32
from litejit.codegen.isa import Isa
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.epilogue import FLOAT, Epilogue
from litejit.delegate.cpu.kernels.matmul.gemm import Gemm
from litejit.delegate.cpu.kernels.matmul.layer_step import LayerStep
from litejit.delegate.cpu.kernels.matmul.layouts import Interleaved, Plain, channel_order
from litejit.delegate.cpu.kernels.matmul.packing import Packing, Parameters, fold
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.strassen import choice
from litejit.delegate.cpu.kernels.matmul.strassen.kernel import Strassen, Summed, factors, places, weight_factors
from litejit.delegate.cpu.kernels.matmul.tiling import gemm_tile
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.kernels.repeat import in_chunks
from litejit.delegate.cpu.steps import Address, Call, Locator, Stream
from litejit.graph import Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up

FINISHED_PIXELS = 4  # of the epilogue's tile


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
        parts = [values[:, column, :, row] for row, column in places(levels)]
        every = np.stack(list(factors(weight_factors, parts)), 1)
        return every.reshape(-1, every.shape[-1])[rows - first * count * width]

    return weights.derived(("Strassen", channels.shape, channels.tobytes()), read, sets * count * width, length)


class StrassenStep(LayerStep):
    """Each column is a set of 2^levels blocks of channels."""

    _kernel: Strassen

    def __init__(self, plan: LayerPlan, source: Rows, target: Rows, context: Context) -> None:
        super().__init__(plan, source, target, context)
        assert isinstance(plan.dot, choice.StrassenDot)
        assert plan.dot.method
        layer, isa, (dot, levels, vectors) = self.layer, context.isa, plan.dot.method
        side, count, width, length = 2**levels, 7**levels, vectors * isa.lanes, layer.depth >> levels
        self._chunk, walk = max(1, choice.CHUNK_PIXELS // layer.width), ((length // dot.depth, dot.group_size),)
        finish, channels = self._finishing(isa, side, vectors)

        typical = ceil_div(min(self._chunk, layer.image_rows or 1) * layer.width, side)
        # The inner product is at its fastest on the smallest tile, which also wastes the fewest rows.
        pixels = (
            choice.SMALLEST_TILE
            if dot.header
            else gemm_tile(isa, dot, walk[0][0], vectors, typical, 1, True, vectors).pixels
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
        self._kernel = Strassen(levels, length, source.pixel_size, (inputs, sums), multiply, finish)

        self.columns, self.weight_size = len(channels), self._products.size * len(channels)
        self.least_rows = max(self.least_rows, min(self._chunk, layer.height))
        finishing = layer.channels / isa.lanes * self.epilogue.cost / 2
        self.cycles = layer.pixels * (plan.dot.method.cycles(layer, isa) + finishing)
        self.label = f"1x1 gemm, Strassen's {count}, tile {pixels}x{width}"

    def _finishing(self, isa: Isa, side: int, vectors: int) -> tuple[Gemm, np.ndarray]:
        """The epilogue's kernel, and the channels of [set, block, lane]. The last block fills up its set."""
        layer, layout = self.layer, self.target.layout
        summed, one_step = Summed(i16, i16, i32, 2, isa.dot.accumulate), ((1, 0),)
        by_rows = isinstance(layout, Interleaved)
        packing = _SumsPacking(summed, one_step, isa.lanes, vectors, channel_order(layout, i32), side=side)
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
