"""Half precision: `Gemm` on the CPU's 16-bit floats. Tensors, biases and output stages stay float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from litejit.codegen.dsl import Ptr, Vec, bf16, f16, f32
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.kernels import maths
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.lowering import Part
from litejit.delegate.cpu.kernels.convolution.methods.scaled import Scaling
from litejit.delegate.cpu.kernels.elementwise.expression import Formula
from litejit.graph import Node
from litejit.ops.quantization import Bounds


def pays(layer: Layer) -> bool:
    """An odd depth, which every depthwise layer has, would pair a weight of zero with an input that may be NaN."""
    return not layer.quantized and layer.group_depth % 2 == 0


class _BfloatLayer(Layer):
    def weights(self) -> np.ndarray:
        """The bits of the nearest bfloat16, with ties to even."""
        values = super().weights()
        bits = values.view(np.uint32)
        return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True)
class AddHalves(Formula):
    """Each lane holds two float16 sums, of the even and of the odd products."""

    bounds: Bounds

    cost = 5

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        sums, bias = values[0].view(f16), values[1]
        even, odd = (isa.convert(sums.shuffle(range(first, len(sums), 2)), f32) for first in (0, 1))
        return maths.clamp(even + odd + bias, *self.bounds)


def part(layer: Layer, tail: Sequence[Node], dot: Dot) -> Part:
    if dot.inputs is bf16:
        return Part(_BfloatLayer(*(getattr(layer, field.name) for field in fields(layer))), tail, dot)
    formula = AddHalves(layer.node.op.bounds(layer.node))
    return Part(layer, tail, dot, Scaling(formula, 1, lambda _: [np.zeros(1, np.int32), layer.bias()]).output)
