"""Operators on the bits of stored values."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import Arrays, AxisMap, OnePass, Runner, operator, same_axes
from litejit.ops.binary import Binary
from litejit.ops.checks import check_type, require
from litejit.ops.dtypes import BOOL, FIXED_SIZE, INTEGERS, UINT8

UP_TO_32_BITS = tuple(dtype for dtype in INTEGERS if dtype.itemsize <= 4)


@operator("BITWISE_XOR")
class BitwiseXor(Binary):
    types = UP_TO_32_BITS
    function = np.bitwise_xor
    rescales = False


@operator("RIGHT_SHIFT")
class RightShift(Binary):
    """The shift is clamped to what the type allows."""

    types = UP_TO_32_BITS
    rescales = False

    def real(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a >> np.clip(b, 0, 8 * a.itemsize - 1).astype(a.dtype)


@operator("BITCAST")
class Bitcast(OnePass):
    """The same bytes as another type. A narrower type adds a last axis, and a wider one takes it away."""

    types = FIXED_SIZE

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_type(node.output, FIXED_SIZE)
        before, after = x.dtype.itemsize, node.output.dtype.itemsize
        if before >= after:
            return [x.shape if before == after else (*x.shape, before // after)]
        require(x.shape[-1:] == (after // before,), f"the last axis of {x!r} does not make one {node.output.dtype}")
        return [x.shape[:-1]]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> list[np.ndarray]:
        dtype = UINT8 if node.output.dtype == BOOL else node.output.dtype  # a bool must come out as 0 or 1
        return [arrays[0].ravel().view(dtype).reshape(node.output.shape)]

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes(range(min(len(node.input().shape), len(node.output.shape))))
