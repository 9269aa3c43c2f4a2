"""REVERSE_SEQUENCE."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from litejit import ops
from litejit.codegen.dsl import Function, Type, i64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.movement.copy import Change, Run
from litejit.delegate.cpu.kernels.movement.step import change_between
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.graph import Node
from litejit.graph.frozen import frozen


@frozen
class Reverse(Kernel):
    """On runs of bytes in the shape [outer, first, middle, second]. `first` and `second` are batch and time."""

    length: Type
    time_first: bool
    run: Run
    change: Change

    def emit(self, k: Function, isa: Isa) -> None:
        source, lengths, target = k.pointer(), k.pointer(), k.pointer()
        start, stop, firsts, middles, seconds, run_size = (k.integer() for _ in range(6))
        copy = self.run.prepare(k, lambda value: self.change.apply(isa, value))
        steps, stride = (firsts, middles * seconds) if self.time_first else (seconds, k.index(1))
        with k.loop(stop, start) as row:
            first = row % firsts
            with k.loop(middles) as middle, k.loop(seconds) as second:
                time, batch = (first, second) if self.time_first else (second, first)
                length = (lengths + batch * self.length.size).load(self.length).to(i64)
                with k.when(length > steps):
                    k.leave(1)
                place = (row * middles + middle) * seconds + second
                origin = (time < length).select(place + (length - 1 - 2 * time) * stride, place)
                copy(source + origin * run_size, target + place * run_size)


class ReverseStep(NodeStep):
    label, failure = "reverse", "a length is out of range"

    def __init__(self, node: Node[ops.ReverseSequence], context: Context) -> None:
        super().__init__(node)
        x, (batch, time) = node.input(), node.op.axes(node)
        first, second = sorted((batch, time))
        size = math.prod(x.shape[second + 1 :]) * x.dtype.itemsize
        run, change = Run.of(size, context.isa), change_between(x, node.output, context)
        self._kernel = Reverse(context.stored(node.input(1)), time < batch, run, change)
        self._sizes = x.shape[first], math.prod(x.shape[first + 1 : second]), x.shape[second], size, size
        self.rows = math.prod(x.shape[: first + 1])
        self.cycles = x.nbytes / size * (4 + size / run.width)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = map(at, (self.node.input(0), self.node.input(1), self.node.output))
        yield Call(self._kernel, (*places, rows.start, rows.stop, *self._sizes))


@lowers(ops.ReverseSequence)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [ReverseStep(nodes[0], context)]
