"""What the convolutions and the matrix products share: sums of inputs times weights, a bias, and an output stage."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from litejit.graph import Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops import checks
from litejit.ops.base import Arrays, Operator
from litejit.ops.dtypes import FLOAT32, FLOAT64, FLOATS, INDICES, INT8, INT16, INT32, INT64, REALS, UINT8, Types
from litejit.ops.fixed_point import Multiplier, rescale, rescale_int64, rounding_shift, split
from litejit.ops.fused import Fused
from litejit.ops.hybrid import as_read, is_symmetric, quantize_rows
from litejit.ops.quantization import ALL, Bounds, dequantize, store, store_rounded

Finish = Callable[[np.ndarray, Any], np.ndarray]  # from some sums, and their index in the output, to their outputs
WEIGHTS_AT_ONCE = 2**20  # that the reference widens to floats, where it can take a few output channels at a time


@frozen
class Product(Operator):
    """Each output is a sum of products of the data input and input 1, the weights."""

    # The type of the bias of an int16 node, which is also that of its sums. FLOAT32 stands for "not stated".
    quantized_bias_type = FLOAT32

    def weights_axis(self, node: Node) -> int:
        """The axis of the weights along which the output's channels run."""
        raise NotImplementedError

    def input_rows(self, node: Node) -> int:
        """The number of equal parts of the input that get a scale of their own when it is quantized."""
        raise NotImplementedError

    def bias(self, node: Node) -> Tensor | None:
        return None

    def channels(self, node: Node) -> int:
        return node.input(1).shape[self.weights_axis(node)]

    def hybrid(self, node: Node) -> bool:
        """Whether quantized weights meet a float input."""
        return node.input(self.data_input).dtype in FLOATS and node.input(1).dtype not in FLOATS

    def quantizes_input(self, node: Node) -> bool:
        """Whether it is hybrid and sums integers. Other hybrid nodes multiply by their dequantized weights.

        The input is quantized asymmetrically whatever the options say, which loses up to a bit less.
        """
        return self.hybrid(node) and is_symmetric(node.input(1))

    def wide(self, node: Node) -> bool:
        """Whether its sums go through `rescale_int64`, and not `rescale`."""
        bias = self.bias(node)
        return node.input(1).dtype == INT16 or (bias is not None and bias.dtype == INT64)

    def wraps(self, node: Node) -> bool:
        """Whether its integer sums have 32 bits. Those of an int16 node do only if its bias or its options say so."""
        if node.input(self.data_input).dtype != INT16:
            return True
        return not self.wide(node) and (self.bias(node) is not None or self.quantized_bias_type == INT32)

    def multiplies_scales_in_float32(self, node: Node) -> bool:
        return node.input(1).dtype == UINT8

    def multipliers(self, node: Node) -> Multiplier:
        """From sums to steps of the output, for each output channel."""
        precision = FLOAT32 if self.multiplies_scales_in_float32(node) else FLOAT64
        products = np.multiply(node.input(1).quant.scales, node.input(self.data_input).quant.scale, dtype=precision)
        return split(np.broadcast_to(products.astype(FLOAT64) / float(node.output.quant.scale), self.channels(node)))

    def check_weights(self, node: Node, static_types: Types) -> None:
        """`static_types` are those that the weights may have if the input is quantized and they have no blocks."""
        x, weights = node.input(self.data_input), node.input(1)
        if x.dtype in FLOATS and weights.dtype in FLOATS:
            return
        if weights.quantization and weights.quant.blocks:
            checks.check_dequantizable(weights)
        else:
            checks.check_type(weights, (*FLOATS, INT8, UINT8) if x.dtype in FLOATS else static_types)
            checks.check_channel_quantized(weights, self.weights_axis(node))
        if x.dtype not in FLOATS:
            checks.check_quantized(x, node.output)
            checks.check_symmetric(*(tensor for tensor in (x, node.output) if tensor.dtype == x.dtype == INT16))
            if weights.quant.per_channel and not weights.quant.blocks:
                checks.check_symmetric(weights)

    def requantize(self, node: Node, sums: np.ndarray, multiplier: Multiplier, bounds: Bounds | None) -> np.ndarray:
        """From int64 sums, bias included, to outputs."""
        scale = rescale_int64 if self.wide(node) else rescale if self.wraps(node) else _rescale_unwrapped
        return store(scale(sums, *multiplier), node.output, bounds)

    def exact_type(self, node: Node, depth: int) -> np.dtype:
        """The narrowest type in which sums of `depth` products need no rounding. BLAS has only the floats."""
        spans = (2**8 if tensor.dtype != INT16 else 2**16 for tensor in (node.input(self.data_input), node.input(1)))
        largest = depth * math.prod(spans)
        return FLOAT32 if largest <= 2**24 else FLOAT64 if largest <= 2**53 else INT64


def _rescale_unwrapped(sums: np.ndarray, mantissa: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    """`rescale`, with its two roundings also for the sums that 32 bits do not hold."""
    high = (sums * (mantissa >> 16) + ((sums * (mantissa & 0xFFFF) + 2**30) >> 16)) >> 15
    beyond = rounding_shift(high, np.maximum(-exponent, 0))  # which saturates if the exponent is positive
    return np.where(sums == sums.astype(INT32), rescale(sums, mantissa, exponent), beyond)


@frozen
class Weighted(Product, Fused):
    """y = activation(rescale(sum of (x - zero point) * (w - zero point) + bias))."""

    types = REALS
    arity = (2, 3)
    bias_input: ClassVar[int] = 2
    channel_axis: ClassVar[int] = 0  # of the weights
    hybrid_versions: ClassVar[tuple[int, int]] = (1, 1)  # for a float input, with one weight scale and with several
    packed_versions: ClassVar[dict[int, int]] = {}  # by the bits of the weights

    def output_shape(self, node: Node) -> Shape:
        raise NotImplementedError

    def apply(self, node: Node, x: np.ndarray, weights: np.ndarray, finish: Finish) -> np.ndarray:
        """Form the sums, in pieces of bounded size, and pass each through `finish`."""
        raise NotImplementedError

    def dense(self, node: Node) -> bool:
        """Whether every output channel reads every input channel, so that `apply` can take any of them alone."""
        return True

    def weights_axis(self, node: Node) -> int:
        return self.channel_axis

    def input_rows(self, node: Node) -> int:
        return node.output.shape[0]

    def bias(self, node: Node) -> Tensor | None:
        return node.optional(self.bias_input)

    def static_types(self, x: np.dtype) -> tuple[Types, Types]:
        """For a quantized input of this type, those that the weights and the output may have."""
        return (UINT8 if x == UINT8 else INT8,), (x,)

    def shapes(self, node: Node) -> list[Shape]:
        x, bias = node.input(self.data_input), self.bias(node)
        shape = self.output_shape(node)
        weight_types, output_types = self.static_types(x.dtype)
        if bias is not None:
            if bias.size != self.channels(node):
                raise ValueError(f"bias {bias!r} must hold {self.channels(node)} values")
            checks.check_type(bias, FLOATS if x.dtype in FLOATS else INDICES if x.dtype == INT16 else [INT32])
        checks.check_type(node.output, FLOATS if x.dtype in FLOATS else output_types)
        self.check_weights(node, weight_types)
        return [shape]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, weights, bias = arrays[self.data_input], arrays[1], arrays[self.bias_input]
        if not node.output.size:
            return np.empty(node.output.shape, node.output.dtype)
        channels, tensor = self.channels(node), node.input(1)
        bias = np.zeros(channels, INT8) if bias is None else bias.ravel()
        if self.quantizes_input(node):
            method = self._in_dynamic_range
        else:
            method = self._in_floats if x.dtype == FLOAT32 or tensor.quant.blocks else self._in_integers
        inputs, widen, finish = method(node, x, bias)

        step = max(1, WEIGHTS_AT_ONCE * channels // max(tensor.size, 1))
        bands = [slice(start, start + step) for start in range(0, channels, step)] if self.dense(node) else [ALL]
        parts = [self.apply(node, inputs, widen(weights[band], band), partial(finish, band)) for band in bands]
        return np.concatenate(parts, -1)

    # Each method gives the input as `apply` takes it, a function that makes the same of some channels' weights, and a
    # `Finish` whose first argument is those channels.

    def _in_floats(self, node: Node, x: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, Callable, Callable]:
        tensor = as_read(node.input(1)) if self.hybrid(node) else node.input(1)

        def widen(weights: np.ndarray, band: slice) -> np.ndarray:
            return weights if weights.dtype == FLOAT32 else dequantize(weights.view(tensor.dtype), tensor, band)

        if x.dtype == FLOAT32:
            return x, widen, lambda band, sums, _: self.clamp(node, sums + bias[band])

        # With blocks there is no one scale for the sums, so the bias counts steps of its own.
        source, bias_tensor = node.input(self.data_input), self.bias(node)
        real_bias = bias if bias_tensor is None else dequantize(bias.reshape(bias_tensor.shape), bias_tensor).ravel()

        def finish(band: slice, sums: np.ndarray, _: Any) -> np.ndarray:
            steps = (sums * source.quant.scale + real_bias[band]) / node.output.quant.scale
            return store_rounded(steps, node.output, self.bounds(node))

        return x.astype(FLOAT64) - source.quant.zero_point, widen, finish

    def _in_integers(self, node: Node, x: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, Callable, Callable]:
        (mantissas, exponents), bounds, exact = self.multipliers(node), self.bounds(node), self._exact_type(node)

        def finish(band: slice, sums: np.ndarray, _: Any) -> np.ndarray:
            multiplier = Multiplier(mantissas[band], exponents[band])
            return self.requantize(node, sums.astype(INT64) + bias[band], multiplier, bounds)

        input_zero, weights_zero = (node.input(position).quant.zero_point for position in (self.data_input, 1))
        return np.subtract(x, input_zero, dtype=exact), lambda w, _: np.subtract(w, weights_zero, dtype=exact), finish

    def _in_dynamic_range(self, node: Node, x: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, Callable, Callable]:
        rows, exact, (*pixels, channels) = self.input_rows(node), self._exact_type(node), node.output.shape
        values, row_scales = quantize_rows(x.reshape(rows, x.size // rows), asymmetric=True)
        input_scales = row_scales.repeat(math.prod(pixels) // rows).reshape(*pixels, 1)
        tensor = node.input(1)
        # Blocks have no one scale for a sum, so their weights are dequantized first.
        exact = FLOAT32 if tensor.quant.blocks else exact
        scales = np.broadcast_to(np.float32(1) if tensor.quant.blocks else tensor.quant.scales, channels)

        def widen(weights: np.ndarray, band: slice) -> np.ndarray:
            return dequantize(weights, tensor, band) if tensor.quant.blocks else weights.view(INT8).astype(exact)

        def finish(band: slice, sums: np.ndarray, place: Any) -> np.ndarray:
            return self.clamp(node, sums.astype(FLOAT32) * (input_scales[place] * scales[band]) + bias[band])

        return values.astype(exact).reshape(x.shape), widen, finish

    def _exact_type(self, node: Node) -> np.dtype:
        return self.exact_type(node, node.input(1).size // self.channels(node))

    def version(self, node: Node) -> int:
        weights = node.input(1)
        quant = weights.quantization if node.input(self.data_input).dtype == FLOAT32 else None
        hybrid = self.hybrid_versions[quant.per_channel] if quant else 1
        return max(super().version(node), hybrid, self.packed_versions.get(weights.bits or 0, 1))
