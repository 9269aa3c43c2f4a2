"""From a layer's sums to its values: the bias, the rescale and the fused activation.

The reference rescales a sum a by a mantissa m and a right shift s in two steps, each rounded:

    h = (a * m + 2^30) >> 31,    y = (h + 2^(s - 1) - (h < 0)) >> s.

Floors of floors are one floor, so y = (a * m + 2^30 + 2^(30 + s) - (h < 0) * 2^31) >> (31 + s). For s >= 1 that is one
widening multiply-add and a shift of its upper word. h < 0 may be read as a < 0: they differ only where h = 0, and y is
then 0 either way. The term can go if the activation clamps away all negative results.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, f32, i32, i64, type_of
from litejit.codegen.isa.ptx import PTX, multiply_wide, saturate
from litejit.delegate.common.buffers import Address, constant
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.rescale import rescale
from litejit.graph import Node, Tensor
from litejit.ops.convolution import Transposed
from litejit.ops.dtypes import BYTES, FLOAT32, FLOATS
from litejit.ops.weighted import Product

# The constants are 16 bytes of what the padding holds, four words, and then arrays with an element for each channel.
_ZERO, _LOW, _HIGH, _WEIGHTS_ZERO, _ARRAYS = range(16, 33, 4)


def refusal(node: Node[Product]) -> str | None:
    """What holds for every layer."""
    x, weights, bias = node.input(node.op.data_input), node.input(1), node.op.bias(node)
    if x.dtype not in (FLOAT32, *BYTES):
        return f"it works on {x.type_name}"
    if node.output.dtype != x.dtype or len(node.outputs) > 1:
        return "its output is not one tensor of its input's type"
    if node.op.hybrid(node) or (weights.quantization and weights.quant.blocks):
        return "it has dynamic-range or blockwise weights"
    if bias and not bias.constant:
        return "its bias is known only at run time"
    padded = isinstance(node.op, ops.Convolution) and any(window.padded for window in node.op.windows(node))
    if x.dtype in FLOATS and (padded or isinstance(node.op, Transposed)):
        finite = weights.constant and np.isfinite(weights.value).all()
        return None if finite else "its padding would meet weights that may not be finite"
    return None


def zero_of(tensor: Tensor) -> int:
    return 0 if tensor.dtype in FLOATS else tensor.quant.zero_point


@dataclass(frozen=True)
class OutputStage:
    type: Type
    channels: int  # with the spare ones
    bounds: tuple[float, float] = f32.limits  # of floats
    clamps: bool = False  # bytes, to less than their type's range
    one_product: bool = False  # every shift is at least 1
    rectified: bool = False

    @classmethod
    def of(
        cls, node: Node[Product], weight_sums: np.ndarray, weights_zero: int, groups: int, width: int
    ) -> tuple[OutputStage, Address]:
        """With its constants, in which each of the `groups` of channels is padded to `width`.

        `weight_sums` are those of each channel's weights less their zero point, as far as they are known.
        """
        op, x, y, channels = node.op, node.input(node.op.data_input), node.output, node.op.channels(node)

        def spread(values: np.ndarray, dtype: type) -> bytes:
            values = np.broadcast_to(values, channels).reshape(groups, -1)
            return np.pad(values, ((0, 0), (0, width - values.shape[1])), "edge").astype(dtype).tobytes()

        bias = tensor.value.ravel() if (tensor := op.bias(node)) else np.zeros(1, np.int32)
        low, high = op.bounds(node) if isinstance(op, ops.Fused) else type_of(y.dtype).limits
        if y.dtype in FLOATS:
            content = bytes(_ARRAYS) + spread(bias, np.float32)
            return cls(f32, groups * width, (low, high)), constant(np.frombuffer(content, np.uint8))

        mantissas, exponents = op.multipliers(node)
        shifts = np.where(mantissas == 0, 1, -exponents)
        type, one_product = type_of(y.dtype), bool(shifts.min() >= 1)
        parts = [
            np.full(16, zero_of(x), x.dtype).tobytes(),
            np.array([zero_of(y), low, high, weights_zero], np.int32).tobytes(),
            spread(bias - zero_of(x) * weight_sums, np.int32),  # which wraps, as the sums do
            spread(mantissas, np.int32),
            spread(shifts - 1 if one_product else exponents, np.int32),
            spread(2**30 + (1 << 30 + shifts), np.int64) if one_product else b"",
        ]
        clamps, rectified = (low, high) != type.limits, one_product and low >= zero_of(y)
        stage = cls(type, groups * width, f32.limits, clamps, one_product, rectified)
        return stage, constant(np.frombuffer(b"".join(parts), np.uint8))

    @property
    def cost(self) -> float:
        """Instructions for a value, roughly."""
        return 2 if self.type is f32 else 5 if self.rectified else 8 if self.one_product else 20

    def bias(self, constants: Ptr, channel: Vec, lanes: int) -> Vec:
        """What the sums of these channels start from."""
        return (constants + _ARRAYS + channel * 4).load(f32 if self.type is f32 else i32, lanes)

    @staticmethod
    def padding(constants: Ptr) -> Ptr:
        """16 bytes of inputs that add nothing to a sum."""
        return constants

    @staticmethod
    def weights_zero(constants: Ptr) -> Vec:
        return (constants + _WEIGHTS_ZERO).load(i32)


class Channels:
    """The output stage of a few neighbouring channels, with their constants in registers."""

    def __init__(self, stage: OutputStage, constants: Ptr, channel: Vec, lanes: int) -> None:
        self._stage = stage
        if stage.type is not f32:
            arrays = [constants + _ARRAYS + 4 * stage.channels * number for number in (1, 2, 3)]
            self._zero, self._low, self._high = ((constants + at).load(i32) for at in (_ZERO, _LOW, _HIGH))
            self._mantissa, self._shift = ((array + channel * 4).load(i32, lanes) for array in arrays[:2])
            self._addend = (arrays[2] + channel * 8).load(i64, lanes) if stage.one_product else None

    def finish(self, sums: Vec) -> Vec:
        stage = self._stage
        if stage.type is f32:
            return maths.clamp(sums, *stage.bounds)
        if self._addend is None:
            y = rescale(PTX, sums, self._mantissa, self._shift).clamp(-256, 256)  # so that the zero point fits
        else:
            addend = self._addend if stage.rectified else self._addend + (sums & -(2**31)).to(i64)
            y = ((multiply_wide(sums, self._mantissa) + addend) >> 32).to(i32) >> self._shift
        y += self._zero
        return saturate(y.clamp(self._low, self._high) if stage.clamps else y, stage.type)
