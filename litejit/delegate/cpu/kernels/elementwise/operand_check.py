"""The check that no divisor of plain integers is zero, and that no exponent is negative."""

from __future__ import annotations

from collections.abc import Iterator

from litejit import ops
from litejit.codegen.dsl import Function, Type
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.steps import Call, Kernel, Locator, Step
from litejit.delegate.formulas.storage import shift
from litejit.graph import Node
from litejit.graph.frozen import frozen


@frozen
class FindRefused(Kernel):
    type: Type
    zero: int  # as it is stored
    negative: bool  # it refuses what is below zero, and not zero itself

    def emit(self, k: Function, isa: Isa) -> None:
        source, count = k.pointer(), k.integer()
        whole = count & -isa.lanes
        for start, stop, lanes in (0, whole, isa.lanes), (whole, count, 1):
            with k.loop(stop, start, lanes) as index:
                x = (source + index * self.type.size).load(self.type, lanes)
                with k.when((x < self.zero if self.negative else x.equals(self.zero)).any()):
                    k.leave(1)


class OperandCheck(Step):
    label, outputs = "check the second input", ()

    def __init__(self, node: Node, context: Context) -> None:
        self._operand = operand = node.input(1)
        type, power = context.stored(operand), isinstance(node.op, ops.Pow)
        self._kernel, self.cycles = FindRefused(type, shift(operand, type), power), operand.size / context.isa.lanes
        self.failure = "integers cannot be raised to negative powers" if power else "division by zero"
        self.nodes, self.inputs = (node,), () if operand.constant else (operand,)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        yield Call(self._kernel, (at(self._operand), self._operand.size))
