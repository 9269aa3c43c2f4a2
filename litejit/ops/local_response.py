"""LOCAL_RESPONSE_NORMALIZATION."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from litejit.graph import Node, Shape
from litejit.graph.limits import MAX_RANK
from litejit.ops.base import Arrays, AxisMap, Operator, operator, same_axes
from litejit.ops.checks import check_filled, check_like_type, check_rank, require
from litejit.ops.dtypes import FLOATS


@operator("LOCAL_RESPONSE_NORMALIZATION")
class LocalResponseNormalization(Operator):
    """y = x / (bias + alpha * sum of x^2 over the channels up to `radius` away)^beta."""

    types = FLOATS
    radius: int = 5
    bias: float = 1.0
    alpha: float = 1.0
    beta: float = 0.5

    def reach(self, node: Node) -> int:
        """The radius, less what is past the last channel even from the first."""
        return min(self.radius, node.input().shape[-1] - 1)

    def shapes(self, node: Node) -> list[Shape]:
        check_rank(node.input(), 1, MAX_RANK)
        check_filled(node.input())
        check_like_type(node.input(), node.output)
        require(self.radius >= 0, f"its radius is {self.radius}, but must not be negative")
        return [node.input().shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, reach = arrays[0], self.reach(node)
        squares = np.pad(x * x, [(0, 0)] * (x.ndim - 1) + [(reach, reach)])
        sums = np.einsum("...i->...", sliding_window_view(squares, 2 * reach + 1, -1))
        return x * (np.float32(self.bias) + np.float32(self.alpha) * sums) ** np.float32(-self.beta)

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.input().shape) - 1))

    def work(self, node: Node) -> int:
        return node.output.size * (2 * self.reach(node) + 1)
