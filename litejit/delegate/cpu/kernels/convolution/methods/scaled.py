"""Output stages whose sums first pass through a formula, for arithmetic other than plain float32 and 8-bit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from litejit.codegen.dsl import Ptr, Vec
from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution.blocks import Packed
from litejit.delegate.cpu.kernels.convolution.finish import Finish, PerPixel
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.layouts import Layout
from litejit.delegate.cpu.kernels.convolution.output import Output
from litejit.delegate.cpu.kernels.elementwise.expression import Expression, Formula, Stage
from litejit.delegate.cpu.steps import Address, Locator, constant
from litejit.graph import Node, Quantization, Tensor

WHOLE = Quantization.of(1)  # of temporary tensors that hold plain integers
_UNUSED = constant(np.zeros(1, np.int32))


class IntegerLayer(Layer):
    """A layer that sums integers, and leaves it to a `Scaling` to make values of them."""

    @property
    def quantized(self) -> bool:
        return False


class Operand(NamedTuple):
    """A tensor that a formula reads: one like the output, or else with `floats` values for each of its rows."""

    tensor: Tensor
    floats: int = 0


@dataclass(frozen=True)
class Scaling:
    """The formula takes the sums, then `count` rows with a 32-bit value for each channel, then its operand's values."""

    formula: Formula
    count: int
    # From each channel's weights, the row where the sums start and then the formula's rows.
    rows: Callable[[np.ndarray], Sequence[np.ndarray]]
    operand: Operand | None = None

    def output(self, layer: Layer, tail: Sequence[Node], layout: Layout, context: Context) -> Output:
        return _ScaledOutput(self, layer, tail, layout, context)


@dataclass(frozen=True)
class _Then(Formula):
    """A formula of the first `count` values, whose result is the head of an expression of the others."""

    first: Formula
    count: int
    rest: Expression | None

    def apply(self, isa: Isa, constants: Ptr, values: Sequence[Vec]) -> Vec:
        head = self.first.apply(isa, constants, values[: self.count])
        return self.rest.apply(isa, constants, [head, *values[self.count :]]) if self.rest else head


class _ScaledOutput(Output):
    def __init__(self, scaling: Scaling, layer: Layer, tail: Sequence[Node], layout: Layout, context: Context) -> None:
        super().__init__(layer, tail, layout, context)
        self._scaling, self._of_tail = scaling, self.tensors
        self._kinds: tuple = (None,) * scaling.count
        if operand := scaling.operand:
            self.tensors += (operand.tensor,)
            each_pixel = operand.tensor.shape[0] > layer.batch
            by_row = (PerPixel(4 * operand.floats * each_pixel),) * operand.floats
            self._kinds += by_row or (context.stored(operand.tensor),)

    @property
    def cost(self) -> float:
        return super().cost + self._scaling.formula.cost

    def finish(self, packed: Packed) -> Finish:
        tail = super().finish(packed)
        operands = (*self._kinds, *tail.operands)
        formula = _Then(self._scaling.formula, 1 + len(self._kinds), tail.expression)
        expression = Expression((Stage(formula, tuple(range(1 + len(operands))), 0),), 1 + len(operands))
        return replace(tail, clamps=(False, False), expression=expression, operands=operands)

    def arguments(self, output: Address, offset: int, at: Locator) -> list[Address]:
        target, constants, *rest = super().arguments(output, offset, at)
        expression = rest.pop(0) if len(self.nodes) > 1 else _UNUSED
        tensors, own = rest[: len(self._of_tail)], rest[len(self._of_tail) :]
        if (operand := self._scaling.operand) and operand.floats:
            row = offset * operand.tensor.shape[0] // self.nodes[-1].output.size
            own = [at(operand.tensor) + 4 * (row * operand.floats + number) for number in range(operand.floats)]
        return [target, constants, expression, *own, *tensors]

    def remembered(self, key: object, pack: Callable[[], Packed]) -> Packed:
        return super().remembered((key, self._scaling.formula, self.layout.type), pack)

    def parameters(self, weights: np.ndarray, channels: np.ndarray) -> list[tuple[int, np.ndarray]]:
        table = np.zeros((1 + len(self._kinds), self.layer.channels), np.float32)
        for row, values in zip(table, self._scaling.rows(weights.reshape(len(weights), -1)), strict=False):
            row.view(np.float32 if np.asarray(values).dtype.kind == "f" else np.int32)[:] = values
        blocks = zip(super().parameters(weights, channels), channels, strict=True)
        return [(mode, np.vstack([table[:, block], rows[1:]])) for (mode, rows), block in blocks]
