"""Where a tensor's elements lie in an earlier tensor, from which it is made by reshapes, transposes and slices."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor, scale_of
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember

Factor = tuple[int, int]  # a count, and a stride in elements
_LONGEST_TRACE = 16  # nodes


@frozen
class Layout:
    """Nested loops, outermost first, that visit elements in order. They fit any shape, so a reshape changes nothing."""

    factors: tuple[Factor, ...]
    offset: int = 0

    @classmethod
    def dense(cls, size: int) -> Layout:
        return cls.of([[(size, 1)]])

    @classmethod
    def of(cls, axes: Sequence[Sequence[Factor]], offset: int = 0) -> Layout:
        """In as few loops as can be, so that equal layouts compare equal."""
        merged: list[Factor] = []
        for count, stride in (factor for axis in axes for factor in axis if factor[0] != 1):
            if merged and merged[-1][1] == count * stride:
                count *= merged.pop()[0]
            merged.append((count, stride))
        return cls(tuple(merged), offset)

    def axes(self, shape: Shape) -> list[list[Factor]]:
        """The loops of each axis. Like all that follows, it raises `Irregular` if there are no such loops."""
        left, axes = list(self.factors), []
        for size in shape:
            axis: list[Factor] = []
            while size > 1:
                count, stride = left.pop(0)
                if size % count and count % size:
                    raise Irregular
                if count > size:
                    left.insert(0, (count // size, stride))
                    count, stride = size, stride * (count // size)
                axis.append((count, stride))
                size //= count
            axes.append(axis)
        return axes

    def transposed(self, shape: Shape, order: Sequence[int]) -> Layout:
        axes = self.axes(shape)
        return Layout.of([axes[axis] for axis in order], self.offset)

    def sliced(self, shape: Shape, ranges: Sequence[range]) -> Layout:
        axes, offset = self.axes(shape), self.offset
        for number, (size, indices) in enumerate(zip(shape, ranges, strict=False)):
            if indices != range(size):
                stride = only_stride(axes[number])
                axes[number], offset = [(len(indices), stride * indices.step)], offset + stride * indices.start
        return Layout.of(axes, offset)

    def broadcast(self, shape: Shape, result: Shape) -> Layout:
        axes = self.axes((1,) * (len(result) - len(shape)) + shape)
        return Layout.of([axis or [(size, 0)] for axis, size in zip(axes, result, strict=True)], self.offset)

    def ordered_by(self, places: Layout) -> Layout:
        """The same elements, visited in the order of their places in another layout, which is a permutation."""
        shape, (ranks, strides) = common_loops([places, self])
        loops = sorted(zip(ranks, shape, strides, strict=True), reverse=True)
        return Layout.of([[(count, stride) for _, count, stride in loops]], self.offset)

    def starts(self, loops: Sequence[Factor]) -> np.ndarray:
        """The position of each element that these of its loops reach."""
        positions = np.array([self.offset], np.int64)
        for count, stride in loops:
            positions = (positions[:, None] + np.arange(count) * stride).ravel()
        return positions

    def after(self, node: Node, output: Tensor) -> Layout:
        """From the layout of the input of a node that `is_view`, to that of one of its outputs."""
        op, shape = node.op, source_of(node).shape
        if isinstance(op, ops.Transpose):
            return self.transposed(shape, op.permutation(node))
        if isinstance(op, ops.Slice | ops.StridedSlice):
            return self.sliced(shape, op.ranges(node))
        if isinstance(op, ops.Split | ops.SplitV | ops.Unpack):
            (axis, sizes), number = op.cut(node), node.outputs.index(output)
            return self.sliced(shape, [*map(range, shape[:axis]), range(*[0, *accumulate(sizes)][number : number + 2])])
        if isinstance(op, ops.Tile):
            pairs = zip(self.axes(shape), shape, output.shape, strict=True)
            return Layout.of([[(whole // size, 0), *axis] for axis, size, whole in pairs], self.offset)
        return self.broadcast(shape, output.shape) if isinstance(op, ops.BroadcastTo) else self


class Irregular(Exception):
    """The elements do not lie as they would have to."""


def require(condition: object) -> None:
    if not condition:
        raise Irregular


def common_loops(layouts: Sequence[Layout]) -> tuple[Shape, list[list[int]]]:
    """The fewest loops in which each layout, all of one size, has one stride for each loop; and those strides."""
    sizes = sorted({1, *(size for x in layouts for size in accumulate((n for n, _ in x.factors[::-1]), operator.mul))})
    require(all(outer % inner == 0 for inner, outer in pairwise(sizes)))
    shape = tuple(outer // inner for inner, outer in pairwise(sizes))[::-1]
    return shape, [list(map(only_stride, layout.axes(shape))) for layout in layouts]


def only_stride(axis: Sequence[Factor], default: int = 0) -> int:
    if len(axis) > 1:
        raise Irregular
    return axis[0][1] if axis else default


def source_of(node: Node) -> Tensor:
    return node.operands[0]


def is_view(node: Node) -> bool:
    kinds = ops.Reshaping, ops.Transpose, ops.Slice, ops.StridedSlice, ops.Split, ops.SplitV, ops.Unpack, ops.Tile
    if not isinstance(node.op, (*kinds, ops.BroadcastTo)) or node.operands != [node.input(node.op.data_input)]:
        return False
    x = source_of(node)

    def keeps_values() -> bool:
        return not x.variable and all((y.dtype, scale_of(y)) == (x.dtype, scale_of(x)) for y in node.outputs)

    # A split is asked about once for each of its outputs.
    return keeps_values() if len(node.outputs) == 1 else remember(node, is_view, keeps_values)


def is_scaling(node: Node) -> bool:
    """Whether it is cheap arithmetic on each value alone, which can as well be done wherever the value is read."""
    if not isinstance(node.op, ops.Arithmetic | ops.Quantize) or len(node.operands) != 1:
        return False
    x, y = source_of(node), node.output
    scalars = all(other.size == 1 for other in filter(None, node.inputs) if other is not x)
    return scalars and not x.variable and x.dtype == y.dtype and not (y.quantization and y.quant.per_channel)


@frozen
class Trace:
    """A tensor as the elements of `source` at `layout`, passed through `nodes`."""

    source: Tensor
    layout: Layout
    nodes: tuple[Node, ...] = ()  # each reads the one before it; the shapes of their tensors mean nothing
    skipped: tuple[Node, ...] = ()  # all the nodes from the source to the tensor, as the graph has them


def traces(graph: Graph, tensor: Tensor, scalings: bool = True) -> Iterator[Trace]:
    """The ways to read a tensor, from the one that leaves out most nodes to the tensor itself."""
    path = [tensor]
    while len(path) < _LONGEST_TRACE and (node := graph.producers.get(path[0])):
        if not is_view(node) and not (scalings and is_scaling(node)):
            break
        path.insert(0, source_of(node))
    for first, source in enumerate(path):
        layout, nodes = Layout.dense(source.size), list[Node]()
        try:
            for made in path[first + 1 :]:
                if is_view(node := graph.producers[made]):
                    layout = layout.after(node, made)
                else:
                    nodes.append(relinked(node, source_of(node), nodes[-1].output if nodes else source))
        except Irregular:
            continue
        yield Trace(source, layout, tuple(nodes), tuple(graph.producers[made] for made in path[first + 1 :]))


def relinked(node: Node, old: Tensor, new: Tensor) -> Node:
    return replace(node, inputs=tuple(new if x is old else x for x in node.inputs))


def rows_of(layout: Layout, shape: Shape, repeats: bool = False) -> tuple[np.ndarray, int]:
    """Where each row along the last axis starts, and the stride along it, which is 1, or with `repeats` may be 0."""
    rows, row = layout.axes((math.prod(shape[:-1]), shape[-1]))
    if (stride := only_stride(row, 1)) != 1 and (stride or not repeats):
        raise Irregular
    return layout.starts(rows), stride
