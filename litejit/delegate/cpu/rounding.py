"""The sizes that decide how a kernel rounds floats, which a bucket must share with each length that it serves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby

from litejit import ops
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.attention.step import size_class
from litejit.delegate.cpu.kernels.convolution import winograd
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.convolution.operators import LEAST_INTERLEAVED
from litejit.delegate.cpu.kernels.matmul import split_k
from litejit.delegate.cpu.kernels.matmul.half_vectors import halved
from litejit.delegate.cpu.kernels.reduction.axes import ReduceStep
from litejit.delegate.cpu.kernels.reduction.normalization import lanes_for
from litejit.delegate.cpu.kernels.rules import RULES
from litejit.graph import Graph, Node
from litejit.graph.memo import remember
from litejit.ops.checks import require
from litejit.ops.dtypes import FLOATS
from litejit.ops.normalization import Normalization
from litejit.passes.norms import in_norms
from litejit.passes.regions import reorderable


def rounding(isa: Isa, graph: Graph, node: Node, axes: Sequence[int]) -> Callable[[Node], Hashable] | None:
    """See `Backend.rounding`. A kernel that groups a sum of floats according to a size must be listed here.

    A counted kernel also needs a count that fills its vectors, whatever its type.
    """
    op, floats = node.op, node.output.dtype in FLOATS
    if isinstance(op, Normalization) and len(node.output.shape) - 1 in axes:
        return lambda node: lanes_for(node, isa)
    if floats and isinstance(op, ops.BatchMatmul) and len(node.operands) == 2:
        return lambda node: tuple(map(size_class, node.output.shape[-2:]))  # either axis may be attention's queries
    if isinstance(op, ops.Reduction):
        moves = floats and node in remember(graph, "reorderable", lambda: reorderable(graph))
        require(not moves, f"whether {node} is transposed depends on the masks around it")
        if floats and len(node.input().shape) - 1 in axes:
            require(node not in remember(graph, "norms", lambda: in_norms(graph)), f"a count keeps {node} from fusing")
        # Vectors run along the last axes that are all reduced, or all kept.
        long = [axis for axis, size in enumerate(node.input().shape) if size > 1]
        _, last = next(groupby(reversed(long), op.axes(node).__contains__), (None, ()))
        return None if set(last).isdisjoint(axes) else partial(_grouping, Context(Graph((), (), ()), isa))
    if floats and isinstance(op, ops.Conv2D):
        layer = ConvLayer.of(node)
        halves = halved(isa.float_dot, layer, isa.lanes) is not isa.float_dot
        if halves or split_k.pays(layer) or winograd.choose(layer, isa):
            fuses = layer.width >= LEAST_INTERLEAVED and _feeds_depthwise(graph, node)
            require(not fuses, f"the method of {node} depends on whether a mask keeps it from fusing with the next")
        if halves or min(layer.window) > 1:
            return partial(_method, isa)
    return None


def _method(isa: Isa, node: Node) -> Hashable:
    layer = ConvLayer.of(node)
    return winograd.choose(layer, isa), *(window.useful_taps for window in layer.windows)


def _grouping(context: Context, node: Node) -> Hashable:
    (step,) = RULES[type(node.op)].lower([node], context)
    return step.grouping if isinstance(step, ReduceStep) else None  # a quantized product goes in order at any size


def _feeds_depthwise(graph: Graph, node: Node) -> bool:
    while len(readers := set(graph.consumers[node.output])) == 1:
        (node,) = readers
        if isinstance(node.op, ops.Weighted) or not node.outputs:
            return isinstance(node.op, ops.Convolution) and ConvLayer.of(node).runs_depthwise
    return False
