"""What the convolutions and FULLY_CONNECTED share: sums of inputs times weights, a bias, and an output stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape, Tensor
from litejit.ops import checks
from litejit.ops.base import (
    Arrays,
)
from litejit.ops.dtypes import BYTES, FLOAT32, FLOAT64, FLOATS, INDICES, INT8, INT16, INT32, INT64, REALS, UINT8
from litejit.ops.fixed_point import MAX_EXPONENT, Multiplier, check_multiplier, rescale, rescale_wide, split
from litejit.ops.fused import Fused
from litejit.ops.hybrid import quantize_rows
from litejit.ops.quantization import store

Finish = Callable[[np.ndarray, slice], np.ndarray]  # from the sums of some batch rows to their outputs


@dataclass(frozen=True)
class Weighted(Fused):
    """y = activation(rescale(sum of (x - zero point) * (w - zero point) + bias)). The weights are input 1."""

    types = REALS
    arity = (2, 3)
    bias_input: ClassVar[int] = 2
    channel_axis: ClassVar[int] = 0  # of the weights
    hybrid_versions: ClassVar[tuple[int, int]] = (1, 1)  # for a float input, with one weight scale and with several

    def output_shape(self, node: Node) -> Shape:
        raise NotImplementedError

    def apply(self, node: Node, x: np.ndarray, weights: np.ndarray, finish: Finish) -> np.ndarray:
        """Form the sums, in pieces of bounded size, and pass each through `finish`."""
        raise NotImplementedError

    def bias(self, node: Node) -> Tensor | None:
        return node.optional(self.bias_input)

    def channels(self, node: Node) -> int:
        return node.input(1).shape[self.channel_axis]

    def hybrid(self, node: Node) -> bool:
        """Whether quantized weights meet a float input, which is then quantized row by row."""
        return node.input(self.data_input).dtype in FLOATS and node.input(1).dtype not in FLOATS

    def asymmetric(self, node: Node) -> bool:
        """Whether a hybrid node gives its input a zero point."""
        return True

    def wide(self, node: Node) -> bool:
        """Whether the sums have 64 bits, and so go through `rescale_wide`."""
        bias = self.bias(node)
        return bias is not None and bias.dtype == INT64

    def multiplies_scales_in_float32(self, node: Node) -> bool:
        return node.input(1).dtype == UINT8

    def multipliers(self, node: Node) -> Multiplier:
        """From sums to steps of the output, for each output channel."""
        precision = FLOAT32 if self.multiplies_scales_in_float32(node) else FLOAT64
        products = np.multiply(node.input(1).quant.scales, node.input(self.data_input).quant.scale, dtype=precision)
        return split(np.broadcast_to(products.astype(FLOAT64) / float(node.output.quant.scale), self.channels(node)))

    def shapes(self, node: Node) -> list[Shape]:
        x, weights, bias = node.input(self.data_input), node.input(1), self.bias(node)
        checks.check_filled(x, weights)
        shape = self.output_shape(node)
        if bias is not None:
            if bias.size != self.channels(node):
                raise ValueError(f"bias {bias!r} must hold {self.channels(node)} values")
            checks.check_type(bias, FLOATS if x.dtype in FLOATS else INDICES if x.dtype == INT16 else [INT32])
        if x.dtype in FLOATS:
            checks.check_type(node.output, FLOATS)
            checks.check_type(weights, (*FLOATS, *BYTES))
            if self.hybrid(node):
                checks.check_channel_quantized(weights, self.channel_axis)
        else:
            self._check_quantized(node, x, weights)
        return [shape]

    def _check_quantized(self, node: Node, x: Tensor, weights: Tensor) -> None:
        checks.check_same_type(x, node.output)
        checks.check_type(weights, [UINT8 if x.dtype == UINT8 else INT8])
        checks.check_quantized(x, node.output)
        quant = checks.check_channel_quantized(weights, self.channel_axis)
        if quant.per_channel or x.dtype == INT16:
            checks.require(weights.dtype == INT8, f"uint8 weights {weights.name!r} must have a single scale")
            checks.check_symmetric(weights)
        largest = float(x.quant.scale) * float(quant.scales.max()) / float(node.output.quant.scale)
        # A factor of two short of what the rescale takes, which leaves room for the rounding in `multipliers`.
        check_multiplier(largest, 13 if self.wide(node) else MAX_EXPONENT - 1)

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, weights, bias = arrays[self.data_input], arrays[1], arrays[self.bias_input]
        bias = np.zeros(1, np.int8) if bias is None else bias.ravel()
        if self.hybrid(node):
            return self._compute_hybrid(node, x, weights, bias)
        if x.dtype == FLOAT32:
            return self.apply(node, x, weights, lambda sums, _: self.clamp(node, sums + bias))

        multipliers, bounds = self.multipliers(node), self.bounds(node)
        scale = rescale_wide if self.wide(node) else rescale
        exact = self._exact_type(node)
        return self.apply(
            node,
            x.astype(exact) - node.input(self.data_input).quant.zero_point,
            weights.astype(exact) - node.input(1).quant.zero_point,
            lambda sums, _: store(scale(sums.astype(INT64) + bias, *multipliers), node.output, bounds),
        )

    def _compute_hybrid(self, node: Node, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
        values, row_scales = quantize_rows(x, self.asymmetric(node))
        scales, exact = node.input(1).quant.scales, self._exact_type(node)

        def finish(sums: np.ndarray, rows: slice) -> np.ndarray:
            return self.clamp(node, sums.astype(FLOAT32) * (row_scales[rows] * scales) + bias)

        # Early converters labelled the signed bytes of hybrid weights as uint8.
        return self.apply(node, values.astype(exact), weights.view(INT8).astype(exact), finish)

    def _exact_type(self, node: Node) -> np.dtype:
        """The narrowest float in which BLAS forms this node's integer sums without rounding."""
        depth = node.input(1).size // self.channels(node)
        small = node.input(self.data_input).dtype != INT16 and depth * 255 * 255 <= 2**24
        return FLOAT32 if small else FLOAT64

    def version(self, node: Node) -> int:
        quant = node.input(1).quantization if node.input(self.data_input).dtype == FLOAT32 else None
        return max(super().version(node), self.hybrid_versions[quant.per_channel] if quant else 1)
