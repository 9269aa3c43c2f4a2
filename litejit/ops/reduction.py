"""Operators that reduce, scan or rank a tensor along its axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_RANK
from litejit.ops import checks
from litejit.ops.base import (
    NUMPY_CALL,
    Arrays,
    AxisMap,
    OnePass,
    Order,
    Reordered,
    Runner,
    axes_besides,
    operator,
    same_axes,
)
from litejit.ops.checks import axis_of, integers, positive_axis
from litejit.ops.dtypes import BOOL, BYTES, FLOATS, INDICES, INT8, INT16, INT32, NUMBERS, QUANTIZED, Types, extremes
from litejit.ops.fitting import Fit, Gathering, Masking, open_axes
from litejit.ops.fixed_point import (
    FIXED_POINT_WORK,
    Multiplier,
    rescale,
    rescale_int64,
    saturate,
    split,
    truncating_divide,
)
from litejit.ops.fused import is_quantized
from litejit.ops.quantization import centre, quantize, store

_LARGEST_FLOAT = float(np.finfo(np.float32).max)


@frozen
class Reduction(OnePass):
    """Reduces input 0 over the axes that input 1 lists."""

    types = (*NUMBERS, BOOL)
    arity = (2, 2)
    parameters = (1,)
    options_table = "ReducerOptions"
    function: ClassVar[np.ufunc]
    rescales: ClassVar[bool] = True  # false if it works on stored values as they are
    keep_dims: bool = False

    def axes(self, node: Node) -> tuple[int, ...]:
        """In rising order, each once."""
        rank = len(node.input().shape)
        return tuple(sorted({positive_axis(axis, rank) for axis in integers(node.input(1))})) if rank else ()

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        """A mask would not do: it changes a mean's count, and how floats are grouped and so rounded."""
        x, whole, axes = node.input(), bucket.input().shape, self.axes(node)
        long = [axis for axis in axes if whole[axis] > 1]
        if axes != self.axes(bucket) or not long:
            return None
        run = range(long[0], long[-1] + 1)
        if any(whole[axis] > 1 for axis in run if axis not in axes):
            return None
        packing = None
        if not set(open_axes(x)).isdisjoint(run[1:]):  # the values have padding among them
            places = np.arange(math.prod(whole[run.start : run.stop])).reshape(whole[run.start : run.stop])
            packing = Gathering(run, places[tuple(slice(x.shape[axis]) for axis in run)].ravel())
        counted = math.prod(x.shape[run.start : run.stop]), *self.count_parameters(node)
        return Fit(self.reduced_shape(x.shape, axes), counted=counted, before=packing)

    def count_parameters(self, node: Node) -> tuple[int, ...]:
        """Any other numbers that follow from the count."""
        return ()

    def count(self, node: Node) -> int:
        """The number of elements that go into each output."""
        return math.prod(node.input().shape[axis] for axis in self.axes(node))

    def is_quantized(self, node: Node) -> bool:
        """Whether it looks at the scales."""
        return self.rescales and is_quantized(node.input(), node.output)

    def shapes(self, node: Node) -> list[Shape]:
        x, axes = node.input(), self.axes(node)
        checks.check_like_type(x, node.output)
        if self.is_quantized(node):
            checks.check_quantized(x, node.output)
        return [self.reduced_shape(x.shape, axes)]

    def reduced_shape(self, shape: Shape, axes: Sequence[int]) -> Shape:
        return tuple(
            1 if axis in axes else size for axis, size in enumerate(shape) if self.keep_dims or axis not in axes
        )

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return self.function.reduce(arrays[0], self.axes(node), keepdims=self.keep_dims)

    def axis_map(self, node: Node) -> AxisMap:
        return axes_besides(node, self.axes(node))

    def work(self, node: Node) -> int:
        return 8 * super().work(node) + self.is_quantized(node) * FIXED_POINT_WORK * (node.output.size + NUMPY_CALL)

    def reordered(self, node: Node, order: Order) -> Reordered | None:
        """How a quantized product rounds depends on the order of its factors."""
        if not self.keep_dims or node.output.dtype not in FLOATS:
            return None
        return self, {1: tuple(map(order.index, self.axes(node)))}


@operator("SUM")
class Sum(Reduction):
    function = np.add
    versions = {INT8: 2}
    quantizes_to: ClassVar[Types] = (INT8,)

    def multiplier(self, node: Node) -> Multiplier:
        """From the sum of the inputs less their zero point to steps of the output."""
        return split(np.float64(node.input().quant.scale) / np.float64(node.output.quant.scale))

    def count_parameters(self, node: Node) -> tuple[int, ...]:
        return tuple(map(int, self.multiplier(node))) if self.is_quantized(node) else ()

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        total = x.sum(self.axes(node), np.float64 if x.dtype in FLOATS else np.int64, keepdims=self.keep_dims)
        if not self.is_quantized(node) or not x.size:  # as in TFLite, no values give a stored 0, not the zero point
            return total
        total = total - self.count(node) * node.input().quant.zero_point
        return store(rescale(total, *self.multiplier(node)), node.output)


@operator("MEAN")
class Mean(Sum):
    types = NUMBERS
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    homogeneous = True

    def multiplier(self, node: Node) -> Multiplier:
        """The division by the count is folded in, and truncates."""
        (mantissa, exponent), count = super().multiplier(node), max(self.count(node), 1)
        shift = min(count.bit_length() - 1, 32, 31 + int(exponent))
        return Multiplier((mantissa << shift) // count, exponent - shift)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        total, dtype = super().compute(node, arrays), arrays[0].dtype
        if self.is_quantized(node):
            return total
        return total / self.count(node) if dtype in FLOATS else truncating_divide(total, max(self.count(node), 1))


@operator("REDUCE_PROD")
class ReduceProd(Reduction):
    """Quantized, the running product is rescaled after each factor, so that it reaches the output's scale last."""

    function = np.multiply
    versions = {INT8: 2}

    def multiplier(self, node: Node) -> Multiplier:
        return split(float(node.input().quant.scale) / float(node.output.quant.scale) ** (1 / self.count(node)))

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        if not self.is_quantized(node):
            return super().compute(node, arrays)
        if not arrays[0].size:
            return quantize(np.ones(node.output.shape), node.output)
        axes, multiplier = self.axes(node), self.multiplier(node)
        x = np.moveaxis(centre(arrays[0], node.input()), axes, range(len(axes))).reshape(self.count(node), -1)
        product = reduce(lambda so_far, factor: saturate(rescale_int64(so_far * factor, *multiplier)), x)
        return store(rescale_int64(product, *multiplier), node.output).reshape(node.output.shape)

    def work(self, node: Node) -> int:
        rescales = node.input().size + self.count(node) * NUMPY_CALL // 4
        return super().work(node) + self.is_quantized(node) * FIXED_POINT_WORK * rescales


@frozen
class Extreme(Reduction):
    """The least or greatest stored value. As in TFLite, a value replaces the result so far only if it beats it.

    So NaN never enters. If every axis is reduced, the result starts as the first element, which stays if it is NaN.
    Otherwise it starts as `initial`, which is finite.
    """

    rescales = False
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True

    def starts_from_first(self, node: Node) -> bool:
        return len(self.axes(node)) == len(node.input().shape) and node.input().size > 0

    def initial(self, node: Node) -> float:
        worst = extremes(node.input().dtype)[self.function is np.fmin]
        return min(max(worst, -_LARGEST_FLOAT), _LARGEST_FLOAT)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        initial = x.flat[0] if self.starts_from_first(node) else self.initial(node)
        if np.isnan(initial):
            return np.full(node.output.shape, initial)
        return self.function.reduce(x, self.axes(node), keepdims=self.keep_dims, initial=initial)


@operator("REDUCE_MAX")
class ReduceMax(Extreme):
    function = np.fmax


@operator("REDUCE_MIN")
class ReduceMin(Extreme):
    function = np.fmin


@operator("REDUCE_ANY")
class ReduceAny(Reduction):
    types = (BOOL,)
    function = np.logical_or


@operator("REDUCE_ALL")
class ReduceAll(Reduction):
    types = (BOOL,)
    function = np.logical_and


@frozen
class AlongAxis(OnePass):
    """Works along the one axis that input 1 names."""

    arity = (2, 2)
    parameters = (1,)

    def axis(self, node: Node) -> int:
        return axis_of(node.input(1), len(node.input().shape))

    def axis_map(self, node: Node) -> AxisMap:
        return axes_besides(node, [self.axis(node)])

    def work(self, node: Node) -> int:
        return 8 * super().work(node)


@frozen
class ArgExtreme(AlongAxis):
    """The index of the first least or greatest value."""

    types = (*NUMBERS, BOOL)
    greatest: ClassVar[bool]
    output_type: np.dtype = INT32

    def shapes(self, node: Node) -> list[Shape]:
        checks.check_type(node.output, INDICES)
        shape, axis = node.input().shape, self.axis(node)
        checks.require(shape[axis], f"axis {axis} of {node.input()!r} is empty")
        return [shape[:axis] + shape[axis + 1 :]]

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        axis, worst = self.axis(node), extremes(node.input().dtype)[not self.greatest]
        masks = {(0, axis): Masking(worst)} if axis in open_axes(node.input()) else {}
        return Fit(self.shapes(node)[0], masks) if axis == self.axis(bucket) else None

    def candidates(self, node: Node, x: np.ndarray, worst: float) -> np.ndarray:
        """The input with its axis last. As in the reference, a NaN can win only from the first place."""
        x = np.moveaxis(x, self.axis(node), -1)
        return np.where(np.isnan(x) & (np.arange(x.shape[-1]) > 0), worst, x) if x.dtype in FLOATS else x


@operator("ARG_MAX")
class ArgMax(ArgExtreme):
    greatest = True
    versions = {INT8: 2}
    quantizes_to = BYTES

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return self.candidates(node, arrays[0], -np.inf).argmax(-1)


@operator("ARG_MIN")
class ArgMin(ArgExtreme):
    greatest = False
    versions = {INT8: 2}

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return self.candidates(node, arrays[0], np.inf).argmin(-1)


@operator("CUMSUM")
class Cumsum(AlongAxis):
    types = (*FLOATS, *INDICES)
    exclusive: bool = False
    reverse: bool = False

    def shapes(self, node: Node) -> list[Shape]:
        checks.check_same_type(node.input(), node.output)
        self.axis(node)
        return [node.input().shape]

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        """Only for integers, whose sums are the same in any grouping."""
        alike = node.output.dtype in INDICES and not self.reverse and self.axis(node) == self.axis(bucket)
        return Fit(node.input().shape) if alike else None

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        axis, direction = self.axis(node), -1 if self.reverse else 1
        sums = arrays[0].swapaxes(0, axis)[::direction].cumsum(0)
        if self.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        return sums[::direction].swapaxes(0, axis)


@operator("TOPK_V2")
class TopkV2(OnePass):
    """The k greatest values along the last axis, in falling order, and their indices. Ties go to the lower index."""

    types = NUMBERS
    arity = (2, 2)
    parameters = (1,)
    versions = {INT8: 2}
    decides = True

    def shapes(self, node: Node) -> list[Shape]:
        x, (count,) = node.input(), integers(node.input(1), 1)
        checks.check_rank(x, 1, MAX_RANK)
        checks.require(0 <= count <= x.shape[-1], f"it cannot take {count} of {x.shape[-1]} values")
        checks.check_same_type(x, node.output)
        checks.check_type(node.outputs[-1], (INT16, *INDICES))
        return [(*x.shape[:-1], count)] * 2

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        x = arrays[0]
        indices = np.argsort(-x if x.dtype in FLOATS else ~x, kind="stable")[..., : node.output.shape[-1]]
        return [np.take_along_axis(x, indices, -1), indices]

    def work(self, node: Node) -> int:
        return 8 * super().work(node) * node.input().shape[-1].bit_length()

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.output.shape) - 1))
