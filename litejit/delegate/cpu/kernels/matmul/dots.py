"""The choice of an integer layer's dot instruction, from the ISA and the layer's weights."""

from __future__ import annotations

import numpy as np

from litejit.codegen.dsl import i16, i32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.graph.sizes import ceil_div

# Enough to tell how often weights need extra steps.
SAMPLED_BLOCKS = 4
SAMPLED_COLUMNS = 8192


def pair_dot(isa: Isa) -> Dot:
    """For operands that need all of 16 bits."""
    return Dot(i16, i16, i32, 2, isa.pair_dot, cycles=1, temporaries=1)


def integer_dot(layer: Layer, isa: Isa) -> Dot:
    """The ISA's quick dot where it is quicker, counting the extra steps for weights that it cannot take whole."""
    quick = isa.quick_dot
    if quick is None or (layer.depthwise and quick.pixels > 1):
        return isa.dot
    return layer.weights.remember(
        ("dot", isa, layer.depthwise, layer.window[0]),
        lambda: min(isa.dot, quick, key=lambda dot: _cycles(layer, dot, isa.lanes)),
    )


def _cycles(layer: Layer, dot: Dot, lanes: int) -> float:
    """For one vector of sums, and the taps that make one run of inputs."""
    weights, block = layer.weights, lanes if layer.depthwise else 2 * lanes  # the channels that share an extra step
    run = min(weights.columns // layer.window[0], SAMPLED_COLUMNS)
    rows = np.arange(0, weights.rows, ceil_div(weights.rows, SAMPLED_BLOCKS * block))
    sample = weights.read(rows, slice(0, min(weights.columns, SAMPLED_COLUMNS) // run * run)).astype(np.int16)
    sample = np.pad(sample.reshape(len(rows), -1, run), [(0, -len(rows) % block), (0, 0), (0, -run % dot.depth)])
    steps = sample.reshape(len(sample) // block, block, -1, dot.depth)
    extras = (dot.fit(steps) != steps).any((1, 3)).mean()
    return ceil_div(run, dot.depth) * dot.cycles * (1 + extras)
