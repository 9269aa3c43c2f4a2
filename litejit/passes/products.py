"""BATCH_MATMUL packs a second operand that is known only at run time, and can transpose it on the way."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import fields, replace

from litejit import ops
from litejit.graph import Graph, Node
from litejit.graph.frozen import frozen
from litejit.passes.matching import is_reshape
from litejit.passes.nodes import reshape
from litejit.passes.strides import Factor, Irregular, only_stride, require, traces

_MOST_LOOPS = 4  # over the matrices


@frozen(kw_only=True)
class PermutedMatmul(ops.BatchMatmul):
    """The elements of its second operand lie at `strides`, which are those of [..., channels, depth]."""

    strides: tuple[Factor, ...]


def read_through_transposes(graph: Graph, node: Node) -> list[Node] | None:
    if type(node.op) is not ops.BatchMatmul or node.op.stateful(node):
        return None
    b, batch = node.input(1), node.output.shape[:-2]
    for trace in traces(graph, b, scalings=False) if b.shape[:-2] == batch else ():
        with suppress(Irregular):
            require(all(is_reshape(x) or isinstance(x.op, ops.Transpose) for x in trace.skipped))
            require(not all(map(is_reshape, trace.skipped)))
            matrices, *axes = trace.layout.axes((math.prod(batch), *b.shape[-2:]))
            own = [(size, only_stride(axis, 1)) for size, axis in zip(b.shape[-2:], axes, strict=True)]
            require(len(matrices) <= _MOST_LOOPS and any(stride == 1 for _, stride in own))
            options = {field.name: getattr(node.op, field.name) for field in fields(node.op)}
            op = PermutedMatmul(**options, strides=(*matrices, *own[:: 1 if node.op.adj_y else -1]))
            unmoved = replace(b, index=-1)
            return [reshape(trace.source, unmoved), replace(node, op=op, inputs=(node.input(), unmoved))]
    return None
