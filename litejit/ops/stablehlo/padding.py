"""STABLEHLO_PAD and DILATE, which put a value around and between the elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.sizes import ceil_div
from litejit.ops.base import Arrays, AxisMap, OnePass, operator, same_axes
from litejit.ops.checks import check_same_type, check_scalar, integers, require
from litejit.ops.dtypes import FIXED_SIZE


class Spread(NamedTuple):
    """One axis: element i goes to position low + i * step, and `high` positions follow the last. Negative ends crop."""

    low: int = 0
    high: int = 0
    step: int = 1

    def size(self, count: int) -> int:
        require(self.step > 0, f"its elements are spread {self.step} apart, which is not positive")
        return self.low + count + max(count - 1, 0) * (self.step - 1) + self.high

    def slices(self, count: int) -> tuple[slice, slice]:
        """The elements that are kept, and their positions."""
        start = max(0, ceil_div(-self.low, self.step))
        stop = max(start, min(count, ceil_div(self.size(count) - self.low, self.step)))
        return slice(start, stop), slice(self.low + start * self.step, self.low + stop * self.step, self.step)


def spread_shape(shape: Shape, axes: Sequence[Spread]) -> Shape:
    return tuple(max(0, axis.size(count)) for axis, count in zip(axes, shape, strict=True))


def spread(x: np.ndarray, axes: Sequence[Spread], filler: np.ndarray) -> np.ndarray:
    y = np.full(spread_shape(x.shape, axes), filler.reshape(()), x.dtype)
    pairs = [axis.slices(count) for axis, count in zip(axes, x.shape, strict=True)]
    y[tuple(positions for _, positions in pairs)] = x[tuple(kept for kept, _ in pairs)]
    return y


def per_axis(values: Sequence[int], count: int, option: str) -> Sequence[int]:
    require(len(values) == count, f"its {option} has {len(values)} values, not {count}")
    return values


@frozen
class Spreading(OnePass):
    """The last input is the value that fills the gaps."""

    types = FIXED_SIZE

    def axes(self, node: Node) -> list[Spread]:
        raise NotImplementedError

    def shapes(self, node: Node) -> list[Shape]:
        x, filler = node.input(), node.input(self.arity[0] - 1)
        check_same_type(x, filler, node.output)
        check_scalar(filler)
        return [spread_shape(x.shape, self.axes(node))]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return spread(arrays[0], self.axes(node), arrays[-1])

    def axis_map(self, node: Node) -> AxisMap:
        return {} if self.late(node) else same_axes(at for at, axis in enumerate(self.axes(node)) if axis == Spread())


@operator("STABLEHLO_PAD")
class Pad(Spreading):
    arity = (2, 2)
    edge_padding_low: tuple[int, ...] = ()
    edge_padding_high: tuple[int, ...] = ()
    interior_padding: tuple[int, ...] = ()

    def axes(self, node: Node) -> list[Spread]:
        columns = (per_axis(values, len(node.input().shape), option) for option, values in vars(self).items())
        return [Spread(low, high, gap + 1) for low, high, gap in zip(*columns, strict=True)]


@operator("DILATE")
class Dilate(Spreading):
    """Takes the data, the step along each axis, and the filler."""

    arity = (3, 3)
    parameters = (1,)

    def axes(self, node: Node) -> list[Spread]:
        return [Spread(step=step) for step in integers(node.input(1), len(node.input().shape))]
