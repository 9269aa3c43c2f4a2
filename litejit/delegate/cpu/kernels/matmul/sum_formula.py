"""Epilogues whose sums first pass through a formula, for arithmetic other than plain float32 and 8-bit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit.codegen.dsl import Ptr, Vec
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.epilogue import Epilogue, PerPixel
from litejit.delegate.cpu.kernels.matmul.epilogue_plan import EpiloguePlan
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import RowLayout
from litejit.delegate.cpu.kernels.matmul.packed import PackedWeights
from litejit.delegate.cpu.steps import Address, Locator
from litejit.delegate.formulas.expression import Expression, Formula, Instruction
from litejit.graph import Node, Quantization
from litejit.graph.frozen import frozen

UNSCALED = Quantization.of(1)  # of temporary tensors that hold plain integers


class SumFormula(NamedTuple):
    """`formula` takes the sums, and then `length` parameters of 32 bits for each channel."""

    formula: Formula
    length: int
    # Gives where the sums start and then the parameters, each as one value or one for each row of the weights.
    parameters: Callable[[], Sequence[np.ndarray]]
    key: Hashable  # all that those depend on, besides the weights and the bias
    ranged: bool = False  # whether it also takes a scale and a zero point from the layer's `ranges`


@frozen
class _Then(Formula):
    """A formula of the first `count` values, whose result is the head of an expression of the others."""

    first: Formula
    count: int
    rest: Expression | None

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        head = self.first.apply(isa, constants, values[: self.count])
        return self.rest.apply(isa, constants, [head, *values[self.count :]]) if self.rest else head


class FormulaPlan(EpiloguePlan):
    """The formula takes the place of the bias and the clamp."""

    def __init__(
        self, sums: SumFormula, layer: Layer, post_ops: Sequence[Node], layout: RowLayout, context: Context
    ) -> None:
        super().__init__(layer, post_ops, layout, context)
        self._sums, self._fused_tensors = sums, len(self.tensors)
        self._own: tuple = (None,) * sums.length  # the formula's operands, as `Epilogue` describes them
        if layer.ranges and sums.ranged:
            self.tensors += (layer.ranges,)
            self._own += (PerPixel(8 if layer.ranges.shape[0] > layer.batch else 0),) * 2

    @property
    def cost(self) -> float:
        return super().cost + self._sums.formula.cost

    def describe(self, packed: PackedWeights) -> Epilogue:
        plain = super().describe(packed)
        operands = (*self._own, *plain.operands)
        formula = _Then(self._sums.formula, 1 + len(self._own), plain.expression)
        expression = Expression((Instruction(formula, tuple(range(1 + len(operands))), 0),), 1 + len(operands))
        return replace(plain, clamps=(False, False), expression=expression, operands=operands)

    def _arguments(self, output: Address, offset: int, at: Locator) -> list[Address]:
        target, constants, *rest = super()._arguments(output, offset, at)
        expression = rest.pop(0) if self._fused else constants  # with no fused nodes, the kernel ignores it
        tensors, own = rest[: self._fused_tensors], []
        if (ranges := self.layer.ranges) and self._sums.ranged:
            own = [at(ranges) + 8 * self._part(ranges, offset) + field for field in (0, 4)]
        return [target, constants, expression, *own, *tensors]

    @property
    def _key(self) -> Hashable:
        return super()._key, self._sums.key, len(self._own)

    def _table(self) -> np.ndarray:
        table = np.zeros((1 + len(self._own), self.layer.weights.rows), np.float32)
        for row, values in zip(table, self._sums.parameters(), strict=False):
            row.view(np.float32 if np.asarray(values).dtype.kind == "f" else np.int32)[:] = values
        return np.vstack([table, super()._table()[1:]])
