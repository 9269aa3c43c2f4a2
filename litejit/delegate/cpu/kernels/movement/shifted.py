"""Moves to or from a place that is known only at run time: moving slices, splices and DYNAMIC_UPDATE_SLICE."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Type, Var, i64, u64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Move, View
from litejit.delegate.cpu.kernels.movement.copy import Copy
from litejit.delegate.cpu.kernels.movement.step import CopyStep, MoveStep
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, Step, constant
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.moving import MovingSlice, MovingStridedSlice, Splice


class Outside(Enum):
    """What becomes of a start at which the window would not lie inside the tensor."""

    FAIL = auto()
    WRAP = auto()  # a negative one counts from the end, and any other fails
    CLAMP = auto()


@frozen
class Shifted(Kernel):
    """A copy whose source, or else whose target, is moved along some axes.

    Before the copy's arguments it takes the starts, a table, and the table's size. The table has three words for each
    axis: where its start is among the starts, the greatest start that fits, and the axis's stride.
    """

    copy: Copy
    index: Type
    outside: Outside
    writes: bool

    def emit(self, k: Function, isa: Isa) -> None:
        starts, table, size, shift = k.pointer(), k.pointer(), k.integer(), Var(k.index(0))
        with k.loop(size, step=24) as axis:
            place, last, stride = ((table + axis + 8 * word).load(i64) for word in range(3))
            start = (starts + place * self.index.size).load(self.index).to(i64)
            if self.outside is Outside.CLAMP:
                start = start.clamp(0, last)
            else:
                if self.outside is Outside.WRAP:
                    start = (start < 0).select(start + last + 1, start)
                with k.when(start.view(u64) > last.view(u64)):
                    k.leave(1)
            shift.value += start * stride
        source, target = k.pointer(), k.pointer()
        self.copy.move(k, isa, *((source, target + shift.value) if self.writes else (source + shift.value, target)))


class ShiftedStep(MoveStep):
    """A move that is written for starts of 0. `axes` gives the axis that each entry of `starts` moves it along."""

    def __init__(
        self,
        node: Node,
        move: Move,
        window: View,
        starts: Tensor,
        axes: Mapping[int, int],
        outside: Outside,
        context: Context,
    ) -> None:
        super().__init__([node], [move], context)
        whole, writes = View.of(window.tensor), window.tensor is node.output
        table = [(at, whole.shape[axis] - window.shape[axis], whole.strides[axis]) for at, axis in axes.items()]
        self._starts, self._table = starts, (constant(np.array([*table, (0, 0, 0)], np.int64)), 24 * len(table))
        self._options = context.stored(starts), outside, writes
        self.inputs = tuple(x for x in dict.fromkeys((*self.inputs, starts)) if not x.constant)
        self.banded &= not (writes or starts.variable)
        self.label = f"{'update' if writes else self.label} at a run-time index"
        if writes:
            self.rows, self._row_size, self.in_place = 1, node.output.nbytes, True

    @property
    def traffic(self) -> int:
        return 2 * sum(part.box.size for part in self._parts)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        for copy, arguments in self._copies(rows, at):
            yield Call(Shifted(copy, *self._options), (at(self._starts), *self._table, *arguments))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return range(tensor.nbytes)


@lowers(MovingSlice, MovingStridedSlice)
def _slice(nodes: Sequence[Node], context: Context) -> list[Step]:
    (node,) = nodes
    window = View.of(node.input()).take(node.op.ranges(node))
    outside = Outside.WRAP if isinstance(node.op, MovingStridedSlice) else Outside.FAIL
    move = Move(window, View.of(node.output, window.shape))
    return [ShiftedStep(node, move, window, node.input(1), node.op.moving_axes(node), outside, context)]


def _resizes(node: Node) -> str | None:
    steady = not isinstance(node.op, Splice) or node.input(1).shape[node.op.axis] == node.op.removed
    return None if steady and node.output.shape == node.input().shape else "it changes the length"


@lowers(ops.DynamicUpdateSlice, Splice, refusal=_resizes, in_place=True)
def _update(nodes: Sequence[Node], context: Context) -> list[Step]:
    """A copy of the whole tensor, which goes if nothing needs the old value, and then the update in place."""
    (node,) = nodes
    update, starts = node.input(1), node.input(2)
    window = View.of(node.output).take(list(map(range, update.shape)))
    if isinstance(node.op, Splice):
        axes, outside = {node.op.axis: node.op.axis}, Outside.FAIL
    else:
        axes, outside = {axis: axis for axis in range(starts.size)}, Outside.CLAMP
    move = Move(View.of(update), window)
    return [CopyStep(node, context), ShiftedStep(node, move, window, starts, axes, outside, context)]
