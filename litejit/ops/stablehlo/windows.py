"""STABLEHLO_REDUCE_WINDOW and REDUCE_WINDOW, which fold sliding windows along any axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import field
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from litejit.graph import Node, Shape, limits
from litejit.graph.frozen import frozen
from litejit.ops.base import Arrays, AxisMap, Operator, operator, same_axes
from litejit.ops.checks import check_same_type, check_scalar, integers, require
from litejit.ops.stablehlo.combining import Combiner
from litejit.ops.stablehlo.elementwise import ORDERED
from litejit.ops.stablehlo.padding import Spread, per_axis, spread, spread_shape


class Sweep(NamedTuple):
    """One axis: how the input is spread, and the window that then slides along it."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    spread: Spread = Spread()

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@frozen
class WindowReduction(Operator):
    """Input 1 is the initial value of each fold, and also what the input is padded with."""

    types = ORDERED

    @property
    def combiner(self) -> Combiner:
        raise NotImplementedError

    def sweeps(self, node: Node) -> list[Sweep]:
        raise NotImplementedError

    def padded_shape(self, node: Node) -> Shape:
        return spread_shape(node.input().shape, [sweep.spread for sweep in self.sweeps(node)])

    def shapes(self, node: Node) -> list[Shape]:
        x, sweeps = node.input(), self.sweeps(node)
        check_same_type(x, node.input(1), node.output)
        check_scalar(node.input(1))
        require(all(min(sweep[:3]) > 0 for sweep in sweeps), "its windows, strides and dilations must be positive")
        padded = self.padded_shape(node)
        limits.check_shape(padded, x.dtype, "its padded input")
        return [tuple(max(0, (size - s.span) // s.stride + 1) for size, s in zip(padded, sweeps, strict=True))]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, initial, sweeps, function = arrays[0], arrays[1].reshape(()), self.sweeps(node), self.combiner.function
        y = spread(x, [sweep.spread for sweep in sweeps], initial)
        if self.combiner in (Combiner.ALL, Combiner.ANY):
            y = y.astype(bool)
        for axis, sweep in enumerate(sweeps):  # each function is associative, so the axes can take turns
            if sweep.taps > 1 or sweep.stride > 1:
                windows = sliding_window_view(y, sweep.span, axis).swapaxes(0, axis)
                y = function.reduce(windows[:: sweep.stride, ..., :: sweep.dilation], -1, y.dtype).swapaxes(0, axis)
        return function(initial, y)

    def axis_map(self, node: Node) -> AxisMap:
        return {} if self.late(node) else same_axes(at for at, s in enumerate(self.sweeps(node)) if s == Sweep())

    def work(self, node: Node) -> int:
        if self.late(node):
            return node.input().size * sum(node.input().shape)
        return math.prod(self.padded_shape(node)) * (1 + sum(sweep.taps for sweep in self.sweeps(node)))


@operator("REDUCE_WINDOW")
class ReduceWindow(WindowReduction):
    """Takes the data, the initial value, and the window's size, stride and dilation along each axis."""

    arity = (5, 5)
    parameters = (2, 3, 4)
    reduce_function: Combiner = Combiner.ADD

    @property
    def combiner(self) -> Combiner:
        return Combiner(self.reduce_function)

    def sweeps(self, node: Node) -> list[Sweep]:
        columns = (integers(node.input(position), len(node.input().shape)) for position in self.parameters)
        return [Sweep(taps, stride, dilation) for taps, stride, dilation in zip(*columns, strict=True)]


@operator("STABLEHLO_REDUCE_WINDOW")
class StablehloReduceWindow(WindowReduction):
    """An option that is empty has no effect. A pass reads the body graph, and makes this a `BoundReduceWindow`."""

    arity = (2, 2)
    window_dimensions: tuple[int, ...] = ()
    window_strides: tuple[int, ...] = ()
    base_dilations: tuple[int, ...] = ()
    window_dilations: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()  # before and after, for each axis
    body_subgraph_index: int = 0

    def sweeps(self, node: Node) -> list[Sweep]:
        rank = len(node.input().shape)

        def option(name: str, count: int = rank, default: int = 1) -> Sequence[int]:
            return per_axis(getattr(self, name) or (default,) * count, count, name)

        ends = option("padding", 2 * rank, 0)
        spreads = map(Spread, ends[::2], ends[1::2], option("base_dilations"))
        return list(map(Sweep, *map(option, ("window_dimensions", "window_strides", "window_dilations")), spreads))


@frozen
class BoundReduceWindow(StablehloReduceWindow):
    body: Combiner = field(kw_only=True)

    @property
    def combiner(self) -> Combiner:
        return self.body
