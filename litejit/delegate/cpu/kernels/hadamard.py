"""The Walsh-Hadamard transform, by the reference's butterflies in the reference's order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from litejit.codegen.dsl import Function, f32
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops.quantizer_tools import HadamardRotation


def _spans(least: int, limit: int) -> list[int]:
    return [1 << bit for bit in range(least.bit_length() - 1, limit.bit_length() - 1)]


@frozen
class Butterflies(Kernel):
    """Those within a vector are shuffles. Each wider span is a pass over the target."""

    size: int

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, total = k.pointer(), k.pointer(), k.integer()
        lanes, scale = isa.lanes, 1 / math.sqrt(self.size)
        wide = _spans(lanes, self.size)
        for start, count in vectors(k, total, lanes):
            x = (source + 4 * start).load(f32, lanes, count)
            for span in _spans(1, min(lanes, self.size)):
                signs = k.vector(f32, (-1 if lane & span else 1 for lane in range(lanes)))
                x = x.shuffle(lane ^ span for lane in range(lanes)) + x * signs
            (target + 4 * start).store(x if wide else x * scale, count)
        for span in wide:
            with k.loop(total, step=2 * span) as first, k.loop(span, step=lanes) as start:
                places = [target + 4 * (first + start) + offset for offset in (0, 4 * span)]
                a, b = (place.load(f32, lanes) for place in places)
                for place, y in zip(places, (a + b, a - b), strict=True):
                    place.store(y * scale if span == wide[-1] else y)


class HadamardStep(NodeStep):
    label = "hadamard"

    def __init__(self, node: Node[HadamardRotation], context: Context) -> None:
        super().__init__(node)
        self._kernel = Butterflies(node.op.hadamard_size)
        self.rows = node.output.size // node.op.hadamard_size
        self.cycles = node.output.size / context.isa.lanes * node.op.hadamard_size.bit_length()

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self.node.input(), self.node.output), rows, at)
        yield Call(self._kernel, (*places, len(rows) * self._kernel.size))


@lowers(HadamardRotation)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [HadamardStep(nodes[0], context)]
