"""One step of the integer LSTM that TFLite calls 8x8_8: each product is rounded to int8 before it joins its gate.

It always has a layer normalization and a projection. It ignores peepholes and the input gate, as TFLite does.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import numpy as np

from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.checks import check_quantized, require
from litejit.ops.dtypes import FLOAT32, INT64
from litejit.ops.fixed_point import Multiplier, rescale, round_away, rounding_shift, saturate, split
from litejit.ops.lookup import c_function
from litejit.ops.quantization import centre
from litejit.ops.recurrent.base import NORM_EPSILON, clip
from litejit.ops.recurrent.integer import check_types, dot, next_cell, stored_limit
from litejit.ops.recurrent.parts import CELL, FORGET, OUTPUT, Gate, Parts

INTERMEDIATES = 12  # for each gate: its sum, the product with the input, and that with the last output
CELL_EXPONENT, GATE_EXPONENT = -15, -12  # the powers of two that are the scales of the cell and of a gate's input


@cache
def table(function: str, exponent: int) -> np.ndarray:
    """The logistic function or tanh with 15 fraction bits, truncated, for each int16 as an index."""
    x = np.arange(2**16).astype(np.int16).astype(FLOAT32) * np.float32(2.0**exponent)
    y = c_function("tanhf")(x) if function == "tanh" else 1 / (1 + c_function("expf")(-x))
    return saturate((y * 2**15).astype(INT64), 16)


@frozen
class ByteCell:
    tensors: Parts
    intermediates: tuple[Tensor, ...]
    cell_limit: int  # 0 for none, as is `projection_limit`
    projection_limit: int

    @classmethod
    def of(cls, node: Node, parts: Parts, cell_clip: float, projection_clip: float) -> ByteCell:
        check_types(node, parts)
        require(parts.projection and parts.gates[CELL].norm, "it needs a projection and a layer normalization")
        require(parts.cell_state.quant.scale == 2.0**CELL_EXPONENT, f"its cell must have the scale 2^{CELL_EXPONENT}")
        for tensor in node.intermediates[3 * FORGET :]:
            check_quantized(tensor)
            require(0 < tensor.quant.scale < np.inf, f"tensor {tensor.name!r} needs a positive and finite scale")
        cell_limit = stored_limit(cell_clip, 2.0**CELL_EXPONENT, 16) if cell_clip < 1 else 0
        return cls(parts, node.intermediates, cell_limit, stored_limit(projection_clip, node.output.quant.scale, 8))

    def step(self, arrays: Parts) -> tuple[np.ndarray, np.ndarray]:
        """The next output and cell."""
        forget, candidate, expose = (self._gate(index, arrays) for index in (FORGET, CELL, OUTPUT))
        cell = clip(next_cell(arrays.cell_state, forget, None, candidate, CELL_EXPONENT), self.cell_limit)
        hidden = rounding_shift(expose * table("tanh", CELL_EXPONENT)[cell], 15)
        sums = dot(hidden, arrays.projection) + (0 if arrays.projection_bias is None else arrays.projection_bias)
        zero = self.tensors.output_state.quant.zero_point
        return clip(saturate(rescale(sums, *self.projection_multiplier) + zero, 8), self.projection_limit), cell

    @property
    def projection_multiplier(self) -> Multiplier:
        weights, output = self.tensors.projection.quant, self.tensors.output_state.quant
        return split(np.float32(float(weights.scale) * 2.0**-15 / float(output.scale)))

    def terms(self, index: int) -> Iterator[tuple[Multiplier, int, Multiplier]]:
        """For each of a gate's two products: the multiplier to its int8, that one's zero point, and the next."""
        total, *products = (tensor.quant for tensor in self.intermediates[3 * index : 3 * index + 3])
        sources = self.tensors.x, self.tensors.output_state
        for source, weights, product in zip(sources, self.tensors.gates[index], products, strict=False):
            first = split(weights.quant.scale * source.quant.scale / product.scale)
            yield first, product.zero_point, split(product.scale / total.scale)

    def _gate(self, index: int, arrays: Parts) -> np.ndarray:
        sources, values, total = (self.tensors.x, self.tensors.output_state), arrays.gates[index], 0
        for side, (first, zero, second) in enumerate(self.terms(index)):
            sums = dot(centre((arrays.x, arrays.output_state)[side], sources[side]), values[side])
            total = total + rescale(saturate(rescale(sums, *first) + zero, 8) - zero, *second)
        normalized = _normalize(saturate(total, 16).astype(FLOAT32), *affine(self.tensors.gates[index], values))
        return table("tanh" if index == CELL else "logistic", GATE_EXPONENT)[normalized]


def affine(gate: Gate, values: Gate | None = None) -> tuple[np.ndarray, np.float32, np.ndarray]:
    """The normalization's gains, their scale and its real biases. Without `values`, they are constants."""
    gains, biases = (values.norm, values.bias) if values else (gate.norm.value, gate.bias.value)
    scale = gate.norm.quant.scale
    return gains.astype(FLOAT32), scale, biases.astype(FLOAT32) * (scale * np.float32(2**-10))


def _normalize(x: np.ndarray, gains: np.ndarray, scale: np.float32, biases: np.ndarray) -> np.ndarray:
    """The layer normalization, whose float32 sums run from left to right."""
    mean, square = (np.cumsum(terms, 1)[:, -1:] / np.float32(x.shape[1]) for terms in (x, x * x))
    variance = square - mean * mean
    normal = (x - mean) * (1 / np.sqrt(np.where(variance == 0, np.float32(NORM_EPSILON), variance)))
    real = normal * gains * scale + biases
    return round_away(saturate(np.nan_to_num(real * np.float32(2**-GATE_EXPONENT)), 16)).astype(INT64)
