"""RFFT2D."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.limits import MAX_RANK
from litejit.ops.base import Arrays, AxisMap, Operator, elements, operator, same_axes
from litejit.ops.checks import check_rank, check_type, integers, require
from litejit.ops.dtypes import COMPLEX64, FLOAT32, FLOAT64


@operator("RFFT2D")
class Rfft2D(Operator):
    """The Fourier transform over the last two axes, each cut or padded to the length that input 1 gives."""

    types = (FLOAT32,)
    arity = (2, 2)
    parameters = (1,)

    def shapes(self, node: Node) -> list[Shape]:
        check_rank(node.input(), 2, MAX_RANK)
        check_type(node.output, [COMPLEX64])
        height, width = integers(node.input(1), 2)
        require(min(height, width) > 0, f"its lengths {height} and {width} must be positive")
        return [(*node.input().shape[:-2], height, width // 2 + 1)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        height, width = integers(node.input(1))
        if not arrays[0].size:
            return np.zeros(node.output.shape)
        rows = np.fft.rfft(arrays[0][..., :height, :].astype(FLOAT64), width)
        return rows if height == 1 else np.fft.fft(rows, height, -2)

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(len(node.output.shape) - 2))

    def work(self, node: Node) -> int:
        return 128 * elements((node.input(), node.output))
