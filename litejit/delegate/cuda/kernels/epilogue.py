"""The end of every kernel that computes: the elementwise nodes that follow its own, and the store."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from litejit.codegen.dsl import Ptr, Type, Vec, concat
from litejit.codegen.dsl.gpu import Thread
from litejit.codegen.isa.ptx import PTX
from litejit.delegate.common.broadcast import Broadcasting, strides
from litejit.delegate.cuda.kernels.indexing import ROWS, Walk, offset_of, row_stride, walk
from litejit.delegate.cuda.steps import Argument, Context
from litejit.delegate.formulas import division, fusion
from litejit.delegate.formulas.expression import ByteFormula, Expression
from litejit.graph import Node, Tensor, is_scalar

_LONGEST_CHAIN = 8


class Operand(NamedTuple):
    type: Type
    axes: Walk  # from an element of the result to its own
    repeated: bool  # along the result's last axis

    def load(self, source: Ptr, index: Vec, lanes: int) -> Vec:
        place = source + offset_of(index, self.axes) * self.type.size
        return place.load(self.type).splat(lanes) if self.repeated else place.load(self.type, lanes)


@dataclass(frozen=True)
class Epilogue:
    expression: Expression
    operands: tuple[Operand, ...]
    type: Type  # of the result
    run: int  # the length of the result's last axis, once those that every operand treats alike are merged

    @classmethod
    def of(
        cls, nodes: Sequence[Node], context: Context, head: Tensor, head_type: Type | None = None
    ) -> tuple[Epilogue, list[Argument]]:
        """For a chain of nodes, with the arguments of its `Sink`. Without a type, `head` is an operand in memory."""
        result = nodes[-1].output if nodes else head
        chain = fusion.fuse(nodes, context, head, head_type or context.stored(head), context.stored(result))
        tensors = chain.operands if head_type else (head, *chain.operands)
        spread = Broadcasting.of(result.shape, [result.shape, *(tensor.shape for tensor in tensors)])
        operands = tuple(
            Operand(
                context.stored(x),
                walk((ROWS, *spread.sizes), (row_stride(x), *strides(spread.sizes, varies))),
                not varies[-1],
            )
            for x, varies in zip(tensors, spread.patterns[1:], strict=True)
        )
        return cls(chain.expression, operands, context.stored(result), spread.sizes[-1]), [chain.constants, *tensors]

    @classmethod
    def after(cls, nodes: Sequence[Node], context: Context, type: Type) -> tuple[Epilogue, list[Argument]]:
        """For a group whose first node gives values of this type."""
        return cls.of(nodes[1:], context, nodes[0].output, type)

    @property
    def cost(self) -> float:
        """Instructions for a value, roughly. A formula's own count is for a register, which may hold four."""
        costs = (
            x.formula.cost / (4 if isinstance(x.formula, ByteFormula) else 1.5) for x in self.expression.instructions
        )
        return sum(costs) + len(self.operands)


class Sink:
    """An epilogue in a kernel. It takes the next of the kernel's arguments."""

    def __init__(self, k: Thread, epilogue: Epilogue) -> None:
        self._epilogue, self._constants = epilogue, k.pointer()
        self._sources = [k.pointer() for _ in epilogue.operands]

    def apply(self, values: Sequence[Vec]) -> Vec:
        expression, lanes = self._epilogue.expression, len(values[0])
        if lanes < PTX.vector_size and any(isinstance(x.formula, ByteFormula) for x in expression.instructions):
            # Spare lanes would hold anything, and index a table with it.
            values = [value.shuffle([at % lanes for at in range(PTX.vector_size)]) for value in values]
        return expression.apply(PTX, self._constants, values).part(0, lanes)

    def store(self, target: Ptr, index: Vec, head: Vec | int) -> None:
        """Finish the elements from `index` on, which is a multiple of their number. `head` is them, or that number."""
        epilogue, count = self._epilogue, len(head) if isinstance(head, Vec) else head
        lanes, parts = math.gcd(count, epilogue.run), []
        for start in range(0, count, lanes):
            values = [
                x.load(source, index + start, lanes) for x, source in zip(epilogue.operands, self._sources, strict=True)
            ]
            parts.append(self.apply([head.part(start, lanes), *values] if isinstance(head, Vec) else values))
        (target + index * epilogue.type.size).store(concat(parts))


def refusal(node: Node) -> str | None:
    """Why a node cannot be part of an epilogue."""
    return fusion.refusal(node) or ("its divisor may be zero" if division.may_fail(node) else None)


def absorbs(group: Sequence[Node], node: Node) -> bool:
    """A result that the next node would repeat is better computed once."""
    operands = sum(not is_scalar(x) for member in (*group[1:], node) for x in filter(None, member.inputs))
    fits = len(group) < _LONGEST_CHAIN and operands - len(group) < fusion.MOST_INPUTS
    return fits and refusal(node) is None and node.output.size == group[-1].output.size
