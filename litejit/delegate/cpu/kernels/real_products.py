"""Products of a quantized input with weights in blocks. Their sums have no one scale, and are formed in float64."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.codegen.dsl import Function, Type, Var, f32, f64, fma, i32, maximum, minimum
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.loops import vectors
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Kernel, OneCall, Step, constant
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import FLOAT64
from litejit.passes.decompositions import RealProduct

_VECTORS = 2


@frozen
class RealProducts(Kernel):
    """The weights are [block of channels, the bias and then each depth, lane], in float32."""

    source: Type
    target: Type

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, staged, weights, parameters = (k.pointer() for _ in range(5))
        rows, depth, channels, lanes = k.integer(), k.integer(), k.integer(), _VECTORS * isa.vector_size // 8
        zero, scale, step, low, high, result_zero = ((parameters + 8 * at).load(f64) for at in range(6))
        with k.loop(rows) as row:
            for start, count in vectors(k, depth, lanes):
                x = (source + (row * depth + start) * self.source.size).load(self.source, lanes, count)
                (staged + 8 * start).store(x.to(i32).to(f64) - zero)
            for start, count in vectors(k, channels, lanes):
                block, total = weights + 4 * start * (depth + 1), Var(k.constant(f64, 0, lanes))
                with k.loop(depth) as at:
                    column = (block + (at + 1) * (4 * lanes)).load(f32, lanes).to(f64)
                    total.value = fma(column, (staged + 8 * at).load(f64), total.value)
                steps = (total.value * scale + block.load(f32, lanes).to(f64)) / step
                result = maths.round_away(minimum(maximum(steps.like(low), steps), high)) + result_zero.to(i32)
                (target + (row * channels + start) * self.target.size).store(result.to(self.target), count)


@lowers(RealProduct)
def _lower(nodes: Sequence[Node[RealProduct]], context: Context) -> list[Step]:
    (node,) = nodes
    (x, weights, bias), y, lanes = map(node.input, range(3)), node.output, _VECTORS * context.isa.vector_size // 8
    (channels, depth), kernel = weights.shape, RealProducts(context.stored(x), context.stored(y))
    rows = np.pad(np.column_stack([bias.value, weights.value]), [(0, -channels % lanes), (0, 0)])
    bounds = np.subtract(node.op.bounds, y.quant.zero_point)
    numbers = zero_point(x, kernel.source), x.quant.scale, y.quant.scale, *bounds, zero_point(y, kernel.target)
    constants = constant(rows.reshape(-1, lanes, depth + 1).swapaxes(1, 2)), constant(np.array(numbers, FLOAT64))
    staged = Tensor("inputs", FLOAT64, (depth + lanes,))
    arguments = x, y, staged, constants[0], constants[1], x.size // depth, depth, channels
    return [OneCall(node, "float64 products", kernel, arguments, 4 * y.size * depth / lanes, (staged,))]
