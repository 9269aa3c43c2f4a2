"""Operators that reduce a tensor over any of its axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops import checks
from litejit.ops.base import NUMPY_CALL, Arrays, AxisMap, OnePass, Order, Reordered, axes_besides, operator
from litejit.ops.checks import integers, positive_axis
from litejit.ops.dtypes import BOOL, FLOATS, INT8, INT16, NUMBERS, QUANTIZED, Types, extremes
from litejit.ops.fitting import Fit, Gathering, open_axes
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
