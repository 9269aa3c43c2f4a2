"""Deep pointwise float layers, in slices of their depth, so that a slice's inputs and weights stay in cache together.

Each slice is a layer of its own, whose output stage adds the sums of those before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from litejit import ops
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution import lowering
from litejit.delegate.cpu.kernels.convolution.layer import Layer, single
from litejit.delegate.cpu.kernels.convolution.lowering import Part
from litejit.delegate.cpu.kernels.convolution.rows import Rows
from litejit.delegate.cpu.kernels.convolution.steps import GemmStep
from litejit.delegate.cpu.steps import Address, Locator, Step
from litejit.graph import Node, Tensor
from litejit.graph.memo import remember
from litejit.graph.sizes import ceil_div, round_up

# Tuned on an Ice Lake Xeon.
SLICE = 1024  # of the depth
LEAST_DEPTH = 2304
LEAST_CHANNELS = 256
MOST_SLICES = 16


def pays(layer: Layer) -> bool:
    """The batch has no part in this, so that an image gives the same result in any batch.

    An even depth gives even slices, which at half precision all read the same type.
    """
    plain = layer.pointwise and layer.groups == 1 and layer.node.output.dtype == np.float32
    return plain and layer.depth % 2 == 0 and layer.depth >= LEAST_DEPTH and layer.channels >= LEAST_CHANNELS


class _SliceStep(GemmStep):
    skipped = 0  # bytes of each pixel that belong to earlier slices

    def _operands(self, image: int, row: int, columns: range, at: Locator) -> tuple[Address, Address, int]:
        x, table, blocks = super()._operands(image, row, columns, at)
        return x + self.skipped, table, blocks


def _slices(layer: Layer) -> list[Tensor]:
    weights, count = layer.node.input(1), min(ceil_div(layer.depth, SLICE), MOST_SLICES)
    edges = [*range(0, layer.depth, round_up(ceil_div(layer.depth, count), LINE // 4)), layer.depth]
    values = weights.value.reshape(layer.channels, layer.depth)
    return [
        Tensor(weights.name, weights.dtype, (layer.channels, stop - start), data=values[:, start:stop])
        for start, stop in pairwise(edges)
    ]


def lower(
    layer: Layer, tail: Sequence[Node], choose: Callable[[Layer, Sequence[Node], Context], Part], context: Context
) -> list[Step]:
    """`choose` gives a layer its arithmetic."""
    node, y = layer.node, layer.node.output
    layer = replace(layer, batch=1, vertical=single(layer.pixels), horizontal=single(1))
    slices = remember(node.input(1), "slices", lambda: _slices(layer))
    steps, source = lowering.stage(layer, choose(layer, tail, context).dot, context)
    earlier, skipped = None, 0
    for weights in slices:
        sums, bias = Tensor(y.name, y.dtype, y.shape), None if earlier else node.op.bias(node)
        after: list[Node] = []
        if weights is slices[-1]:
            add = ops.Add(fused_activation_function=node.op.fused_activation_function)
            after = [Node(add, (sums, earlier), (y,)), *tail]
        elif earlier:
            after = [Node(ops.Add(), (sums, earlier), (replace(sums),))]
        dense = Node(ops.FullyConnected(), (layer.input, weights, bias), (sums,))
        part = choose(replace(layer, node=dense, depth=weights.shape[1]), after, context)
        target = Rows.of_result(part.layer, after, context)
        step = _SliceStep(source, part.output(part.layer, after, target.layout, context), target, part.dot, context.isa)
        step.skipped, step.nodes = skipped * part.dot.inputs.size, (node, *(tail if weights is slices[-1] else ()))
        steps.append(step)
        earlier, skipped = target.tensor, skipped + weights.shape[1]
    return steps
