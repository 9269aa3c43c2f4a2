"""Operators that rank or accumulate the values along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.graph.limits import MAX_RANK
from litejit.ops import checks
from litejit.ops.base import Arrays, AxisMap, OnePass, Runner, axes_besides, operator, same_axes
from litejit.ops.checks import axis_of, integers
from litejit.ops.dtypes import BOOL, BYTES, FLOATS, INDICES, INT8, INT16, INT32, NUMBERS, extremes
from litejit.ops.fitting import Fit, Masking, open_axes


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
