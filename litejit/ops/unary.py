"""The base of the elementwise operators of one input."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops import lookup
from litejit.ops.base import (
    Arrays,
    Elementwise,
)
from litejit.ops.checks import check_like_type, check_quantized
from litejit.ops.dtypes import BYTES, FLOATS, INT16, QUANTIZED, UINT8
from litejit.ops.quantization import centre, dequantize, store_rounded


@dataclass(frozen=True)
class Unary(Elementwise):
    """y = f(x) for each element. `compute` takes an array of any shape."""

    types = FLOATS

    def real(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def sampled(self, node: Node, x: np.ndarray) -> np.ndarray:
        """`real` to the last bit as TFLite computes it for its tables."""
        return self.real(x)

    def quantized(self, node: Node, x: np.ndarray) -> np.ndarray:
        """Stored values to stored values. Unless overridden, TFLite's sampling of the real function."""
        source, result = node.input(), node.output
        if source.dtype == INT16:
            samples = lookup.sample(partial(self.sampled, node), (source.quant.scale, 0), (result.quant.scale, 0))
            return lookup.interpolate(samples, centre(x, source))
        return store_rounded(self.sampled(node, dequantize(x, source)) * (np.float32(1) / result.quant.scale), result)

    def table(self, node: Node) -> np.ndarray:
        """The output for each value of an 8-bit input, indexed by the input's byte read as unsigned."""
        with np.errstate(all="ignore"):
            return self.quantized(node, np.arange(256, dtype=UINT8).view(node.input().dtype)).astype(node.output.dtype)

    def check_scales(self, node: Node) -> None:
        """Raise if the scales give integer parameters that are out of range."""

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_like_type(x, node.output)
        if x.dtype in QUANTIZED:
            check_quantized(x, node.output)
            self.check_scales(node)
        return [x.shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        if x.dtype in BYTES:
            return self.table(node)[x.view(UINT8)]
        return self.quantized(node, x) if x.dtype == INT16 else self.real(x)
