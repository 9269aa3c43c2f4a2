"""The check that no divisor of plain integers is zero."""

from __future__ import annotations

from collections.abc import Iterator

from litejit.codegen.dsl import Function, Type
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.steps import Call, Kernel, Locator, Step
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node
from litejit.graph.frozen import frozen


@frozen
class FindZero(Kernel):
    type: Type
    zero: int  # as it is stored

    def emit(self, k: Function, isa: Isa) -> None:
        source, count = k.pointer(), k.integer()
        with k.loop(count) as index, k.when((source + index * self.type.size).load(self.type).equals(self.zero)):
            k.leave(1)


class DivisorStep(Step):
    label, failure, outputs = "check the divisor", "division by zero", ()

    def __init__(self, node: Node, context: Context) -> None:
        self._divisor = divisor = node.input(1)
        type = context.stored(divisor)
        self._kernel, self.cycles = FindZero(type, shift(divisor, type)), divisor.size
        self.nodes, self.inputs = (node,), () if divisor.constant else (divisor,)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        yield Call(self._kernel, (at(self._divisor), self._divisor.size))
