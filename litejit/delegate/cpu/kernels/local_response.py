"""LOCAL_RESPONSE_NORMALIZATION."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Ptr, Var, Vec, f32, fma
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

_WAYS = 4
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
                    taps, at = squares + 4 * (pixel * pitch + start), 4 * ((first + pixel) * self.channels + start)
                    factor = maths.power(fma(self._sum(taps, lanes), alpha, bias), exponent)
                    (target + at).store((source + at).load(f32, lanes, count) * factor, count)

    def _sum(self, taps: Ptr, lanes: int) -> Vec:
        """Of the windows that start here. Several partial sums hide the latency of an addition."""
        count = 2 * self.reach + 1
        ways = min(count, _WAYS)
        first = count % ways or ways
        sums = [
            Var((taps + 4 * way).load(f32, lanes) if way < first else taps.k.constant(f32, 0, lanes))
            for way in range(ways)
        ]
        with taps.k.loop(count, first, ways) as tap:
            for way, total in enumerate(sums):
                total.value += (taps + 4 * tap + 4 * way).load(f32, lanes)
        return reduce(operator.add, (total.value for total in sums))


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
