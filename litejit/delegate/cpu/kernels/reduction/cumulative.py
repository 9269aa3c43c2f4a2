"""CUMSUM, with its additions in the reference's order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from litejit import ops
from litejit.codegen.dsl import Function, Type, Var
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import tiles
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.ops.dtypes import FLOAT32, INDICES


@frozen
class RunningSum(Kernel):
    """Along the middle axis of [rows, count, inner]. Its addresses are of the first values, and a stride leads on."""

    type: Type
    lanes: int
    exclusive: bool

    def emit(self, k: Function, isa: Isa) -> None:
        source, target = k.pointer(), k.pointer()
        rows, count, inner, stride = (k.integer() for _ in range(4))
        with k.loop(rows) as row, tiles(k, inner, self.lanes) as start:
            total, first = Var(k.constant(self.type, 0, self.lanes)), (row * count * inner + start) * self.type.size
            with k.loop(count) as index:
                before, offset = total.value, first + index * stride
                total.value = after = before + (source + offset).load(self.type, self.lanes)
                (target + offset).store(before if self.exclusive else after)


class CumsumStep(NodeStep):
    banded, label = True, "running sum"

    def __init__(self, node: Node[ops.Cumsum], context: Context) -> None:
        super().__init__(node)
        shape, axis, type = node.output.shape, node.op.axis(node), context.stored(node.output)
        self.rows, count, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        lanes, stride = min(context.isa.vector_size // type.size, power_below(inner)), inner * type.size
        self._kernel, self._first = RunningSum(type, lanes, node.op.exclusive), (count - 1) * stride * node.op.reverse
        self._sizes = count, inner, -stride if node.op.reverse else stride
        self.cycles = 3 * node.output.size / lanes

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = (start + self._first for start in self.starts((self.node.input(), self.node.output), rows, at))
        yield Call(self._kernel, (*places, len(rows), *self._sizes))

    def needs(self, tensor: Tensor, rows: range) -> range:
        return self.part(tensor, rows)


@lowers(ops.Cumsum, dtypes=(FLOAT32, *INDICES))
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [CumsumStep(nodes[0], context)]
