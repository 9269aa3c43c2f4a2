"""Quantized operators: the choice of the cheapest formula that equals the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Vec, i16, i32, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas import binary_fma, fixed_point, quotient, squared_difference, tables
from litejit.delegate.formulas.expression import ByteFormula, ExpressionBuilder, Value, Words
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Node, is_8_bit
from litejit.graph.frozen import frozen

T = TypeVar("T")


@frozen
class BySign(ByteFormula):
    """The second value where the first has reached its zero point, and the third elsewhere."""

    def apply_whole(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        return (values[0] >= Words(constants, isa.lanes)(0, i32).view(u8)).select(values[1], values[2])


def applies(node: Node) -> bool:
    """Whether the node looks at its scales."""
    return isinstance(node.op, ops.Unary | ops.Binary) and node.op.is_quantized(node)


def refusal(node: Node) -> str | None:
    """For a node that is no table of bytes."""
    if is_8_bit(node.input()):
        return "its input is a constant" if isinstance(node.op, ops.Unary) else None
    covered = isinstance(node.op, ops.Unary) or fixed_point.covers(node)
    return None if covered else "its int16 arithmetic has no kernel at these scales and types"


def build(builder: ExpressionBuilder, node: Node) -> Value:
    if is_8_bit(node.input()):
        return _of_bytes(builder, node)
    values = [builder.read(x, u8 if is_8_bit(x) else i16) for x in filter(None, node.inputs)]
    if isinstance(node.op, ops.Unary):
        return builder.add(tables.Int16Table(), i16, values, tables.int16_table([node], node.input()))
    return fixed_point.build(builder, node, values)


def _of_bytes(builder: ExpressionBuilder, node: Node[ops.Binary]) -> Value:
    values = [builder.read(node.input(position), u8) for position in (0, 1)]
    if builder.isa.fma and (proof := _once(node, _prove)):
        result = tables.clamp(builder, builder.add(proof[0], u8, values, proof[1]), *fixed_point.bounds(node))
        return _prelu(builder, node, values[0], result) if isinstance(node.op, ops.Prelu) else result
    if fixed_point.covers(node):
        return fixed_point.build(builder, node, values)
    return builder.add(tables.PairTable(), u8, values, _once(node, tables.pair_table).tobytes())


def _once(node: Node, work: Callable[[Node], T]) -> T:
    return tables.once([node], work, lambda: work(node))


def _prove(node: Node[ops.Binary]) -> binary_fma.Proof | None:
    if isinstance(node.op, ops.Add | ops.Sub):
        return binary_fma.prove_sum(node)
    if isinstance(node.op, ops.Mul | ops.Prelu):
        return binary_fma.prove_product(node, node.op.multipliers(node)[-1])
    if isinstance(node.op, ops.Div):
        return quotient.prove(node)
    return squared_difference.prove(node) if isinstance(node.op, ops.SquaredDifference) else None


def _prelu(builder: ExpressionBuilder, node: Node, x: Value, below: Value) -> Value:
    """From its zero point up, PRELU is a function of `x` alone."""
    above = builder.add(tables.Table(u8), u8, [x], _once(node, _first_column))
    return builder.add(BySign(), u8, [x, above, below], np.full(4, zero_point(node.input(), u8), np.uint8).tobytes())


def _first_column(node: Node) -> bytes:
    return tables.pair_table(node)[:, 0].tobytes()
