"""The base of the elementwise operators of one input."""

from __future__ import annotations

from functools import partial
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops import lookup
from litejit.ops.base import Arrays, Elementwise
from litejit.ops.checks import check_like_type, check_quantized
from litejit.ops.dtypes import BYTES, FLOATS, INT16, QUANTIZED, UINT8
from litejit.ops.fixed_point import FIXED_POINT_WORK
from litejit.ops.fused import is_quantized
from litejit.ops.quantization import dequantize, store_rounded


@frozen
class Unary(Elementwise):
    """y = f(x) for each element. `compute` takes an array of any shape."""

    types = FLOATS
    rescales: ClassVar[bool] = True  # false if it works on stored values as they are
    takes_integers: ClassVar[bool] = False  # `real` is also its meaning for 8- and 16-bit tensors that have no scale
    cost: ClassVar[int] = 4  # of `real`, in the units of `work` for each element

    def is_quantized(self, node: Node) -> bool:
        """Whether it goes through `quantized`."""
        x = node.input()
        return self.rescales and x.dtype in QUANTIZED and (is_quantized(x, node.output) or not self.takes_integers)

    def real(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        """`real` to the last bit as TFLite computes it for its tables."""
        return self.real(x)

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        """Stored values to stored values. Unless overridden, TFLite's sampling of the real function."""
        source, result = node.input(), node.output
        if source.dtype == INT16:
            grids = ((tensor.quant.scale, tensor.quant.zero_point) for tensor in (source, result))
            return lookup.interpolate(lookup.sample(partial(self.sampled, node), *grids), x.astype(np.int64))
        return store_rounded(self.sampled(node, dequantize(x, source)) * (np.float32(1) / result.quant.scale), result)

    def table(self, node: Node) -> np.ndarray:
        """The output for each value of an 8-bit input, indexed by the input's byte read as unsigned."""
        with np.errstate(all="ignore"):
            return self.quantized(node, np.arange(256, dtype=UINT8).view(node.input().dtype)).astype(node.output.dtype)

    def check_scales(self, node: Node) -> None:
        """Raise if it has no meaning at these scales."""

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_like_type(x, node.output)
        if self.is_quantized(node):
            check_quantized(x, node.output)
            self.check_scales(node)
        return [x.shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        if not self.is_quantized(node):
            return self.real(x)
        return self.table(node)[x.view(UINT8)] if x.dtype in BYTES else self.quantized(node, x)

    def work(self, node: Node) -> int:
        if self.is_quantized(node):
            return lookup.TABLE_WORK + FIXED_POINT_WORK * node.output.size
        return self.cost * super().work(node)
