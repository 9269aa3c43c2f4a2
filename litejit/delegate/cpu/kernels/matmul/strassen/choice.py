"""Which method a layer takes, by an estimate of the cycles of each."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from litejit.codegen.dsl import i16, i32, u8
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.dots import run_cycles
from litejit.delegate.cpu.kernels.matmul.inner_product import PAIR, InnerProductDot
from litejit.delegate.cpu.kernels.matmul.layer import Layer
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
SMALLEST_TILE, PLAIN_TILE = 2, 5  # rows of a product, with headers and without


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
        rows = round_up(rows, SMALLEST_TILE if dot.header else PLAIN_TILE)
        row += inputs * FACTOR_CYCLES + sums * RESULT_CYCLES
        waiting = sums * isa.lanes * layer.depth / side * i16.size * WEIGHT_BYTE
        return LEAST_GAIN * 7**levels * max(rows * row, waiting) / pixels


@frozen
class StrassenDot(Dot):
    """It stands for the method in a `LayerPlan`, and takes the layer's inputs as they are."""

    method: Method | None = None


def choose(layer: Layer, dot: Dot, isa: Isa) -> Dot:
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
