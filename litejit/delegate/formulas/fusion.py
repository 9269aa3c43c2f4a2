"""From a chain of elementwise nodes to one expression."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Type, u8
from litejit.codegen.isa import Isa
from litejit.delegate.common.buffers import Address, constant
from litejit.delegate.common.context import Context
from litejit.delegate.formulas import conversions, division, quantized, real, tables
from litejit.delegate.formulas.expression import Expression, ExpressionBuilder, Value
from litejit.graph import Node, Tensor, is_8_bit, is_scalar
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import BFLOAT16, FLOAT64, UINT32

OPERATORS = (*real.OPERATORS, *conversions.OPERATORS)
MOST_INPUTS = 6

_MOST_BOUNDARIES = 1024  # past which NumPy's bisection is quicker than comparing with each
_COMMON = tuple(map(np.dtype, ("float32", "float16", "uint8", "int8", "int16", "int32", "int64", "bool")))
DTYPES = (*_COMMON, *map(np.dtype, ("uint16", "uint32", "uint64", "float64")))
# The operators that have a formula for each. Only a kernel that does nothing else loads and stores these types.
RARE_TYPES: dict[np.dtype, Sequence[type]] = {
    BFLOAT16: [kind for kind in real.OPERATORS if not issubclass(kind, real.ON_STORED)],
    FLOAT64: (ops.Sign, ops.Atan2, ops.Bucketize),
    UINT32: (ops.Mul,),
}
_ONLY_ORDER = (ops.Maximum, ops.Minimum, ops.Comparison)  # so it does not matter that bytes are held as u8


@frozen
class FusedChain:
    expression: Expression
    constants: Address
    operands: tuple[Tensor, ...]  # what it reads besides the head; constants of one element are not among them


def refusal(node: Node, rare_types: bool = False) -> str | None:
    """Why a node cannot be part of an expression, or None if it can."""
    if type(node.op) not in OPERATORS:
        return f"{node.op.name} has no elementwise formula"
    if len(node.inputs) > MOST_INPUTS:
        return f"it has more than {MOST_INPUTS} inputs"
    for tensor in filter(None, (*node.inputs, node.output)):
        usual = DTYPES if isinstance(node.op, real.ON_STORED) else _COMMON
        if tensor.dtype not in usual and not (rare_types and type(node.op) in RARE_TYPES.get(tensor.dtype, ())):
            return f"it works on {tensor.type_name}"
    if isinstance(node.op, ops.Bucketize) and len(node.op.boundaries) > _MOST_BOUNDARIES:
        return f"it has more than {_MOST_BOUNDARIES} boundaries"
    if isinstance(node.op, ops.Select) and node.input().size not in (1, node.output.size):
        return "its condition chooses whole rows"
    source = node.input()
    if source.quantization is not None and source.quant.per_channel and not isinstance(node.op, ops.Cast):
        return "its input is quantized by channel"
    if division.applies(node):
        return "its second input must be checked first" if division.may_fail(node) else division.refusal(node)
    if tables.tabulable([node]):
        return None
    if isinstance(node.op, conversions.OPERATORS):
        return conversions.refusal(node)
    if quantized.applies(node):
        return quantized.refusal(node)
    if is_8_bit(source) and not isinstance(node.op, (*_ONLY_ORDER, *real.ON_STORED)):
        return f"it works on plain {source.dtype}"
    return None


def fuse(nodes: Sequence[Node], context: Context, head: Tensor, head_type: Type, result_type: Type) -> FusedChain:
    """The expression of a chain of nodes, of which only the last has a result that is read elsewhere.

    It may be empty. `head` is the expression's first input, which arrives as `head_type`.
    """
    made = {head, *(node.output for node in nodes)}
    inputs = (tensor for node in nodes for tensor in filter(None, node.inputs))
    operands = {tensor: context.stored(tensor) for tensor in inputs if tensor not in made and not is_scalar(tensor)}
    types = {head: head_type, **operands}
    return fuse_values(nodes, context.isa, types, result_type, _is_coarse(head, nodes, context))


def fuse_values(
    nodes: Sequence[Node], isa: Isa, inputs: Mapping[Tensor, Type], result_type: Type, coarse: bool = False
) -> FusedChain:
    """The same, given the type in which each input arrives, the head first."""
    builder, (head, *operands) = ExpressionBuilder(isa, inputs, coarse), inputs
    done = 0
    while done < len(nodes):
        count = tables.tabulable(nodes[done:])
        run = nodes[done : done + max(count, 1)]
        done += len(run)
        byte = result_type if done == len(nodes) else u8
        builder.write(run[-1].output, tables.tabulate(builder, run, byte) if count else _build(builder, run[0], byte))
    result = builder.read(nodes[-1].output if nodes else head, result_type)
    constants = constant(np.frombuffer(builder.constants, np.uint8))
    return FusedChain(Expression(tuple(builder.instructions), result.position), constants, tuple(operands))


def _is_coarse(head: Tensor, nodes: Sequence[Node], context: Context) -> bool:
    """Whether only these nodes see the result of a layer that quantized its own input."""
    layer = context.graph.producers.get(head)
    hidden = not context.is_external(head) and set(context.graph.consumers[head]) <= set(nodes)
    return bool(hidden and layer and isinstance(layer.op, ops.Weighted) and layer.op.quantizes_input(layer))


def _build(builder: ExpressionBuilder, node: Node, byte: Type) -> Value:
    if isinstance(node.op, conversions.OPERATORS):
        return conversions.build(builder, node, byte)
    if division.applies(node):
        return division.build(builder, node)
    return quantized.build(builder, node) if quantized.applies(node) else real.build(builder, node)
