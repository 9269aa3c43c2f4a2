"""The choice of an integer layer's dot instruction, from the ISA and the layer's weights."""

from __future__ import annotations

import numpy as np

from litejit.codegen.dsl import i16, i32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.graph.memo import remember
from litejit.graph.sizes import ceil_div

SAMPLED_BLOCKS = 4  # enough to tell how often weights need extra steps


def pair_dot(isa: Isa) -> Dot:
    """For operands that need all of 16 bits."""
    return Dot(i16, i16, i32, 2, isa.pair_dot, cycles=1, temporaries=1)


def integer_dot(layer: Layer, isa: Isa) -> Dot:
    """The ISA's quick dot where it is quicker, counting the extra steps for weights that it cannot take whole."""
    quick = isa.quick_dot
    if quick is None or (layer.depthwise and quick.pixels > 1):
        return isa.dot
    costs = remember(
        layer.node.input(1),
        ("dot", isa, layer.depthwise, layer.vertical.kernel),
        lambda: {dot: _cycles(layer, dot, isa.lanes) for dot in (isa.dot, quick)},
    )
    return min(costs, key=costs.__getitem__)


def _cycles(layer: Layer, dot: Dot, lanes: int) -> float:
    """For one row of the window and one vector of sums."""
    block = lanes if layer.depthwise else 2 * lanes  # the channels that share an extra step
    weights = layer.weights()
    rows = weights[:: ceil_div(len(weights), SAMPLED_BLOCKS * block)].reshape(-1, weights.shape[1], weights[0, 0].size)
    rows = np.pad(rows, [(0, -len(rows) % block), (0, 0), (0, -rows.shape[2] % dot.depth)])
    steps = rows.reshape(len(rows) // block, block, -1, dot.depth)
    extras = (dot.fit(steps) != steps).any((1, 3)).mean()
    return rows.shape[2] // dot.depth * dot.cycles * (1 + extras)
