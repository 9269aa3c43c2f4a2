"""Deep pointwise float layers, in slices of their depth, so that a slice's inputs and weights stay in cache together.

Each slice is a layer of its own, whose epilogue adds the sums of those before it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.delegate.aligned import LINE
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.step import GemmStep
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div, round_up
from litejit.ops.fused import RANGES

# Tuned on an Ice Lake Xeon.
SLICE = 1024  # of the depth
LEAST_DEPTH = 2304
LEAST_CHANNELS = 256
MOST_SLICES = 16


def pays(layer: Layer) -> bool:
    """The batch has no part in this, so that an image gives the same result in any batch.

    An even depth gives even slices, which at half precision all read the same type.
    """
    plain = layer.pointwise and layer.groups == layer.matrices == 1 and layer.output.dtype == np.float32
    return plain and layer.depth % 2 == 0 and layer.depth >= LEAST_DEPTH and layer.channels >= LEAST_CHANNELS


@frozen(eq=False, kw_only=True)
class _Slice(Layer):
    skipped: int = 0  # inputs of each pixel that belong to earlier slices

    def start(self, source: Rows, image: int, row: int) -> int:
        return super().start(source, image, row) + self.skipped * source.layout.type.size


def lower(
    layer: Layer,
    post_ops: Sequence[Node],
    choose: Callable[[Layer, Sequence[Node], Context], LayerPlan],
    context: Context,
) -> list[Step]:
    """`choose` gives a layer its arithmetic."""
    node, y, depth = layer.node, layer.output, layer.depth
    matrix = _Slice(
        node=node, input=layer.input, weights=layer.weights, output=y, height=layer.pixels, depth=depth,
        channels=layer.channels, image_rows=layer.image_rows and layer.image_rows * layer.width,
    )  # fmt: skip
    source = matrix.source(choose(matrix, post_ops, context).dot, context)
    steps = matrix.staging(source, context)
    length, earlier = round_up(ceil_div(depth, min(ceil_div(depth, SLICE), MOST_SLICES)), LINE // 4), None
    for start in range(0, depth, length):
        columns, sums = range(start, min(start + length, depth)), Tensor(y.name, y.dtype, y.shape)
        after: list[Node] = []
        if columns.stop == depth:
            activation = next(activation for activation, bounds in RANGES.items() if bounds == layer.bounds)
            after = [Node(ops.Add(fused_activation_function=activation), (sums, earlier), (y,)), *post_ops]
        elif earlier:
            after = [Node(ops.Add(), (sums, earlier), (replace(sums),))]
        weights, bias = layer.weights.sliced(columns), None if earlier else layer.bias
        part = replace(matrix, weights=weights, output=sums, bias=bias, depth=len(columns), skipped=start)
        plan = choose(part, after, context)
        step = GemmStep(plan, source, plan.result(context), context)
        step.nodes = (node, *(post_ops if columns.stop == depth else ()))
        steps.append(step)
        earlier = step.target.tensor
    return steps
