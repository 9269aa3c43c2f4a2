"""The step of a chain of elementwise nodes that is not fused into another kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from litejit.codegen.dsl import Type, f32
from litejit.delegate.common.broadcast import Broadcasting
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels import assembly
from litejit.delegate.cpu.kernels.elementwise.broadcast import choose_tile
from litejit.delegate.cpu.kernels.elementwise.loops import BroadcastLoop, FlatLoop, Loop
from litejit.delegate.cpu.kernels.elementwise.operand_check import OperandCheck
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Locator, Step
from litejit.delegate.formulas import division
from litejit.delegate.formulas.expression import ByteFormula
from litejit.delegate.formulas.fusion import DTYPES, MOST_INPUTS, OPERATORS, RARE_TYPES, fuse, refusal
from litejit.graph import Node, Shape, Tensor, is_scalar
from litejit.graph.sizes import ceil_div

LONGEST_CHAIN = 12
_LATENCY_BOUND = range(12, 50)  # costs at which interleaving vectors hides a polynomial's latency for little code
_SHORTEST_CALL = 2048  # elements, below which the call itself costs too much
_LONGEST_ROW = 16384  # elements; a tensor with few and longer rows is cut finer, for the threads' sake


class ElementwiseStep(Step):
    def __init__(self, nodes: Sequence[Node], context: Context, stored: Type | None = None) -> None:
        output, head = nodes[-1].output, min(filter(None, nodes[0].inputs), key=is_scalar)
        stored = stored or context.stored(output)
        self._fused = fused = fuse(nodes, context, head, context.stored(head), stored)
        self._sources, self._size = (head, *fused.operands), output.size
        self._types = (*map(context.stored, self._sources), stored)
        self._broadcasting = Broadcasting.of(output.shape, [tensor.shape for tensor in self._sources])

        bytewise = any(isinstance(instruction.formula, ByteFormula) for instruction in fused.expression.instructions)
        bytewise |= all(type.size == 1 for type in self._types)
        self._lanes = context.isa.vector_size if bytewise else context.isa.lanes
        self._cost = fused.expression.cost + 2 * len(self._types)
        if not bytewise and len(self._broadcasting.sizes) == 1 and fused.expression.cost in _LATENCY_BOUND:
            together = context.isa.registers // 8
            self._lanes, self._cost = self._lanes * together, self._cost * together
        sizes = self._broadcasting.sizes
        self._tile = choose_tile(sizes, self._lanes, self._cost) if len(sizes) > 1 else (1,)
        self._row = _row_length(output.shape, math.prod(self._tile))

        self.nodes, self.outputs = tuple(nodes), (output,)
        self.inputs = tuple(tensor for tensor in self._sources if not tensor.constant)
        self.rows, self.banded = ceil_div(output.size, self._row), output.size % self._row == 0
        self.least_rows = ceil_div(_SHORTEST_CALL, self._row)
        self.cycles = output.size / self._lanes * self._cost / 2
        tile = "x".join(map(str, self._tile))
        self.label = f"broadcast, tile {tile}" if len(sizes) > 1 else "elementwise"

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        for start, sizes in self._broadcasting.boxes(self._elements(rows)):
            inputs = [
                at(tensor) + self._broadcasting.offset(number, start) * tensor.dtype.itemsize
                for number, tensor in enumerate(self._sources)
            ]
            output = at(self.outputs[0]) + start * self._types[-1].size
            kernel, loops = self._kernel(sizes)
            yield Call(kernel, (self._fused.constants, *inputs, output, *loops))

    def storing(self, tensor: Tensor, type: Type, context: Context) -> Step | None:
        if self._types[-1] is not f32 or type.size != 2:
            return None
        step = ElementwiseStep(self.nodes, context, type)
        step.outputs = (tensor,)
        return step

    def needs(self, tensor: Tensor, rows: range) -> range:
        span = self._broadcasting.span(self._sources.index(tensor), self._elements(rows))
        return range(span.start * tensor.dtype.itemsize, span.stop * tensor.dtype.itemsize)

    def _elements(self, rows: range) -> range:
        return range(rows.start * self._row, min(rows.stop * self._row, self._size))

    def _kernel(self, sizes: Shape) -> tuple[Loop, Shape]:
        """The kernel for a box, and the sizes of its loops. It is the step's own unless the box is less than a tile."""
        broadcasting, tile, common = self._broadcasting, self._tile, (self._fused.expression, self._lanes, self._types)
        if len(broadcasting.sizes) > 1 and len(sizes) >= len(tile) and sizes[-len(tile)] >= tile[0]:
            sizes = (1,) * (len(broadcasting.sizes) - len(sizes)) + sizes
        elif len(sizes) == 1:
            return FlatLoop(*common, tuple(pattern[-1:] for pattern in broadcasting.patterns)), sizes
        else:
            tile = choose_tile(sizes, self._lanes, self._cost)
        patterns = tuple(pattern[-len(sizes) :] for pattern in broadcasting.patterns)
        return BroadcastLoop(*common, patterns, tile), sizes[: len(sizes) - len(tile) + 1]


def _row_length(shape: Shape, tile: int) -> int:
    """In elements: an image's row, or else the fewest last axes that hold a tile."""
    lengths = [math.prod(shape[axis:]) for axis in range(2 if len(shape) == 4 else len(shape) - 1, -1, -1)]
    length = next((length for length in lengths if length >= tile), 1)
    return tile * (_LONGEST_ROW // tile) if length > _LONGEST_ROW and math.prod(shape) < 8 * length else length


def _absorbs(group: Sequence[Node], node: Node) -> bool:
    """A result that the next node would repeat is better computed once."""
    operands = sum(not is_scalar(tensor) for member in (*group, node) for tensor in filter(None, member.inputs))
    fits = len(group) < LONGEST_CHAIN and operands - len(group) <= MOST_INPUTS
    return fits and refusal(node) is None and node.output.size == group[-1].output.size


def _refusal(node: Node) -> str | None:
    """A division or a power that may fail can only begin an expression, since its operand is checked in memory."""
    return division.refusal(node) if division.may_fail(node) else refusal(node, rare_types=True)


def _pitched(nodes: Sequence[Node]) -> set[Tensor]:
    return set() if division.may_fail(nodes[0]) else assembly.pitched(nodes)


@lowers(*OPERATORS, refusal=_refusal, absorbs=_absorbs, dtypes=(*DTYPES, *RARE_TYPES), pitched=_pitched)
def lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    if any(context.pitch(tensor) for node in nodes for tensor in (*node.operands, node.output)):
        return assembly.lower(nodes, context)
    checks = [OperandCheck(nodes[0], context)] if division.may_fail(nodes[0]) else []
    return [*checks, ElementwiseStep(nodes, context)]
