"""NON_MAX_SUPPRESSION_V4 and V5. A box meets the chosen ones only when it comes to the front of the queue."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Var, Vec, f32, i32, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas import maths
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import FLOAT32, INT32
from litejit.ops.suppression import decay_rate

SuppressionNode = Node[ops.NonMaxSuppressionV4]


class _Queue:
    """A heap with the best score at its root, whose moves are those of the reference, so that ties leave in its order.

    An entry is three 32-bit words: a score, the box, and how many of the chosen boxes it has met.
    """

    SIZE = 12

    def __init__(self, memory: Ptr) -> None:
        self.k, self.memory, self.size = memory.k, memory, Var(memory.k.index(0))

    def push(self, *entry: Vec) -> None:
        self._rise(entry, Var(self.size.value))
        self.size.value += 1

    def pop(self) -> list[Vec]:
        """The gap that the root leaves sinks to a leaf, and the last entry rises from there."""
        best, gap = self._load(self.k.index(0)), Var(self.k.index(0))
        self.size.value = size = self.size.value - 1
        with self.k.forever() as leave_if:
            left = 2 * gap.value + 1
            leave_if(left >= size)
            stays_left = (left + 1 >= size) | (self._load(left + 1)[0] < self._load(left)[0])
            child = stays_left.select(left, left + 1)
            self._store(gap.value, self._load(child))
            gap.value = child
        self._rise(self._load(size), gap)
        return best

    def _rise(self, entry: Sequence[Vec], gap: Var) -> None:
        with self.k.forever() as leave_if:
            leave_if(gap.value.equals(0))
            parent = (gap.value - 1) >> 1
            leave_if(~(self._load(parent)[0] < entry[0]))
            self._store(gap.value, self._load(parent))
            gap.value = parent
        self._store(gap.value, entry)

    def _load(self, number: Vec) -> list[Vec]:
        return [(self.memory + number * self.SIZE + 4 * at).load(type) for at, type in enumerate((f32, i32, i32))]

    def _store(self, number: Vec, entry: Sequence[Vec]) -> None:
        for at, word in enumerate(entry):
            (self.memory + number * self.SIZE + 4 * at).store(word)


@frozen
class Suppress(Kernel):
    """The chosen boxes lie in four rows of `room` floats: their tops, lefts, bottoms and rights."""

    scored: bool  # it gives the scores too
    soft: bool

    def emit(self, k: Function, isa: Isa) -> None:
        boxes, scores, max_overlap, min_score, decay, entries, sides = (k.pointer() for _ in range(7))
        indices, *results, total = (k.pointer() for _ in range(2 + self.scored))
        count, most, room = k.integer(), k.integer(), k.integer()
        queue, chosen, rows = _Queue(entries), Var(k.index(0)), [sides + room * (4 * side) for side in range(4)]
        with k.loop(count) as box:
            score = (scores + box * 4).load(f32)
            with k.when(score > min_score.load(f32)):
                queue.push(score, box.to(i32), k.constant(i32, 0))
        wanted = minimum(queue.size.value, most)
        with k.forever() as leave_if:
            leave_if((chosen.value >= wanted) | queue.size.value.equals(0))
            (queued, box, met), so_far = queue.pop(), chosen.value
            corners = [(boxes + k.index(box) * 16 + 4 * at).load(f32) for at in range(4)]
            edges = [extreme(corners[at], corners[at + 2]) for extreme in (minimum, maximum) for at in range(2)]
            worst, factor = self._meet(isa, edges, rows, k.index(met), so_far, decay)
            score = queued * factor
            with k.when(~(worst >= max_overlap.load(f32))):
                with k.when(score.equals(queued)):
                    for row, value in zip((*rows, indices, *results), (*edges, box, score), strict=False):
                        (row + so_far * 4).store(value)
                    chosen.value += 1
                with k.when(score > min_score.load(f32)):
                    queue.push(score, box, so_far.to(i32))
        total.store(chosen.value.to(i32))
        for start, used in vectors(k, most - (first := chosen.value), isa.lanes):
            for row in indices, *results:
                (row + (first + start) * 4).store(k.constant(i32, 0, isa.lanes), used)

    def _meet(self, isa: Isa, box: list[Vec], rows: list[Ptr], first: Vec, stop: Vec, decay: Ptr) -> tuple[Vec, Vec]:
        """A box's greatest overlap with some of the chosen, or NaN if there are none, and the factor on its score."""
        k, lanes = decay.k, isa.lanes
        worst, factor = Var(k.constant(f32, 0, lanes)), Var(k.constant(f32, 1, lanes))
        with k.loop(stop, first, lanes) as start:
            others = [(row + start * 4).load(f32, lanes) for row in rows]
            present = k.vector(i32, range(lanes)) < (stop - start).to(i32)
            shares = overlaps([edge.splat(lanes) for edge in box], others)
            shares = (present & (shares > 0)).select(shares, 0)
            worst.value = maximum(worst.value, shares)
            if self.soft:
                factor.value *= maths.exp(shares * decay.load(f32) * shares)
        return (first < stop).select(worst.value.reduce(maximum), np.nan), factor.value.reduce(operator.mul)


def overlaps(a: list[Vec], b: list[Vec]) -> Vec:
    """Intersection over union, as in `ops.detection`, of boxes given as their top, left, bottom and right."""
    height, width = (maximum(minimum(a[at + 2], b[at + 2]) - maximum(a[at], b[at]), 0) for at in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return height * width / (first + second - height * width)


class SuppressionStep(NodeStep):
    def __init__(self, node: SuppressionNode, context: Context) -> None:
        super().__init__(node)
        count, most, sigma = node.input(1).size, node.output.size, node.optional(5)
        decay = decay_rate(sigma.value.item() if sigma else 0)
        self._kernel, self._decay = Suppress(sigma is not None, bool(decay)), constant(np.array(decay))
        self._sizes = count, most, min(count, most) + context.isa.lanes
        self.scratch = Tensor("queue", INT32, (count, _Queue.SIZE // 4)), Tensor("chosen", FLOAT32, (4, self._sizes[2]))
        self.cycles = count * (100 + min(count, most))
        self.label = f"suppress x{context.isa.lanes}"

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        inputs = (at(self.node.input(position)) for position in (0, 1, 3, 4))
        yield Call(self._kernel, (*inputs, self._decay, *map(at, (*self.scratch, *self.outputs)), *self._sizes))


def _refusal(node: SuppressionNode) -> str | None:
    sigma = node.optional(5)
    return "its sigma is not a valid constant" if sigma and not (sigma.constant and sigma.value.item() >= 0) else None


@lowers(ops.NonMaxSuppressionV4, ops.NonMaxSuppressionV5, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [SuppressionStep(nodes[0], context)]
