"""LSTM's basic kernel, the step of the earliest converters.

It takes the input, the last output, one matrix and one bias for all gates, and the last cell. It gives the output,
the cell, the input joined to the last output, and the gates' sums. Last values that are variables are replaced.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.activations import Logistic
from litejit.ops.base import Arrays
from litejit.ops.checks import check_filled, check_quantized, check_rank, check_shape, check_type, require
from litejit.ops.dtypes import FLOAT32, INT16, INT32, INT64, UINT8
from litejit.ops.fixed_point import Multiplier, exact_log2, high_multiply, rescale, rounding_shift, saturate, split
from litejit.ops.quantization import centre
from litejit.ops.recurrent.integer import GATE_INTEGER_BITS, dot
from litejit.ops.transcendental import logistic16, tanh16

CELL_INTEGER_BITS = 4
CELL_SHIFT = CELL_INTEGER_BITS - GATE_INTEGER_BITS  # to the scale of a gate's sums
ZERO_POINT = 128  # of a uint8 input and output, whose scale is 2^-7 whatever the file says
_INTEGER_TYPES = (UINT8, UINT8, UINT8, INT32, INT16), (UINT8, INT16, UINT8, INT16)  # of the inputs and the outputs


def shapes(node: Node) -> list[Shape]:
    counts = len(node.inputs), len(node.outputs)
    require(counts == (5, 4), f"the basic kernel has 5 inputs and 4 outputs, not {counts[0]} and {counts[1]}")
    x, output, weights, bias, cell = inputs = [node.input(position) for position in range(5)]
    check_rank(x, 2)
    check_rank(output, 2)
    check_filled(x, output)
    batch, cells = x.shape[0], output.shape[1]
    joined, sums = (batch, x.shape[1] + cells), (batch, 4 * cells)
    for tensor, shape in (output, (batch, cells)), (weights, (4 * cells, joined[1])), (bias, sums[1:]):
        check_shape(tensor, shape)
    check_shape(cell, output.shape)
    for tensors, dtypes in zip((inputs, node.outputs), _INTEGER_TYPES, strict=True):
        for tensor, dtype in zip(tensors, dtypes, strict=True):
            check_type(tensor, [FLOAT32 if x.dtype == FLOAT32 else dtype])
    if x.dtype == UINT8:
        check_quantized(weights, node.outputs[1])
        require(bias.quant.scale >= 0, f"bias {bias!r} has a bad scale")
        exponent = CELL_INTEGER_BITS - 15
        require(exact_log2(node.outputs[1].quant.scale) == exponent, f"its cell must have the scale 2^{exponent}")
    return [output.shape, cell.shape, joined, sums]


def multiplier(node: Node) -> Multiplier:
    """From the integer products to the gates' sums."""
    return split(node.input(3).quant.scale * np.float32(2 ** (15 - GATE_INTEGER_BITS)))


def run(node: Node, arrays: Arrays) -> Sequence[np.ndarray]:
    x, output, weights, bias, cell = arrays
    joined = np.hstack([x, output])
    if x.dtype == FLOAT32:
        sums = joined @ weights.T + bias
        results = _float_step(sums, cell)
    else:
        products = dot(joined.astype(INT64) - ZERO_POINT, centre(weights, node.input(2))) + bias
        sums = saturate(rescale(products, *multiplier(node)), 16)
        results = _integer_step(sums, cell.astype(INT64))
    for position, result in zip((1, 4), results, strict=True):
        if node.input(position).variable:
            arrays[position][...] = result
    return *results, joined, sums


def _float_step(sums: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    admit, _, forget, expose = np.hsplit(Logistic().real(sums), 4)
    cell = admit * np.tanh(np.hsplit(sums, 4)[1]) + forget * cell
    return expose * np.tanh(cell), cell


def _integer_step(sums: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    admit, _, forget, expose = np.hsplit(logistic16(sums, GATE_INTEGER_BITS), 4)
    admitted = high_multiply(admit, tanh16(np.hsplit(sums, 4)[1], GATE_INTEGER_BITS), 15)
    cell = saturate(rounding_shift(admitted, CELL_INTEGER_BITS) + high_multiply(forget, cell, 15), 16)
    squashed = tanh16(saturate(cell << CELL_SHIFT, 16), GATE_INTEGER_BITS)
    return ZERO_POINT + saturate(rounding_shift(high_multiply(expose, squashed, 15), 8), 8), cell
