"""A layer together with the arithmetic that was chosen for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from litejit.codegen.isa import Dot
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpiloguePlan, RequantizingPlan
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import Plain, RowLayout
from litejit.delegate.cpu.kernels.matmul.packed import PackedWeights, Scales
from litejit.delegate.cpu.kernels.matmul.packing import Packing
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.sum_formula import FormulaPlan, SumFormula
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node


class LayerPlan(NamedTuple):
    layer: Layer
    post_ops: Sequence[Node]  # the elementwise nodes that are fused into the epilogue
    dot: Dot
    sums: SumFormula | None = None  # where the sums are neither plain floats nor requantized to 8 bits
    pack: Callable[[EpiloguePlan, Packing], PackedWeights] = EpiloguePlan.fold
    scales: Scales | None = None
    following: Sequence[Step] = ()  # those that make the node's output of the layer's

    def epilogue(self, layout: RowLayout, context: Context) -> EpiloguePlan:
        if self.sums:
            return FormulaPlan(self.sums, self.layer, self.post_ops, layout, context)
        return (RequantizingPlan if self.layer.is_8_bit else EpiloguePlan)(self.layer, self.post_ops, layout, context)

    def result(self, context: Context) -> Rows:
        """The tensor that it gives, after the fused nodes."""
        layer = self.layer
        tensor = self.post_ops[-1].output if self.post_ops else layer.output
        layout = Plain(context.stored(tensor), layer.channels, layer.width, pitch=context.pitch(tensor))
        return Rows(tensor, layout, layer.height)
