"""Division and powers of plain integers, which fail for a divisor of zero and for a negative exponent."""

from __future__ import annotations

from collections.abc import Sequence

from litejit import ops
from litejit.codegen.dsl import Ptr, Var, Vec, f32, f64, i32, i64, type_of, u64
from litejit.codegen.isa import Isa
from litejit.delegate.formulas.expression import ExpressionBuilder, Formula, Value
from litejit.delegate.formulas.maths import except_where
from litejit.delegate.formulas.real import activate
from litejit.graph import Node, Operation
from litejit.graph.frozen import frozen

OPERATORS = (ops.FloorDiv, ops.FloorMod, ops.Pow)


@frozen
class Divide(Formula):
    """A divisor of 0 counts as 1, for the sake of a partial vector's spare lanes."""

    kind: type[Operation]

    cost = 70

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        type = values[0].type
        a, b = (value.to(i64 if type is i64 else i32) for value in values)
        negates = b.equals(-1)  # the least integer over -1 would trap
        divisor = (negates | b.equals(0)).select(b.like(1), b)
        real = f32 if type.bits <= 16 else f64  # which has bits to spare
        quotient = (a.to(i32).to(real) / divisor.to(i32).to(real)).to(i32).to(a.type)
        if type is i64:
            wide = ((a + 2**31) | (divisor + 2**31)).view(u64) >= 2**32
            quotient = except_where(wide, quotient, lambda: a // divisor)
        quotient = negates.select(-a, quotient)
        if self.kind is not ops.Div:
            remainder = a - quotient * b
            quotient = quotient - (remainder.differs(0) & ((remainder ^ b) < 0)).to(a.type)
        return (a - quotient * b if self.kind is ops.FloorMod else quotient).to(type)


@frozen
class Power(Formula):
    """By repeated squaring."""

    cost = 40

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        base, bits, result = Var(values[0]), Var(values[1]), Var(values[0].like(1))
        with constants.k.forever() as leave_if:
            result.value = (bits.value & 1).differs(0).select(result.value * base.value, result.value)
            base.value, bits.value = base.value * base.value, bits.value >> 1
            leave_if(~(bits.value > 0).any())
        return result.value


def applies(node: Node) -> bool:
    divides = not node.op.is_quantized(node) if isinstance(node.op, ops.Div) else isinstance(node.op, OPERATORS)
    return divides and node.output.dtype.kind != "f"


def refusal(node: Node) -> str | None:
    divisor = node.input(1)
    if divisor.dtype.kind != "i":
        return f"it works on {divisor.dtype}"
    plain = isinstance(node.op, OPERATORS) or divisor.dtype.itemsize == 4
    return None if plain else f"it works on plain {divisor.dtype}"


def may_fail(node: Node) -> bool:
    """Whether its second input must be checked first."""
    if not applies(node) or not node.input(1).constant:
        return applies(node)
    return bool((node.input(1).value < 0 if isinstance(node.op, ops.Pow) else node.input(1).value == 0).any())


def build(builder: ExpressionBuilder, node: Node) -> Value:
    own = type_of(node.output.dtype)
    values = [builder.read(node.input(position), own) for position in (0, 1)]
    return activate(
        builder, node, builder.add(Power() if isinstance(node.op, ops.Pow) else Divide(type(node.op)), own, values)
    )
