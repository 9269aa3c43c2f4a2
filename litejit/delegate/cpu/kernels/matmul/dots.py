"""The choice of an integer layer's dot instruction, from the ISA and the layer's weights."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit.codegen.dsl import i8, i16, i32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.graph.sizes import ceil_div

# Weights of a layer that may have few rows, and so wait on memory.
LARGE = 2**18  # from here on they are stored in 8 bits, even for a dot that takes 16
HUGE = 2**22  # and from here on their size counts for more than a quick dot
FEW_EXTRAS = 0.05  # for each step; so few hardly add to that size
SOME_EXTRAS = 0.25  # with more, a deeper dot would need too many

# Enough to tell how often weights need extra steps.
SAMPLED_BLOCKS = 4
SAMPLED_COLUMNS = 8192


def pair_dot(isa: Isa) -> Dot:
    """For operands that need all of 16 bits."""
    return Dot(i16, i16, i32, 2, isa.pair_dot, cycles=1, temporaries=1)


def wide_dot(layer: Layer, isa: Isa) -> Dot:
    """For a layer whose inputs need all of 16 bits. An ISA that multiplies them lane by lane sums pairs more slowly."""
    by_lane = isa.int16_dot.depth == 1 and layer.groups == 1 and layer.constant
    return narrowed(isa.int16_dot if by_lane else pair_dot(isa), layer, isa)


def has_4_bits(layer: Layer) -> bool:
    """Whether its weights, less their zero point, are constants from -8 to 7."""
    tensor = layer.weights.tensor
    return bool(layer.constant and tensor.bits and tensor.dtype == np.int8 and not tensor.quant.zero_points.any())


def narrowed(dot: Dot, layer: Layer, isa: Isa) -> Dot:
    """An integer dot on weights that are stored in 4 bits if they have no more, or in 8 if they are large and fit."""
    if has_4_bits(layer):
        return replace(dot, weights=i8, nibbles=1)
    narrow = replace(dot, weights=i8)
    large = layer.serves_any_rows and layer.weights.size >= LARGE and not layer.depthwise
    return narrow if large and dot.weights is i16 and _extras(layer, narrow, isa) < FEW_EXTRAS else dot


def _quick_dot(layer: Layer, isa: Isa) -> Dot | None:
    return None if layer.depthwise and isa.quick_dot and isa.quick_dot.pixels > 1 else isa.quick_dot


def whole_dot(layer: Layer, isa: Isa, run: int) -> Dot:
    """The quickest dot that needs no extra steps for the type of the weights, summed in runs of this length."""
    if not has_4_bits(layer):
        return narrowed(isa.dot, layer, isa)
    dot = isa.nibble_dot
    if dot is None or layer.depthwise or (dot.most_steps and run % (dot.most_steps * dot.depth)):
        dot = replace(_quick_dot(layer, isa) or isa.dot, limit=None)
    return narrowed(dot, layer, isa)


def integer_dot(layer: Layer, isa: Isa) -> Dot:
    """The ISA's quick dot where it is quicker, counting the extra steps for weights that it cannot take whole."""
    if has_4_bits(layer):
        return whole_dot(layer, isa, layer.group_depth)
    usual, quick = narrowed(isa.dot, layer, isa), _quick_dot(layer, isa)
    if quick is None:
        return usual
    if layer.serves_any_rows and layer.weights.size >= HUGE and _extras(layer, quick, isa) >= FEW_EXTRAS:
        return usual
    dots = [usual, quick]
    if layer.image_rows and not layer.depthwise:  # a layer that may have few rows would wait for the larger weights
        dots += isa.short_dots if _extras(layer, quick, isa) < SOME_EXTRAS else ()
    return min(dots, key=lambda dot: run_cycles(layer, dot, isa))


def run_cycles(layer: Layer, dot: Dot, isa: Isa) -> float:
    """For one vector of sums and one row of the window, with the extra steps."""
    steps = ceil_div(layer.weights.columns // layer.window[0], dot.depth)
    return steps * (dot.cycles + _extras(layer, dot, isa) * dot.for_extras.cycles)


def _extras(layer: Layer, dot: Dot, isa: Isa) -> float:
    """The extra steps for each step, in a sample."""
    weights = layer.weights
    block = isa.lanes if layer.depthwise else 2 * isa.lanes  # the channels that share an extra step
    run = min(weights.columns // layer.window[0], SAMPLED_COLUMNS)

    def share() -> float:
        rows = np.arange(0, weights.rows, ceil_div(weights.rows, SAMPLED_BLOCKS * block))
        sample = weights.read(rows, slice(0, min(weights.columns, SAMPLED_COLUMNS) // run * run)).astype(np.int16)
        sample = np.pad(sample.reshape(len(rows), -1, run), [(0, -len(rows) % block), (0, 0), (0, -run % dot.depth)])
        steps = sample.reshape(len(sample) // block, block, -1, dot.depth)
        cut = (dot.fit(steps) != steps).any(1)
        return cut.reshape(-1, dot.for_extras.depth).any(1).sum() * dot.depth / cut.size

    return weights.remember((dot, block, run), share)
