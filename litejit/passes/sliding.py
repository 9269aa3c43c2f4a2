"""Running a 1-D convolutional model at any length, on overlapping pieces of a few lengths.

Planning a new length takes longer than running it. But where each output depends only on nearby inputs, a piece of the
input gives the same outputs as the whole, except for a margin that feels the padding at the piece's ends. Pieces that
start and end at multiples of the model's total stride from the whole's ends are padded just as the whole is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from litejit.graph import Cut, Graph, Module, Node, Shape, Tensor
from litejit.graph.sizes import ceil_div, first_long_axis, power_above, with_size
from litejit.passes.batching import carried_axis, same_but_for_shapes
from litejit.passes.specialize import specialize

_MAX_STRIDE = 8  # each remainder of the length by the stride takes a plan of its own
_PROBE = math.lcm(*range(1, _MAX_STRIDE + 1))
_SHORTEST_PIECE = 32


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
    head: Cut | None = None  # the nodes that follow, from a pooling over all time to the outputs

    def for_outputs(self, wanted: Sequence[int], whole: bool) -> Sliding | None:
        """What gives these tensors, if anything does. `whole` says that they are the graph's own outputs."""
        if self.timelines and all(index in self.timelines for index in wanted):
            return replace(self, head=None)
        return self if self.head and whole else None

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


def resized_length(declared: Shape, shape: Shape) -> int | None:
    """The axis of a 1-D input's length, if the shape is new and all after that axis is as the file has it."""
    axis = first_long_axis(shape)
    alike = len(shape) == len(declared) and shape[axis + 1 :] == declared[axis + 1 :]
    return axis if axis and alike and shape != declared else None


def find_sliding(module: Module, graph: int, axis: int, shape: Shape) -> Sliding:
    """Compare a graph with one input at this shape and at a longer one."""
    short, uncut = specialize(module, graph, [shape]), Sliding(axis, {})
    try:
        long = specialize(module, graph, [with_size(shape, axis, shape[axis] + _PROBE)])
    except ValueError:
        return uncut
    if long.cut or len(long.nodes) != len(short.nodes) or any(y.constant for y in short.outputs):
        return uncut
    lines, head = {long.inputs[0]: Timeline(axis, 1, 0, 0)}, []
    for shorter, node in zip(short.nodes, long.nodes, strict=True):
        if not same_but_for_shapes(shorter, node):
            return uncut
        if line := _timeline(shorter, node, lines, shape[axis]):
            lines[node.output] = line
        elif [y.shape for y in node.outputs] == [y.shape for y in shorter.outputs]:
            head.append(node)
        else:
            return uncut
    sliding = Sliding(axis, {tensor.index: line for tensor, line in lines.items()}, _head(head, long, lines))
    return sliding if len(lines) > 1 and sliding.stride <= _MAX_STRIDE and min(sliding.timelines) >= 0 else uncut


def _head(nodes: Sequence[Node], graph: Graph, lines: Mapping[Tensor, Timeline]) -> Cut | None:
    needed = dict.fromkeys((*graph.outputs, *(x for node in nodes for x in node.operands)))
    features = tuple(x for x in needed if x in lines)
    return Cut(Graph((), features, features), Graph(tuple(nodes), features, graph.outputs)) if nodes else None


def _timeline(shorter: Node, node: Node, lines: Mapping[Tensor, Timeline], length: int) -> Timeline | None:
    if len(node.outputs) != 1 or not all(x in lines for x in node.operands):
        return None
    before, after = shorter.output.shape, node.output.shape
    axis = first_long_axis(after)
    if not before or (reach := _reach(node, lines, axis)) is None:
        return None
    stride, margin = reach
    if _PROBE % stride or after != with_size(before, axis, before[axis] + _PROBE // stride):
        return None
    return Timeline(axis, stride, margin, length - before[axis] * stride + stride - 1)


def _reach(node: Node, lines: Mapping[Tensor, Timeline], axis: int) -> tuple[int, int] | None:
    """The stride and margin of the node's output along `axis`, if it reads only nearby positions."""
    operands = {x: lines[x] for x in node.operands}
    if len({line.stride for line in operands.values()}) != 1:
        return None
    first, margin = lines[node.operands[0]], max(line.margin for line in operands.values())
    if carried_axis(node, {x: line.axis for x, line in operands.items()}) == axis:
        same_length = all(x.shape[line.axis] == node.output.shape[axis] for x, line in operands.items())
        return (first.stride, margin) if same_length else None
    window = node.op.window_along(node, axis) if node.operands == [node.input()] and first.axis == axis else None
    return window and (first.stride * window[0], ceil_div(margin + window[1], window[0]))
