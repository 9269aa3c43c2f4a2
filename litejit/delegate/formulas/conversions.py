"""QUANTIZE, DEQUANTIZE and CAST, each exactly as the reference rounds."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, f32, i32, maximum, minimum, type_of, u8
from litejit.codegen.isa import Isa
from litejit.delegate.formulas import maths
from litejit.delegate.formulas.expression import ExpressionBuilder, Formula, Value, Words
from litejit.delegate.formulas.real import working_type
from litejit.delegate.formulas.rescale import rescale
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Node, Tensor
from litejit.graph.frozen import frozen

OPERATORS = (ops.Quantize, ops.Dequantize, ops.Cast)


@frozen
class Quantize(Formula):
    type: Type

    cost = 22

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, len(values[0]))
        steps = minimum(maximum(words(1, f32), values[0] / words(0, f32)), words(2, f32))  # NaN gives the least
        return (maths.round_away(steps) + words(3, i32)).to(self.type)


@frozen
class Requantize(Formula):
    """Between integer types of which one has more than 8 bits; between bytes it is a table."""

    type: Type

    cost = 24

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, len(values[0]))
        source_zero, mantissa, exponent, least, most, zero = (words(place, i32) for place in range(6))
        return (rescale(isa, values[0].to(i32) - source_zero, mantissa, exponent).clamp(least, most) + zero).to(
            self.type
        )


@frozen
class Dequantize(Formula):
    cost = 4

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, len(values[0]))
        return (values[0].to(i32).to(f32) - words(0, f32)) * words(1, f32)


@frozen
class Cast(Formula):
    type: Type
    from_boolean: bool
    to_boolean: bool
    limits: tuple[float, float]  # of the result, which may have fewer bits than its type

    cost = 3

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        (x,) = values
        if self.from_boolean or self.to_boolean:
            return x.differs(0).to(u8).to(self.type)
        if self.type.floating or not x.type.floating:
            return x.to(self.type)
        least, most = self.limits
        y = maximum(x, least).to(self.type)
        return (x >= most).select(y.like(most), x.equals(x).select(y, 0))


def refusal(node: Node) -> str | None:
    source, result = node.input(), node.output
    if isinstance(node.op, ops.Quantize):
        if any(tensor.dtype == np.int32 and tensor.quant.zero_point for tensor in (source, result)):
            return "it has an int32 with a zero point"
        if result.quant.per_channel:
            return "its output is quantized by channel"
        if result.quant.scale < 2.0**-120:
            return "its scale is so small that denormal inputs count"
    elif result.bits and source.dtype.kind != "f":
        return f"it converts {source.dtype} to {result.type_name}"
    return None


def _stored(builder: ExpressionBuilder, tensor: Tensor) -> Value:
    """Its integers, in whichever type they already have."""
    return builder.values.get(tensor) or builder.read(tensor, working_type(tensor))


def build(builder: ExpressionBuilder, node: Node, byte: Type) -> Value:
    """`byte` is the type in which an 8-bit result is wanted."""
    source, result = node.input(), node.output
    if isinstance(node.op, ops.Quantize):
        type = byte if result.dtype.itemsize == 1 else type_of(result.dtype)
        zero, (least, most) = zero_point(result, type), np.subtract(result.limits, result.quant.zero_point)
        if source.dtype.kind != "f":
            value = _stored(builder, source)
            words = np.array([zero_point(source, value.type), *node.op.multiplier(node), least, most, zero], np.int32)
            return builder.add(Requantize(type), type, [value], words.tobytes())
        constants = np.array([result.quant.scale, least, most], np.float32).tobytes()
        return builder.add(Quantize(type), type, [builder.read(source, f32)], constants + np.int32(zero).tobytes())

    if source.dtype.kind == result.dtype.kind == "f":
        return builder.read(source, f32)
    if isinstance(node.op, ops.Dequantize):
        value = _stored(builder, source)
        line = np.array([zero_point(source, value.type), source.quant.scale], np.float32)
        return builder.add(Dequantize(), f32, [value], line.tobytes())

    held, type = (f32 if tensor.dtype.kind == "f" else type_of(tensor.dtype) for tensor in (source, result))
    cast = Cast(type, source.dtype == bool, result.dtype == bool, result.limits if result.bits else type.limits)
    return builder.add(cast, type, [builder.read(source, held)])
