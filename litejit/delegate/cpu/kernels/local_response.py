"""LOCAL_RESPONSE_NORMALIZATION."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Var, f32, fma
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas import maths
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import FLOAT32

_BATCH = 2048  # values that are staged before any is read, so that no load waits for the stores that it straddles


@frozen
class LocalResponse(Kernel):
    """The squares of some pixels are staged with `reach` zeros between them, and each window is summed from there."""

    channels: int
    reach: int
    pixels: int  # that are staged at once

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, squares, options, total = k.pointer(), k.pointer(), k.pointer(), k.pointer(), k.integer()
        lanes, pitch = isa.lanes, self.channels + self.reach
        bias, alpha, exponent = ((options + 4 * at).broadcast(f32, lanes) for at in range(3))
        for start, count in vectors(k, self.pixels * pitch + self.reach + lanes, lanes):
            (squares + 4 * start).store(bias.like(0), count)
        with k.loop(total, step=self.pixels) as first:
            pixels = (total - first).clamp(0, self.pixels)
            with k.loop(pixels) as pixel:
                for start, count in vectors(k, self.channels, lanes):
                    x = (source + 4 * ((first + pixel) * self.channels + start)).load(f32, lanes, count)
                    (squares + 4 * (pixel * pitch + self.reach + start)).store(x * x, count)
            with k.loop(pixels) as pixel:
                for start, count in vectors(k, self.channels, lanes):
                    window, at = Var(bias.like(0)), 4 * ((first + pixel) * self.channels + start)
                    with k.loop(2 * self.reach + 1) as tap:
                        window.value += (squares + 4 * (pixel * pitch + start + tap)).load(f32, lanes)
                    factor = maths.power(fma(window.value, alpha, bias), exponent)
                    (target + at).store((source + at).load(f32, lanes, count) * factor, count)


class LocalResponseStep(NodeStep):
    label = "local response"

    def __init__(self, node: Node[ops.LocalResponseNormalization], context: Context) -> None:
        super().__init__(node)
        op, channels, reach, lanes = node.op, node.output.shape[-1], node.op.reach(node), context.isa.lanes
        self._kernel = LocalResponse(channels, reach, ceil_div(_BATCH, channels + reach))
        self._options = constant(np.array([op.bias, op.alpha, -op.beta], FLOAT32))
        self.scratch = (Tensor("squares", FLOAT32, (self._kernel.pixels * (channels + reach) + reach + lanes,)),)
        self.rows, self.least_rows = node.output.size // channels, self._kernel.pixels
        self.cycles = self.rows * ceil_div(channels, lanes) * (40 + 2 * reach)

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        places = self.starts((self.node.input(), self.node.output), rows, at)
        yield Call(self._kernel, (*places, at(self.scratch[0]), self._options, len(rows)))


@lowers(ops.LocalResponseNormalization, dtypes=(FLOAT32,))
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [LocalResponseStep(nodes[0], context)]
