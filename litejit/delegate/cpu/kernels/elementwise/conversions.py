"""QUANTIZE, DEQUANTIZE and CAST, each exactly as the reference rounds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Ptr, Type, Vec, f32, i32, maximum, minimum, type_of, u8
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.kernels import maths
from litejit.delegate.cpu.kernels.elementwise.expression import Formula, Recipe, Value, Words
from litejit.delegate.cpu.kernels.elementwise.real import working_type
from litejit.delegate.cpu.storage import zero_point
from litejit.graph import Node

OPERATORS = (ops.Quantize, ops.Dequantize, ops.Cast)


@dataclass(frozen=True)
class Quantize(Formula):
    type: Type

    cost = 22

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, len(values[0]))
        steps = minimum(maximum(words(1, f32), values[0] / words(0, f32)), words(2, f32))  # NaN gives the least
        return (maths.round_away(steps) + words(3, i32)).to(self.type)


@dataclass(frozen=True)
class Dequantize(Formula):
    cost = 4

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        words = Words(constants, len(values[0]))
        return (values[0].to(i32).to(f32) - words(0, f32)) * words(1, f32)


@dataclass(frozen=True)
class Cast(Formula):
    type: Type
    from_boolean: bool
    to_boolean: bool

    cost = 3

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        (x,) = values
        if self.from_boolean or self.to_boolean:
            return x.differs(0).to(u8).to(self.type)
        if self.type.floating or not x.type.floating:
            return x.to(self.type)
        least, most = self.type.limits
        y = maximum(x, least).to(self.type)
        return (x >= most).select(y.like(most), x.equals(x).select(y, 0))


def refusal(node: Node) -> str | None:
    source, result = node.input(), node.output
    if isinstance(node.op, ops.Quantize):
        if source.dtype.kind != "f":
            return f"it requantizes {source.dtype} to {result.dtype}"
        if result.quant.scale < 2.0**-120:
            return "its scale is so small that denormal inputs count"
    return None


def build(recipe: Recipe, node: Node, byte: Type) -> Value:
    """`byte` is the type in which an 8-bit result is wanted."""
    source, result = node.input(), node.output
    if isinstance(node.op, ops.Quantize):
        type = byte if result.dtype.itemsize == 1 else type_of(result.dtype)
        zero, (least, most) = zero_point(result, type), type.limits
        constants = np.array([result.quant.scale, least - zero, most - zero], np.float32).tobytes()
        return recipe.add(Quantize(type), type, [recipe.read(source, f32)], constants + np.int32(zero).tobytes())

    if source.dtype.kind == result.dtype.kind == "f":
        return recipe.read(source, f32)
    if isinstance(node.op, ops.Dequantize):
        value = recipe.values.get(source) or recipe.read(source, working_type(source))
        line = np.array([zero_point(source, value.type), source.quant.scale], np.float32)
        return recipe.add(Dequantize(), f32, [value], line.tobytes())

    held, type = (f32 if tensor.dtype.kind == "f" else type_of(tensor.dtype) for tensor in (source, result))
    return recipe.add(Cast(type, source.dtype == bool, result.dtype == bool), type, [recipe.read(source, held)])
