"""The step of an `Assembly`: moves, or else an expression over strided runs for each of its pieces."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from litejit.codegen.dsl import Function, Ptr, Type, Vec, concat
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Move, View, pitchable
from litejit.delegate.cpu.kernels.loops import tiles, vectors
from litejit.delegate.cpu.kernels.movement.step import move_steps
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.delegate.formulas import fusion
from litejit.delegate.formulas.expression import ByteFormula, Expression
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div
from litejit.passes.assembling import Assembly, Piece, by_pixels

_SHORTEST_CALL = 2048  # elements


@frozen
class StridedLoop(Kernel):
    """Takes the constants, the sources and the target, and for each loop its count and the stride of each of those."""

    expression: Expression
    types: tuple[Type, ...]
    varies: tuple[bool, ...]  # whether each source does, along a run
    loops: int  # around a run
    run: int
    lanes: int
    together: int  # runs in a vector, which are neighbours in the last loop

    def emit(self, k: Function, isa: Isa) -> None:
        constants, places = k.pointer(), [k.pointer() for _ in self.types]
        loops = [(k.integer(), [k.integer() for _ in self.types]) for _ in range(self.loops)]
        width, size = self.lanes // self.together, self.types[-1].size
        with ExitStack() as nest:
            for number, (count, strides) in enumerate(loops, 1):
                index = nest.enter_context(tiles(k, count, self.together if number == self.loops else 1))
                places = [place + index * stride for place, stride in zip(places, strides, strict=True)]
            *sources, targets = (
                [place + stride * run for run in range(self.together)]
                for place, stride in zip(places, strides, strict=True)
            )
            for start, rest in vectors(k, self.run, width) if self.run >= width else [(0, self.run)]:
                values = [
                    concat([self._load(number, run, start, width, rest) for run in runs])
                    for number, runs in enumerate(sources)
                ]
                result = self.expression.apply(isa, constants, values)
                for number, target in enumerate(targets):
                    (target + start * size).store(result.part(number * width, width), rest)

    def _load(self, number: int, run: Ptr, start: int | Vec, width: int, count: int | Vec | None) -> Vec:
        type = self.types[number]
        return (
            (run + start * type.size).load(type, width, count) if self.varies[number] else run.load(type).splat(width)
        )


def _views(node: Node, piece: Piece) -> list[View]:
    """The sources and the target. Inlining gives a loop's body new tensors, so they are the node's own."""
    pairs = zip((*map(node.input, piece.inputs), node.output), (*piece.sources, piece.target), strict=True)
    return [
        View(x, piece.shape, tuple(stride * x.dtype.itemsize for stride in at.strides), at.offset * x.dtype.itemsize)
        for x, at in pairs
    ]


class _Part:
    def __init__(self, node: Node, piece: Piece, context: Context) -> None:
        self.views, isa = list(map(context.spaced, _views(node, piece))), context.isa
        types = tuple(context.stored(view.tensor) for view in self.views)
        inputs = {source.tensor: type for source, type in zip(piece.sources, types, strict=False)}
        self._fused = fused = fusion.fuse_values(piece.nodes, isa, inputs, types[-1])
        bytewise = any(isinstance(instruction.formula, ByteFormula) for instruction in fused.expression.instructions)
        lanes = isa.vector_size if bytewise else isa.vector_size // max(type.size for type in types)
        *outer, run = piece.shape
        varies = tuple(view.strides[-1] > 0 for view in self.views[:-1])
        together = lanes // run if lanes % run == 0 and fused.expression.cost > 1 else 1
        self._kernel = StridedLoop(fused.expression, types, varies, len(outer), run, lanes, together)
        self.cycles = math.prod(outer) * ceil_div(run, lanes) * (fused.expression.cost / together + 2 * len(types)) / 2

    def call(self, views: Sequence[View], at: Locator) -> Call:
        *counts, _ = views[0].shape
        kernel = self._kernel if counts[-1] >= self._kernel.together else replace(self._kernel, together=1)
        loops = [word for loop, count in enumerate(counts) for word in (count, *(x.strides[loop] for x in views))]
        return Call(kernel, (self._fused.constants, *(at(view.tensor) + view.offset for view in views), *loops))


class AssemblyStep(NodeStep):
    banded, label = True, "strided elementwise"

    def __init__(self, node: Node[Assembly], pieces: Sequence[Piece], context: Context) -> None:
        super().__init__(node)
        self._parts = [_Part(node, piece, context) for piece in pieces]
        read = (view.tensor for part in self._parts for view in part.views[:-1])
        self.inputs = tuple(dict.fromkeys(tensor for tensor in read if not tensor.constant))
        self.rows = math.gcd(*(piece.shape[0] for piece in pieces))
        self.least_rows = ceil_div(_SHORTEST_CALL * self.rows, node.output.size)
        self.cycles = sum(part.cycles for part in self._parts)

    def _share(self, view: View, start: int, stop: int) -> View:
        each = view.shape[0] // self.rows
        return view.along(0, range(start * each, stop * each))

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        for part in self._parts:
            yield part.call([self._share(view, rows.start, rows.stop) for view in part.views], at)

    def needs(self, tensor: Tensor, rows: range) -> range:
        """The lowest byte that any later row reads and the highest that any earlier one does can only grow."""
        views = [view for part in self._parts for view in part.views[:-1] if view.tensor is tensor]
        later, earlier = (
            [self._share(x, *ends).span for x in views] for ends in ((rows.start, self.rows), (0, rows.stop))
        )
        return range(min(span.start for span in later), max(span.stop for span in earlier))


def _refusal(node: Node[Assembly]) -> str | None:
    inner = (part for piece in node.op.pieces for part in piece.nodes)
    return next(filter(None, map(fusion.refusal, inner)), None)


def _move(node: Node, piece: Piece) -> Move:
    """For a piece that computes nothing."""
    source, target = _views(node, piece)
    return Move(source, target)


def _moves(node: Node[Assembly]) -> list[Move]:
    return [_move(node, piece) for piece in node.op.pieces if not piece.nodes]


def _assembly(nodes: Sequence[Node]) -> Node[Assembly] | None:
    return nodes[0] if isinstance(nodes[0].op, Assembly) else by_pixels(nodes)


def pitched(nodes: Sequence[Node]) -> set[Tensor]:
    """Of an assembly, or of a chain of elementwise nodes, which then runs as one."""
    node = _assembly(nodes)
    return pitchable(view for piece in node.op.pieces for view in _views(node, piece)) if node else set()


@lowers(Assembly, refusal=_refusal, moves=_moves, pitched=pitched)
def lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    node = _assembly(nodes)
    assert node
    if not node.op.computes:
        return move_steps(nodes, _moves(node), context)
    pieces = [piece for piece in node.op.pieces if piece.nodes or not context.is_needless(_move(node, piece))]
    step = AssemblyStep(node, pieces, context)
    step.nodes = tuple(nodes)
    return [step]
