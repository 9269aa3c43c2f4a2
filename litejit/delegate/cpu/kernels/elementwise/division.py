"""Division of int32 by a constant, with which models turn an index into a row and a column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, f64, i32
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels.elementwise.expression import ExpressionBuilder, Formula, Value
from litejit.delegate.cpu.kernels.elementwise.real import activate
from litejit.graph import Node, Operation

OPERATORS = (ops.FloorDiv, ops.FloorMod)


@dataclass(frozen=True)
class Divide(Formula):
    kind: type[Operation]

    cost = 70

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        a, b = values
        quotient = (a.to(f64) / b.to(f64)).to(i32)  # exact, as float64 has bits to spare
        if self.kind is ops.Div:
            return quotient
        floor = quotient - (quotient * b > a).to(i32)
        return floor if self.kind is ops.FloorDiv else a - floor * b


def applies(node: Node) -> bool:
    if isinstance(node.op, ops.Div):
        return node.output.dtype.kind != "f" and not node.op.is_quantized(node)
    return isinstance(node.op, OPERATORS)


def refusal(node: Node) -> str | None:
    divisor = node.input(1)
    if divisor.dtype != np.int32:
        return f"it works on {divisor.dtype}"
    # Division by zero is an error, which only the reference can report.
    return None if divisor.constant and (divisor.value > 0).all() else "its divisor is not a positive constant"


def build(builder: ExpressionBuilder, node: Node) -> Value:
    values = [builder.read(node.input(position), i32) for position in (0, 1)]
    return activate(builder, node, builder.add(Divide(type(node.op)), i32, values))
