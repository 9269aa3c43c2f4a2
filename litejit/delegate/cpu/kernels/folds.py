"""Reductions that take their values one after another: a quantized REDUCE_PROD, and REDUCE_WINDOW."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from litejit.codegen.dsl import Function, Ptr, Type, Var, Vec, concat, i32, i64, maximum, minimum, type_of
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Axis, View, merge
from litejit.delegate.cpu.kernels.loops import ONCE, Nest, flatten
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Address, Kernel, OneCall, Step, constant
from litejit.delegate.formulas.real import keeping_nan
from litejit.delegate.formulas.storage import restore, zero_point
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.graph.sizes import power_below
from litejit.ops.dtypes import BOOL, FLOAT32, FLOAT64, INTEGERS
from litejit.ops.fixed_point import factor_and_shift
from litejit.ops.stablehlo.combining import Combiner
from litejit.ops.stablehlo.padding import Spread
from litejit.ops.stablehlo.windows import BoundReduceWindow, ReduceWindow, WindowReduction

_COMBINE: dict[Combiner, Callable[[Vec, Vec], Vec]] = {
    Combiner.ADD: operator.add,
    Combiner.MUL: operator.mul,
    Combiner.MINIMUM: keeping_nan(minimum),
    Combiner.MAXIMUM: keeping_nan(maximum),
    Combiner.ALL: lambda a, b: (a.differs(0) & b.differs(0)).to(a.type),
    Combiner.ANY: lambda a, b: (a.differs(0) | b.differs(0)).to(a.type),
}
_MOST_LOOPS = 18  # so that their arguments fit in a call
_MOST_EXTRA_WORK = 32  # times that of the reference, which folds one axis at a time


@frozen
class Fold(Kernel):
    """Each lane has a result of its own."""

    source: Type
    target: Type
    kept: tuple[int, ...]  # for each loop over results, how many it takes at once
    reduced: int  # loops over values
    pitch: int  # bytes from the value of one lane to that of the next

    def emit(self, k: Function, isa: Isa) -> None:
        source, target, parameters = k.pointer(), k.pointer(), k.pointer()
        results, values = Nest(k, self.kept), Nest(k, [1] * self.reduced)
        with results.walk(source, target) as (source, target):
            target.store(self.fold(parameters, source, values))

    def load(self, place: Ptr) -> Vec:
        if self.pitch == self.source.size:
            return place.load(self.source, self.kept[-1])
        return concat([(place + lane * self.pitch).load(self.source, 1) for lane in range(self.kept[-1])])

    @abstractmethod
    def fold(self, parameters: Ptr, source: Ptr, values: Nest) -> Vec: ...


@frozen
class WindowFold(Fold):
    """Its parameter is the initial value."""

    initial: Type
    own: Type
    combiner: Combiner

    def fold(self, parameters: Ptr, source: Ptr, values: Nest) -> Vec:
        total = Var(restore(parameters.load(self.initial), self.own).splat(self.kept[-1]))
        with values.walk(source, source) as (place, _):
            total.value = _COMBINE[self.combiner](total.value, restore(self.load(place), self.own))
        return restore(total.value, self.target)


@frozen
class RescaledProduct(Fold):
    """Its parameters are the stored zero points of both ends, and the multiplier's factor and shift."""

    def fold(self, parameters: Ptr, source: Ptr, values: Nest) -> Vec:
        k, lanes = source.k, self.kept[-1]
        source_zero, target_zero, factor, bits = ((parameters + 8 * at).load(i64) for at in range(4))
        half = k.index(1) << (bits - 1)
        product, line = Var(k.constant(i64, 1, lanes)), [Var(k.index(number)) for number in (1, 0, 0)]
        with values.walk(source, source) as (place, _):
            x = self.load(place).to(i64) - source_zero
            product.value = ((product.value * (x * line[0].value) + line[1].value) >> line[2].value).clamp(*i32.limits)
            for part, value in zip(line, (factor, half, bits), strict=True):  # the first value is not rescaled
                part.value = value
        return (((product.value * factor + half) >> bits) + target_zero).clamp(*self.target.limits).to(self.target)


def _step(
    node: Node, context: Context, walk: list[Axis], parameters: Address | Tensor, kernel: type[Fold], *fields: object
) -> Step:
    """In the walk, an axis that is reduced has a target stride of 0."""
    source, target = context.stored(node.input()), context.stored(node.output)
    kept, reduced = (merge(axis for axis in walk if bool(axis.target) == wanted) or [ONCE] for wanted in (True, False))
    lanes = min(context.isa.lanes, power_below(kept[-1].count))
    fold = kernel(source, target, (*[1] * (len(kept) - 1), lanes), len(reduced), kept[-1].source, *fields)
    arguments = node.input(), node.output, parameters, *flatten([*kept, *reduced])
    return OneCall(node, f"fold x{lanes}", fold, arguments, 4 * math.prod(axis.count for axis in walk) / lanes)


def rescaled_product(node: Node, walk: list[Axis], context: Context) -> Step:
    zeros = (zero_point(x, context.stored(x)) for x in (node.input(), node.output))
    parameters = np.array([*zeros, *factor_and_shift(*node.op.multiplier(node))], np.int64)
    return _step(node, context, walk, constant(parameters), RescaledProduct)


def _window_refusal(node: Node[WindowReduction]) -> str | None:
    sweeps = node.op.sweeps(node)
    if any(sweep.spread != Spread() for sweep in sweeps):
        return "it pads or dilates its input"
    if sum(sweep.taps > 1 for sweep in sweeps) + sum(size > 1 for size in node.output.shape) > _MOST_LOOPS:
        return "its windows have too many axes"
    work = node.output.size * math.prod(sweep.taps for sweep in sweeps)
    return "its windows are too large" if work > _MOST_EXTRA_WORK * node.op.work(node) else None


@lowers(ReduceWindow, BoundReduceWindow, refusal=_window_refusal, dtypes=(*INTEGERS, FLOAT32, FLOAT64, BOOL))
def _lower_windows(nodes: Sequence[Node[WindowReduction]], context: Context) -> list[Step]:
    (node,) = nodes
    x, y, combiner, walk = View.of(node.input()), View.of(node.output), node.op.combiner, []
    for sweep, count, source, target in zip(node.op.sweeps(node), y.shape, x.strides, y.strides, strict=True):
        pair = Axis(count, source * sweep.stride, target), Axis(sweep.taps, source * sweep.dilation, 0)
        walk += [axis for axis in pair if axis.count > 1]
    combiner = Combiner.ANY if node.output.dtype == BOOL and combiner is Combiner.ADD else combiner
    fields = context.stored(node.input(1)), type_of(node.output.dtype), combiner
    return [_step(node, context, walk, node.input(1), WindowFold, *fields)]
