"""Running a 1-D convolutional model at any length, on overlapping pieces of a few lengths.

Planning a new length takes longer than running it. But where each output depends only on nearby inputs, a piece of the
input gives the same outputs as the whole, except for a margin that feels the padding at the piece's ends. Pieces that
start and end at multiples of the model's total stride from the whole's ends are padded just as the whole is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from litejit import ops
from litejit.graph import Graph, Module, Node, Shape, Tensor
from litejit.graph.sizes import ceil_div, first_long_axis, power_above, with_size
from litejit.runtime.plan import Request
from litejit.runtime.shapes import try_specialize

_MAX_STRIDE = 8  # each remainder of the length by the stride takes a plan of its own
_PROBE = math.lcm(*range(1, _MAX_STRIDE + 1))
_SHORTEST_PIECE = 32
_MAX_HEAD_BYTES = 1 << 18  # of weights; the reference takes longer over more than planning the whole model does


class Timeline(NamedTuple):
    """How a tensor lies along the input."""

    axis: int  # all before it have size 1
    stride: int  # input positions for each of its own
    margin: int  # its positions at either end that feel the padding
    shortfall: int  # its length is the input's, less at most this, over the stride


@dataclass(frozen=True)
class Sliding:
    """The timelines of a graph's tensors, by index. A graph that cannot be cut has none."""

    axis: int  # the input's
    timelines: dict[int, Timeline]
    head: Module | None = None  # the nodes that follow, from a pooling over all time to the outputs

    @property
    def stride(self) -> int:
        return math.lcm(*(line.stride for line in self.timelines.values()))

    def pieces(self, shape: Shape) -> tuple[Shape, list[int]] | None:
        """The shape of the pieces and where they start, if the input is long enough to cut."""
        stride, length = self.stride, shape[self.axis]
        lost = max(line.shortfall + 2 * line.margin * line.stride for line in self.timelines.values())
        overlap = max(lost, 0) + stride
        # Powers of two, so that few plans serve every length; four or more pieces, so that little is computed twice.
        least = power_above(max(length // 8, 4 * overlap, _SHORTEST_PIECE))
        piece = least + (length - least) % stride
        if piece >= length:
            return None
        starts = range(0, length - piece, (piece - overlap) // stride * stride)
        return with_size(shape, self.axis, piece), [*starts, length - piece]


def find_sliding(module: Module, graph: int, shape: Shape, axis: int) -> Sliding | None:
    """Compare a graph with one input at this shape and at a longer one. None if it does not take this shape."""
    short = try_specialize(module, Request(graph, (shape,)))
    if short is None:
        return None
    long = try_specialize(module, Request(graph, (with_size(shape, axis, shape[axis] + _PROBE),)))
    uncut = Sliding(axis, {})
    if long is None or len(long.nodes) != len(short.nodes) or any(y.constant for y in short.outputs):
        return uncut
    lines, head = {short.inputs[0]: Timeline(axis, 1, 0, 0)}, []
    for node, longer in zip(short.nodes, long.nodes, strict=True):
        if not _same_constants(node, longer):
            return uncut
        if line := _timeline(node, longer, lines, shape[axis]):
            lines[node.output] = line
        elif [y.shape for y in node.outputs] == [y.shape for y in longer.outputs]:
            head.append(node)
        else:
            return uncut
    sliding = Sliding(axis, {tensor.index: line for tensor, line in lines.items()}, _head(head, short, lines))
    weights = sum(x.nbytes for node in head for x in node.inputs if x and x.constant)
    worthwhile = len(lines) > 1 and sliding.stride <= _MAX_STRIDE and weights <= _MAX_HEAD_BYTES
    return sliding if worthwhile else uncut


def _head(nodes: Sequence[Node], graph: Graph, lines: Mapping[Tensor, Timeline]) -> Module | None:
    needed = dict.fromkeys((*graph.outputs, *(x for node in nodes for x in node.operands)))
    return Module((Graph(tuple(nodes), tuple(x for x in needed if x in lines), graph.outputs),)) if nodes else None


def _timeline(node: Node, longer: Node, lines: Mapping[Tensor, Timeline], length: int) -> Timeline | None:
    reach = _reach(node, [lines[x] for x in node.operands]) if all(x in lines for x in node.operands) else None
    if reach is None:
        return None
    (stride, margin), before, after = reach, node.output.shape, longer.output.shape
    axis = first_long_axis(after)
    if not before or _PROBE % stride or after != with_size(before, axis, before[axis] + _PROBE // stride):
        return None
    return Timeline(axis, stride, margin, length - before[axis] * stride + stride - 1)


def _same_constants(node: Node, longer: Node) -> bool:
    """Constants keep their identity unless they were computed from a shape, which only a new shape may be."""
    if not node.op.pure or any(x.variable for x in node.operands) or node.op.late(node):
        return False
    pairs = zip(node.inputs, longer.inputs, strict=True)
    return isinstance(node.op, ops.Reshaping) or all(a is b for a, b in pairs if a and a.constant)


def _reach(node: Node, operands: Sequence[Timeline]) -> tuple[int, int] | None:
    """The stride and margin of the node's output, if it reads only nearby positions."""
    if len({line.stride for line in operands}) != 1:
        return None
    axis, stride, margin = operands[0].axis, operands[0].stride, max(line.margin for line in operands)
    alone = node.operands == [node.input()]
    match node.op:
        case ops.Weighted() as op if op.hybrid(node):  # it quantizes by the range of the whole input
            return None
        case ops.Convolution() | ops.Pool() as op if alone and axis in (1, 2):
            window = op.windows(node)[axis - 1]
            padding = window.span // 2 if op.padding == ops.Padding.SAME else 0
            return stride * window.stride, ceil_div(margin + padding, window.stride)
        case ops.Pad() as op if alone:
            return stride, margin + max(op.paddings(node)[axis])
        case ops.Concatenation() as op if op.axis % len(node.output.shape) > axis:
            return stride, margin
        case ops.FullyConnected() | ops.Softmax() if alone and axis < len(node.input().shape) - 1:
            return stride, margin
        case ops.Unary() | ops.Binary() | ops.Cast() | ops.Reshaping():
            return stride, margin
    return None
