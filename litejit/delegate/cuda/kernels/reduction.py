"""SUM, MEAN, the other reductions along any axes, ARG_MAX and ARG_MIN."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Var, Vec, f32, i32, i64, maximum, minimum, type_of, u32
from litejit.codegen.dsl.gpu import Thread
from litejit.codegen.isa.ptx import PTX
from litejit.delegate.common.buffers import constant
from litejit.delegate.cuda.kernels.epilogue import Epilogue, Sink, absorbs
from litejit.delegate.cuda.kernels.indexing import ROWS, Walk, offset_of, vector_lanes, walk
from litejit.delegate.cuda.kernels.teams import Teams
from litejit.delegate.cuda.program import Grid
from litejit.delegate.cuda.steps import Call, Context, Kernel, Step, lowers
from litejit.delegate.formulas.rescale import rescale
from litejit.graph import Node, Operation
from litejit.ops.dtypes import BOOL, FLOAT32, INT32, QUANTIZED

_INDICES = (ops.ArgMax, ops.ArgMin)
_COMBINE: dict[type[Operation], Callable[[Vec, Vec], Vec]] = {
    **dict.fromkeys((ops.Sum, ops.Mean), operator.add),
    **dict.fromkeys((ops.ReduceMax, ops.ReduceAny, *_INDICES), maximum),
    **dict.fromkeys((ops.ReduceMin, ops.ReduceAll), minimum),
    ops.ReduceProd: operator.mul,
}


@dataclass(frozen=True)
class Reduce(Kernel):
    """A team makes one result, or a vector of them if the input's last axis is kept."""

    kind: type[Operation]
    type: Type
    result: Type
    kept: Walk  # in elements of the input
    reduced: Walk
    size: int  # results in a row
    initial: float | None  # None stands for the first element
    rescales: bool
    epilogue: Epilogue

    @property
    def count(self) -> int:
        return math.prod(count for count, _ in self.reduced)

    @property
    def _along(self) -> bool:
        """Whether the lanes of a load all go into one result."""
        return bool(self.reduced) and self.reduced[-1][1] == 1

    @property
    def _lanes(self) -> tuple[int, int]:
        """Of the reduced elements, and of the results."""
        lanes = vector_lanes(self.type, (self.reduced if self._along else self.kept)[-1][0] or self.size, most=4)
        return (lanes, 1) if self._along else (1, lanes)

    @property
    def _teams(self) -> Teams:
        return Teams.of(self.size // self._lanes[1], self.count // self._lanes[0], self._along)

    @property
    def threads(self) -> int:
        return self._teams.threads

    @property
    def grid(self) -> Grid:
        return Grid(self.size // self._lanes[1], self._teams.per_block)

    def emit(self, k: Thread) -> None:
        source, constants, sink, target = k.pointer(), k.pointer(), Sink(k, self.epilogue), k.pointer(written=True)
        (along, across), teams, combine = self._lanes, self._teams, _COMBINE[self.kind]
        (team, member), lanes = teams.position(k), along * across
        index = minimum(team, k.rows * self.grid.items - 1) * across
        first = source + offset_of(index, self.kept) * self.type.size
        working = f32 if self.type.floating else i32
        if self.kind in _INDICES:
            total = Var(k.constant(i64, i64.limits[0], lanes))
        elif self.initial is None:
            total = Var(PTX.convert(first.load(self.type), working).splat(lanes))
        else:
            total = Var(k.constant(working, self.initial, lanes))
        with k.loop(self.count, member * along, teams.size * along) as at:
            x = PTX.convert((first + offset_of(at, self.reduced) * self.type.size).load(self.type, lanes), working)
            if self.kind in _INDICES:
                x = self._ranked(x, k.vector(u32, [lane % along for lane in range(lanes)]) + at)
            total.value = combine(total.value, x)
        value = teams.combine(k, total.value.reduce(combine).splat(1) if along > 1 else total.value, combine)
        with k.when(member.equals(0) & (team < k.rows * self.grid.items)):
            sink.store(target, index, self._finish(value, constants))

    def _ranked(self, x: Vec, index: Vec) -> Vec:
        """A key that is greatest for the first of the best values. A NaN can win only from the first place."""
        if x.type is f32:
            x = x if self.kind is ops.ArgMax else -x
            x = x.equals(x).select(x + 0.0, index.equals(0).select(x.like(math.inf), -math.inf))  # -0.0 becomes 0.0
            x = x.view(i32) ^ (x.view(i32) >> 31 & 0x7FFFFFFF)
        elif self.kind is ops.ArgMin:
            x = ~x
        return x.to(i64) << 32 | (~index).to(i64)

    def _finish(self, total: Vec, constants: Ptr) -> Vec:
        if self.kind in _INDICES:
            return (~total.to(u32)).to(self.result)
        if self.rescales:
            offset, mantissa, exponent, zero = ((constants + 4 * at).load(i32) for at in range(4))
            low, high = self.result.limits
            total = rescale(PTX, total - offset, mantissa, exponent).clamp(low - zero, high - zero) + zero
        elif self.kind is ops.Mean:
            total /= self.count
        return total.to(self.result)


def _refusal(node: Node) -> str | None:
    op, x = node.op, node.input()
    if x.dtype not in (FLOAT32, INT32, BOOL, *QUANTIZED):
        return f"it works on {x.type_name}"
    if x.dtype == FLOAT32 or not isinstance(op, ops.Sum | ops.ReduceProd):
        return None
    if isinstance(op, ops.Sum) and op.is_quantized(node):
        return "its sums may not fit 32 bits" if op.count(node) << 8 * x.dtype.itemsize >= 2**31 else None
    return None if x.dtype == INT32 and not isinstance(op, ops.Mean) else f"it works on {x.type_name}"


def _initial(node: Node) -> float | None:
    op = node.op
    if isinstance(op, ops.ReduceMax | ops.ReduceMin):
        return None if op.starts_from_first(node) else op.initial(node)
    return int(isinstance(op, ops.ReduceProd | ops.ReduceAll))


@lowers(*_COMBINE, refusal=_refusal, absorbs=absorbs)
def _lower(nodes: Sequence[Node], context: Context) -> Step:
    node, op, x, y = nodes[0], nodes[0].op, nodes[0].input(), nodes[0].output
    axes = (op.axis(node),) if isinstance(op, _INDICES) else op.axes(node)
    strides = {axis: math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))}
    others = [axis for axis in strides if axis not in axes]
    kept = walk((ROWS, *(x.shape[axis] for axis in others)), (x.size, *map(strides.__getitem__, others)))
    reduced = walk((x.shape[axis] for axis in axes), map(strides.__getitem__, axes))
    words = []
    if isinstance(op, ops.Sum) and op.is_quantized(node):
        words = [op.count(node) * x.quant.zero_point, *op.multiplier(node), y.quant.zero_point]
    result = type_of(y.dtype)
    epilogue, arguments = Epilogue.after(nodes, context, result)
    kernel = Reduce(type(op), context.stored(x), result, kept, reduced, y.size, _initial(node), bool(words), epilogue)
    return Step.of(
        nodes, "reduce", Call(kernel, [x, constant(np.array(words, np.int32)), *arguments, nodes[-1].output])
    )
