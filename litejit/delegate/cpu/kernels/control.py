"""The steps of the nodes that inlining puts between the graphs of an IF or a WHILE."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from litejit.codegen.dsl import Function, i64
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.blocks import Alias, Assign, CountTurn
from litejit.delegate.cpu.kernels.movement.step import CopyStep
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops import control


@frozen
class Count(Kernel):
    def emit(self, k: Function, isa: Isa) -> None:
        counter, limit = k.pointer(), k.integer()
        counter.store(count := counter.load(i64) + 1)
        k.leave(count > limit)


class CountStep(NodeStep):
    label, cycles = "count the turn", 1

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.failure = str(control.too_many_turns())

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        yield Call(Count(), (at(self.node.output), control.MAX_ITERATIONS))


@lowers(CountTurn)
def _count(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [CountStep(nodes[0])]


@lowers(Alias, Assign, in_place=True)
def _copy(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [CopyStep(nodes[0], context)]
