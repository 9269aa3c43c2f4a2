"""A layer's epilogue while planning: its parameters for each channel, its constants, and the arguments of its calls."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from litejit.codegen.dsl import Type, f32, u8
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.epilogue import FIXED_POINT, FLOAT, Epilogue, PerValue
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layouts import RowLayout
from litejit.delegate.cpu.kernels.matmul.packed import PackedWeights
from litejit.delegate.cpu.kernels.matmul.packing import Packing, Parameters, fold
from litejit.delegate.cpu.kernels.matmul.rows import padding_value
from litejit.delegate.cpu.kernels.matmul.weights import Weights, identity
from litejit.delegate.cpu.steps import Address, Locator, Step, constant
from litejit.delegate.formulas import fusion
from litejit.delegate.formulas.requantize_fma import prove
from litejit.delegate.formulas.storage import shift, zero_point
from litejit.graph import Node, Tensor
from litejit.ops.fixed_point import Multiplier

# The search for FMAs takes time for each channel, which a layer that spends little of its own requantizing does not
# repay: one with a depth of `DEEP` and hardly any pixels, or one with a depth of `VERY_DEEP`.
HARDLY_ANY_PIXELS = 4
DEEP = 160
VERY_DEEP = 4096
MOST_SEARCHED = 2**14  # channels

REQUANTIZING = 3  # instructions for each vector of 8-bit sums, which a tile's own cost already includes

# A float function, such as LOGISTIC, is one chain of instructions, and a core looks too few ahead to overlap several.
LONG_EXPRESSION = 12
UNROLLED = 12  # vectors that pass through it together; tuned on a Zen 3, where it halves the time of a SiLU
UNROLLED_IN_REGISTERS = 4  # where the function's constants need registers too


class EpiloguePlan:
    """Float sums start from the bias, are clamped, pass through the nodes `post_ops`, and are stored in `layout`."""

    def __init__(self, layer: Layer, post_ops: Sequence[Node], layout: RowLayout, context: Context) -> None:
        self.layer, self.layout, self._context = layer, layout, context
        self.nodes = (layer.node, *post_ops)
        self.result = post_ops[-1].output if post_ops else layer.output
        self._fused = fusion.fuse(post_ops, context, layer.output, *self._types) if post_ops else None
        self._operands = self._fused.operands if self._fused else ()
        self._by_channel = [tensor for tensor in self._operands if layer.is_channel_constant(tensor)]
        self.tensors = tuple(tensor for tensor in self._operands if tensor not in self._by_channel)
        self._clamps, words = self._limits()
        self._constants = constant(words)
        self.extremes: Tensor | None = None

    @property
    def _types(self) -> tuple[Type, Type]:
        """Of the values that the fused nodes take, and of those that they give."""
        return f32, f32

    def _limits(self) -> tuple[tuple[bool, bool], np.ndarray]:
        """Whether each bound does anything, and the words that `epilogue.Constant` names."""
        low, high = self.layer.bounds
        return (low > -np.inf, high < np.inf), np.array([low, high, 0], np.float32)

    @property
    def cost(self) -> float:
        """Instructions for each vector of sums."""
        return sum(self._clamps) + (self._fused.expression.cost if self._fused else 0) + 1

    def describe(self, packed: PackedWeights) -> Epilogue:
        operands = tuple(None if t in self._by_channel else self._per_value(t) for t in self._operands)
        expression = self._fused.expression if self._fused else None
        most = UNROLLED_IN_REGISTERS if self._context.isa.load_store else UNROLLED
        unrolled = most if expression and expression.cost >= LONG_EXPRESSION else 1
        return Epilogue(self.layout, packed.modes, self._clamps, self._stored, expression, operands, unrolled)

    def _per_value(self, tensor: Tensor) -> PerValue:
        return PerValue(self._context.stored(tensor), self._context.pitch(tensor) or self.layout.channels)

    @property
    def _stored(self) -> Type:
        return self.layout.type

    def arguments(self, output: Address, offset: int, at: Locator) -> list[Address]:
        """For a call that writes from `offset` elements into `output` on, which is where a pixel starts."""
        arguments = self._arguments(output, offset, at)
        if extremes := self.extremes:
            arguments.append(at(extremes) + 8 * self._part(extremes, offset))
        return arguments

    def _part(self, pairs: Tensor, offset: int) -> int:
        """The row, of a tensor that has one for each equal part of the output, for an offset in the output."""
        return offset * pairs.shape[0] // (self.layer.pixels * self.layout.stride)

    def _arguments(self, output: Address, offset: int, at: Locator) -> list[Address]:
        pixel = offset // self.layout.stride
        fused = [self._fused.constants] if self._fused else []
        tensors = [
            at(tensor) + pixel * self._per_value(tensor).stride * tensor.dtype.itemsize for tensor in self.tensors
        ]
        return [output + offset * self.layout.type.size, self._constants, *fused, *tensors]

    def parameters(self, rows: np.ndarray) -> Parameters:
        """For blocks that take these rows of the weights."""
        table = self._table()
        return Parameters(np.full(len(rows), FLOAT), np.full(len(rows), len(table)), table[:, rows])

    def _table(self) -> np.ndarray:
        """The parameters for each row of the weights. An operand that is a tensor has some too, which nothing reads."""
        layer, bias = self.layer, self.layer.biases(np.float32)
        return np.stack([bias, *(layer.by_row(t.value) if t in self._by_channel else bias for t in self._operands)])

    @property
    def _key(self) -> Hashable:
        """All that the parameters depend on, besides the weights."""
        constants = self.layer.bias, *(t if t in self._by_channel else None for t in self._operands)
        return tuple(tensor and identity(tensor) for tensor in constants)

    def fold(self, packing: Packing, weights: Weights | None = None, scales: np.ndarray | None = None) -> PackedWeights:
        """The layer's constant weights, or another form of them, packed with these parameters once for all shapes."""
        layer, chosen = self.layer, weights or self.layer.weights

        def pack() -> PackedWeights:
            channels = packing.blocks()[0]
            firsts = np.arange(layer.matrices)[:, None, None] * layer.channels
            rows = np.where(channels < 0, -1, firsts + channels).reshape(-1, packing.width)
            return fold(packing, chosen, self.parameters(rows), rows, scales)

        return chosen.remember((packing, self._key), pack)


class RequantizingPlan(EpiloguePlan):
    """Sums of 8-bit values become bytes, by FMAs wherever those are proved equal to the reference."""

    def describe(self, packed: PackedWeights) -> Epilogue:
        return replace(super().describe(packed), narrowed=self._narrowed)

    @property
    def _narrowed(self) -> Type:
        """Fused nodes work on unsigned bytes, and most ISAs narrow only to those."""
        return self._stored if self._context.isa.narrow_to and not self._fused else u8

    @property
    def _types(self) -> tuple[Type, Type]:
        return u8, self._stored

    @property
    def _stored(self) -> Type:
        return u8 if self.layout.type.size > 1 else self.layout.type

    @property
    def _levels(self) -> tuple[int, int, int]:
        """The zero point and the bounds, as narrowed values."""
        (low, high), raised = self.layer.bounds, shift(self.layer.output, self._narrowed)
        return zero_point(self.layer.output, self._narrowed), int(low) + raised, int(high) + raised

    def _limits(self) -> tuple[tuple[bool, bool], np.ndarray]:
        (zero, low, high), padding = self._levels, padding_value(self.result, self._context)
        words = np.array([*(0x01010101 * (byte & 255) for byte in (low, high, padding)), zero]).astype(np.uint32)
        least, most = self._narrowed.limits
        return (low > least, high < most), words

    @property
    def cost(self) -> float:
        return REQUANTIZING + (self._fused.expression.cost / 4 if self._fused else 0)

    @property
    def _seeks_fmas(self) -> bool:
        layer = self.layer
        if not self._context.isa.fma or layer.weights.rows > MOST_SEARCHED:
            return False
        if layer.serves_any_rows:
            return layer.depth < VERY_DEEP
        return layer.pixels > HARDLY_ANY_PIXELS or layer.depth < DEEP

    @property
    def _key(self) -> Hashable:
        layer = self.layer
        scales = layer.input.quantization, layer.output.quantization
        return layer.bias, *scales, self._levels, self._context.isa, self._seeks_fmas

    def _fmas(self, multiplier: Multiplier, least: np.ndarray, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many each channel needs, and the rows of its start, slopes and addends."""
        chain = None
        if self.layer.serves_any_rows and not any(np.ptp(part) for part in multiplier):
            # One search over the sums of all channels often does for each.
            first = Multiplier(*(part[:1] for part in multiplier))
            chain = prove(first, least.min(keepdims=True), most.max(keepdims=True), *self._levels)
        if not (chain and chain.count.all()):
            chain = prove(multiplier, least, most, *self._levels)
        rows = np.vstack([chain.start, *chain.fmas.view(np.int32)])
        return np.broadcast_to(chain.count, len(least)), np.broadcast_to(rows, (len(rows), len(least)))

    def parameters(self, rows: np.ndarray) -> Parameters:
        layer, isa = self.layer, self._context.isa
        total, multiplier = layer.weights.sums(), layer.multipliers()
        # Kernels multiply the stored inputs, zero point and all.
        start = layer.biases(np.int64) - padding_value(layer.input, self._context) * total
        counts, proved = np.zeros(len(total), np.int8), np.zeros((1, len(total)), np.int32)
        if self._seeks_fmas:
            (lowest, highest), positive = isa.byte.limits, layer.weights.sums(lambda values: np.maximum(values, 0))
            least = start + positive * lowest + (total - positive) * highest
            most = start + positive * highest + (total - positive) * lowest
            counts, proved = self._fmas(multiplier, least, most)

        # One channel with no FMAs sends its whole vector through the fixed-point rescale.
        fixed = (counts[rows] == 0).reshape(len(rows), -1, isa.lanes).any(2)
        lanes = fixed.repeat(isa.lanes, 1)
        fmas = np.where(lanes, 0, counts[rows]).max(1).astype(np.int64)
        unchanged = np.array([0, *[1, 0] * fmas.max()], np.float32).view(np.int32)[:, None, None]
        table = np.where(lanes, unchanged, proved[: len(unchanged), rows])
        table[0] += start[rows].astype(np.int32)
        table = np.concatenate([table, np.array(multiplier, np.int32)[:, rows]])
        flags = fixed @ (FIXED_POINT << np.arange(fixed.shape[1]))
        return Parameters(fmas | flags, np.where(flags, len(table), 1 + 2 * fmas), table)


class EpilogueStep(Step):
    """A step whose kernel ends in an epilogue."""

    epilogue: EpiloguePlan
    _kernel: Any  # a dataclass with the field `epilogue`

    def find_extremes(self, images: int) -> Tensor | None:
        """No call may span two images."""
        plan, layer = self.epilogue, self.epilogue.layer
        whole = self.outputs[0].size == layer.pixels * layer.channels and images in (1, layer.batch)
        if whole and not self.extremes and plan.layout.type is f32 and plan.layout.group == 1:
            self.extremes = plan.extremes = Tensor(plan.result.name, f32.dtype, (images, 2))
            self.outputs += (self.extremes,)
            self._kernel = replace(self._kernel, epilogue=replace(self._kernel.epilogue, finds_extremes=True))
        return self.extremes if self.extremes and self.extremes.shape[0] == images else None
