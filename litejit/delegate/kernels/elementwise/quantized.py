"""8-bit binary operators: the choice of the cheapest formula that equals the reference."""

from __future__ import annotations

from litejit import ops
from litejit.delegate.context import is_8_bit
from litejit.delegate.dsl import u8
from litejit.delegate.kernels.elementwise import exact, tables
from litejit.delegate.kernels.elementwise.expression import Recipe, Value
from litejit.graph import Node


def rescales(node: Node) -> bool:
    """Whether it is an 8-bit binary operator that looks at the scales."""
    source = node.input()
    return isinstance(node.op, ops.Binary) and node.op.rescales and is_8_bit(source) and source.quantization is not None


def build(recipe: Recipe, node: Node[ops.Binary]) -> Value:
    values = [recipe.read(node.input(position), u8) for position in (0, 1)]
    if exact.covers(node):
        return exact.build(recipe, node, values)
    return recipe.add(tables.PairTable(), u8, values, tables.pair_table(node).tobytes())
