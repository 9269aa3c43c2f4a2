"""A chain of elementwise nodes that follows no other kernel: an epilogue by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from litejit.codegen.dsl.gpu import Thread
from litejit.delegate.cuda.kernels.epilogue import Epilogue, Sink, absorbs, refusal
from litejit.delegate.cuda.kernels.indexing import vector_lanes
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Call, Context, Kernel, Step, lowers
from litejit.delegate.formulas.fusion import OPERATORS
from litejit.graph import Node, is_scalar

_CHEAP = 8  # instructions for a value, up to which wide accesses matter more than short code


@dataclass(frozen=True)
class Elementwise(Kernel):
    epilogue: Epilogue
    size: int

    @property
    def lanes(self) -> int:
        epilogue = self.epilogue
        widest = max((epilogue.type, *(operand.type for operand in epilogue.operands)), key=lambda type: type.size)
        return vector_lanes(widest, self.size, most=16 if epilogue.cost <= _CHEAP else 4)

    @property
    def grid(self) -> Grid:
        return Grid(self.size // self.lanes, self.threads)

    def emit(self, k: Thread) -> None:
        sink, target = Sink(k, self.epilogue), k.pointer(written=True)
        with k.when(k.place < k.rows * self.grid.items):
            sink.store(target, k.place * self.lanes, self.lanes)


@lowers(*OPERATORS, refusal=refusal, absorbs=absorbs)
def _lower(nodes: Sequence[Node], context: Context) -> Step:
    output, head = nodes[-1].output, min(filter(None, nodes[0].inputs), key=is_scalar)
    epilogue, arguments = Epilogue.of(nodes, context, head)
    return Step.of(nodes, "elementwise", Call(Elementwise(epilogue, output.size), [*arguments, output]))
