"""Slices, transposes and joins, with any elementwise nodes among them, become one node that writes each value once.

Its output is cut into boxes, each of which is a function of some strided views. That covers a chain of transposes, a
CONCATENATION of slices, a gated activation after a SPLIT, and rotary embedding in both of its usual spellings.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor, is_scalar
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.passes.activations import in_epilogues
from litejit.passes.matching import Fusion, before_reshapes, is_formula, is_join, is_reshape, sole_reader, substitute
from litejit.passes.nodes import Refusal, reshape
from litejit.passes.regions import order_of
from litejit.passes.strides import Irregular, Layout, Trace, common_loops, is_view, only_stride, require, traces

Ranges = tuple[range, ...]  # the indices of a box along each axis

_MOST_PIECES = 32
_MOST_NODES, _MOST_SOURCES, _MOST_LOOPS = 12, 6, 6  # of a piece
_LEAST_RUN = 16  # bytes, from which a strided read is as quick as a dense one
_SMALL = 2**14  # elements, which need not be shared among threads


class Strided(NamedTuple):
    """In elements."""

    tensor: Tensor
    strides: tuple[int, ...]
    offset: int


class Piece(NamedTuple):
    """The target's strides fall from loop to loop."""

    shape: Shape
    target: Strided
    sources: tuple[Strided, ...]  # their tensors are those that `nodes` know
    inputs: tuple[int, ...]  # which of the node's inputs each source is
    nodes: tuple[Node, ...]  # elementwise; with none, the one source is copied


@frozen(eq=False, kw_only=True)
class Assembly(Fusion):
    """If any piece has nodes, then in all of them the outermost loop spans the output, and the innermost is a run."""

    name = "ASSEMBLY"
    pieces: tuple[Piece, ...]

    @property
    def computes(self) -> bool:
        return any(piece.nodes for piece in self.pieces)


def assemble(graph: Graph, refusal: Refusal) -> Graph:
    taken, near = in_epilogues(graph), set[Node | None]()  # the second holds the copies, and what is computed from them

    def find(graph: Graph, node: Node) -> list[Node] | None:
        follows = any(graph.producers.get(before_reshapes(graph, x)) in near for x in node.operands)
        copies = is_join(node) or (is_view(node) and not is_reshape(node))
        if not copies and not (follows and is_formula(node) and node not in taken):
            return None
        near.add(node)
        if len(node.outputs) == 1 and not node.op.stateful(node):
            for computes in (True, False)[: 1 + copies]:
                with suppress(Irregular):
                    new = _Assembler(graph, taken, computes).node(node)
                    require(not refusal(new))
                    return [new]
        return None

    return substitute(graph, find, refusal)


def by_pixels(nodes: Sequence[Node]) -> Node[Assembly] | None:
    """A chain of elementwise nodes as one piece whose runs are the last axis, if that is no slower."""
    y, made = nodes[-1].output, {node.output for node in nodes}
    read = (x for node in nodes for x in filter(None, node.inputs))
    sources = tuple(dict.fromkeys(x for x in read if x not in made and not is_scalar(x)))
    if not y.shape or not 0 < len(sources) <= _MOST_SOURCES or not all(map(is_formula, nodes)):
        return None
    shape, views = (y.size // y.shape[-1], y.shape[-1]), list[Strided]()
    with suppress(Irregular):
        require(_fills_vectors(shape[1], min(x.dtype.itemsize for x in sources)))
        for x in (y, *sources):
            layout = Layout.dense(x.size).broadcast(y.shape if x.size == y.size else x.shape, y.shape)
            views.append(Strided(x, tuple(map(only_stride, layout.axes(shape))), 0))
        piece = Piece(shape, views[0], tuple(views[1:]), tuple(range(len(sources))), tuple(nodes))
        return Node(Assembly(pieces=(piece,)), sources, (y,))
    return None


class _Cut(Exception):
    """A box spans two parts of a join. The arguments are the axis, and how many of its indices lie in the first."""


class _Assembler:
    def __init__(self, graph: Graph, taken: set[Node], computes: bool) -> None:
        self._graph, self._taken, self._computes = graph, taken, computes
        self._inputs: dict[Tensor, int] = {}
        self._copies: set[Node] = set()  # those that it stands for

    def node(self, root: Node) -> Node:
        y, target = root.output, Layout.dense(root.output.size)
        self._root = body = y
        if (order := order_of(root)) and self._inner(root.input()):
            self._root, body = root.input(), root.input()
            target = target.transposed(y.shape, np.argsort(order).tolist())
            self._copies.add(root)

        boxes, pieces = [tuple(map(range, body.shape))], list[Piece]()
        while boxes:
            require(len(pieces) + len(boxes) <= _MOST_PIECES)
            box = boxes.pop()
            try:
                pieces.append(self._piece(body, box, y, target.sliced(body.shape, box)))
            except _Cut as cut:
                axis, count = cut.args
                boxes += [(*box[:axis], part, *box[axis + 1 :]) for part in (box[axis][count:], box[axis][:count])]

        pieces = reduce(self._appended, pieces, [])
        op = Assembly(pieces=tuple(pieces))
        require(op.computes == self._computes)
        require(y not in self._inputs)
        (first, *others), (source, *_) = pieces, self._inputs
        if not others and not first.nodes and first.sources[0][1:] == first.target[1:] and source.size == y.size:
            return reshape(source, y)
        require(len(self._copies) + self._computes > 1)
        return Node(op, tuple(self._inputs), (y,))

    def _appended(self, pieces: list[Piece], new: Piece) -> list[Piece]:
        """A copy whose runs carry on from those of the last one joins it, as when the parts of a SPLIT meet again."""
        if pieces and not new.nodes and not (last := pieces[-1]).nodes and last.shape[:-1] == new.shape[:-1]:
            ends = [(x.strides, x.offset + last.shape[-1] * x.strides[-1]) for x in (last.target, *last.sources)]
            run = last.shape[-1] + new.shape[-1]
            follows = last.inputs == new.inputs and ends == [x[1:] for x in (new.target, *new.sources)]
            if follows and (not self._computes or _fills_vectors(run, new.target.tensor.dtype.itemsize)):
                return [*pieces[:-1], last._replace(shape=(*last.shape[:-1], run))]
        return [*pieces, new]

    def _inner(self, x: Tensor) -> Node | None:
        """The node that makes it, if the assembly can do that node's work."""
        node = self._graph.producers.get(x)
        if node is None or not (x is self._root or sole_reader(self._graph, x)):
            return None
        return node if is_join(node) or (self._computes and is_formula(node) and node not in self._taken) else None

    def _piece(self, body: Tensor, box: Ranges, y: Tensor, target: Layout) -> Piece:
        self._layouts, self._nodes, self._visits = [target], list[Node](), 0
        self._leaves: dict[tuple[Tensor, Layout], tuple[Tensor, int]] = {}
        self._value(body, body.shape, box)

        shape, strides = common_loops(self._layouts)
        order = sorted(range(len(shape)), key=lambda loop: -strides[0][loop])
        loops = [(shape[loop], *(own[loop] for own in strides)) for loop in order]
        if self._computes and (len(loops) < 2 or loops[0][0] * loops[0][1] != y.size):
            require(y.size <= _SMALL)
            loops.insert(0, (1, y.size, *[0] * len(self._leaves)))
        require(0 < len(loops) <= _MOST_LOOPS and len(self._leaves) <= _MOST_SOURCES)
        tensors, inputs = zip(*self._leaves.values(), strict=True)
        if self._computes:
            run, written, *read = loops[-1]
            require(written == 1 and {*read} <= {0, 1} and _fills_vectors(run, min(x.dtype.itemsize for x in tensors)))
        shape, *own = zip(*loops, strict=True)
        views = list(map(Strided, (y, *tensors), own, (layout.offset for layout in self._layouts)))
        return Piece(shape, views[0], tuple(views[1:]), inputs, tuple(self._nodes))

    def _value(self, x: Tensor, shape: Shape, box: Ranges) -> Tensor:
        """The tensor that stands, among the piece's nodes, for this box of `x` broadcast to `shape`."""
        node = self._inner(x) if x.shape == shape else None
        if node is None:
            return self._leaf(x, shape, box)
        self._visits += 1
        require(self._visits <= _MOST_NODES)
        if isinstance(node.op, ops.Concatenation):
            self._copies.add(node)
            axis, parts = node.op.axis % len(shape), node.op.parts(node)
            wanted, stops = box[axis], accumulate(part.shape[axis] for part in parts)
            part, stop = next(pair for pair in zip(parts, stops, strict=True) if pair[1] > wanted.start)
            if stop < wanted.stop:
                raise _Cut(axis, stop - wanted.start)
            start = stop - part.shape[axis]
            own = range(wanted.start - start, wanted.stop - start)
            return self._value(part, part.shape, (*box[:axis], own, *box[axis + 1 :]))
        inputs = [x if not x or is_scalar(x) else self._value(x, shape, box) for x in node.inputs]
        self._nodes.append(replace(node, inputs=tuple(inputs), outputs=(replace(x, index=-1),)))
        return self._nodes[-1].output

    def _leaf(self, x: Tensor, shape: Shape, box: Ranges) -> Tensor:
        for trace in traces(self._graph, x, scalings=False):
            with suppress(Irregular):
                layout = trace.layout.broadcast(x.shape, shape).sliced(shape, box)
                require(not trace.skipped or self._is_quick(trace, layout))
                if (key := (trace.source, layout)) not in self._leaves:
                    common_loops([*self._layouts, layout])
                    self._layouts.append(layout)
                    position = self._inputs.setdefault(trace.source, len(self._inputs))
                    self._leaves[key] = replace(x, data=None, index=-1), position
                self._copies.update(node for node in trace.skipped if not is_reshape(node))
                return self._leaves[key][0]
        raise Irregular

    def _is_quick(self, trace: Trace, layout: Layout) -> bool:
        """Whether reading it there is no slower. Others may still need the copies, so one is never made twice."""
        (count, stride), size = layout.factors[-1] if layout.factors else (1, 1), trace.source.dtype.itemsize
        if all(map(is_reshape, trace.skipped)) or (stride == 1 and count * size >= _LEAST_RUN):
            return True
        return not self._computes and all(_has_one_use(self._graph, node) for node in trace.skipped[:-1])


def _has_one_use(graph: Graph, node: Node) -> bool:
    return len(node.outputs) == 1 and sole_reader(graph, node.output) is not None


def _fills_vectors(run: int, size: int) -> bool:
    """Runs that are a power of two share a vector."""
    return run * size >= (_LEAST_RUN if run == power_below(run) else 64 if size > 2 else 128)
