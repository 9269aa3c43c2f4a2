"""The output stage of a layer, while planning: its parameters, its constants and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from litejit.delegate.context import Context, constant, remember, shift
from litejit.delegate.dsl import Type, f32, u8
from litejit.delegate.kernels import elementwise
from litejit.delegate.kernels.convolution.blocks import Packed
from litejit.delegate.kernels.convolution.finish import Finish, Mode
from litejit.delegate.kernels.convolution.layer import Layer
from litejit.delegate.kernels.convolution.layouts import Layout
from litejit.delegate.lines import MOST_LINES, prove
from litejit.delegate.plan import Address, Locator
from litejit.graph import Node, Tensor

FEW_PIXELS = 4  # up to here, requantizing takes too little time for a proof to pay


def padding_value(tensor: Tensor, context: Context) -> int:
    """What stands for zero among the inputs of a dot instruction."""
    return 0 if tensor.dtype.kind == "f" else tensor.quant.zero_point + shift(tensor, context.isa.byte)


def is_channel_constant(tensor: Tensor, channels: int) -> bool:
    return (
        tensor.constant and tensor.dtype == np.float32 and tensor.size == channels and tensor.shape[-1:] == (channels,)
    )


class Output:
    """A layer's result, put through the elementwise nodes `tail` and stored in `layout`."""

    def __init__(self, layer: Layer, tail: Sequence[Node], layout: Layout, context: Context) -> None:
        self.layer, self.layout, self._context = layer, layout, context
        self.nodes = (layer.node, *tail)
        self._result = u8 if layer.quantized and layout.type.size > 1 else layout.type
        self._fused = None
        if tail:
            sums, result = (u8, self._result) if layer.quantized else (f32, f32)
            self._fused = elementwise.fuse(tail, context, layer.node.output, sums, result)
        self._operands = self._fused.operands if self._fused else ()
        self._rows = [tensor for tensor in self._operands if self._is_row(tensor)]
        self.tensors = tuple(tensor for tensor in self._operands if tensor not in self._rows)
        self._proves = layer.quantized and context.isa.fma and layer.pixels > FEW_PIXELS

        low, high = self._bounds = layer.node.op.bounds(layer.node)
        if layer.quantized:
            raised = shift(layer.node.output, u8)
            self._zero = layer.node.output.quant.zero_point + raised
            self._low, self._high = int(low) + raised, int(high) + raised
            self._clamps = self._low > 0, self._high < 255
            padding = padding_value(self.nodes[-1].output, context) & 255
            words = np.array([0x01010101 * self._low, 0x01010101 * self._high, 0x01010101 * padding, self._zero])
            self._constants = constant(words.astype(np.uint32))
        else:
            self._clamps = low > -np.inf, high < np.inf
            self._constants = constant(np.array([low, high, 0], np.float32))

    def _is_row(self, tensor: Tensor) -> bool:
        return not self.layer.quantized and is_channel_constant(tensor, self.layer.channels)

    @property
    def cost(self) -> float:
        """Instructions for each vector of sums."""
        fused = self._fused.expression.cost if self._fused else 0
        return 3 + fused / 4 if self.layer.quantized else sum(self._clamps) + fused + 1

    def finish(self, packed: Packed) -> Finish:
        operands = tuple(None if t in self._rows else self._context.stored(t) for t in self._operands)
        expression = self._fused.expression if self._fused else None
        return Finish(self.layout, packed.modes, self._clamps, self._result, expression, operands)

    def arguments(self, output: Address, offset: int, at: Locator) -> list[Address]:
        """For a call that writes from `offset` elements into `output` on."""
        fused = [self._fused.constants] if self._fused else []
        tensors = [at(tensor) + offset * tensor.dtype.itemsize for tensor in self.tensors]
        return [output + offset * self.layout.type.size, self._constants, *fused, *tensors]

    def remembered(self, key: Hashable, pack: Callable[[], Packed]) -> Packed:
        """`pack()`, or what it gave for these weights, scales and `key` at another shape."""
        node = self.layer.node
        others = node.optional(node.op.bias_input), self.layer.input.quantization, node.output.quantization
        return remember(node.input(1), (key, self._context.isa, self._bounds, *others, *self._rows, self._proves), pack)

    def parameters(self, weights: np.ndarray, channels: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The mode and the rows of each block, given the blocks' channels."""
        if self.layer.quantized:
            modes, rows = self._requantization(weights.reshape(len(weights), -1))
            chosen = [Mode(mode) for mode in modes[channels].max(1)]
            return [(mode, rows[mode][:, block]) for mode, block in zip(chosen, channels, strict=True)]
        bias = self.layer.bias()
        table = np.stack([bias, *(t.value.ravel() if t in self._rows else bias for t in self._operands)])
        return [(Mode.FLOAT, table[:, block]) for block in channels]

    def _requantization(self, weights: np.ndarray) -> tuple[np.ndarray, dict[Mode, np.ndarray]]:
        """Each channel's cheapest mode, and the rows that each mode takes."""
        layer, byte = self.layer, self._context.isa.byte
        bias, total = layer.bias(), weights.sum(1, dtype=np.int64)
        zero = padding_value(layer.input, self._context)
        start = bias - zero * total  # kernels multiply the stored inputs, zero point and all
        multiplier = layer.node.op.multipliers(layer.node)
        rows = {Mode.EXACT: np.stack([start, *multiplier]).astype(np.int32)}
        if not self._proves:
            return np.full(len(bias), Mode.EXACT), rows

        positive = np.maximum(weights, 0).sum(1, dtype=np.int64)
        lowest, highest = _limits(byte)
        least = start + positive * lowest + (total - positive) * highest
        most = start + positive * highest + (total - positive) * lowest
        lines = prove(multiplier, least, most, self._zero, self._low, self._high)
        table = np.vstack([(start + lines.start).astype(np.int32), *lines.lines.view(np.int32)])
        rows |= {Mode(count): table[: 1 + 2 * count] for count in range(1, MOST_LINES + 1)}
        return np.where(lines.count, lines.count, Mode.EXACT), rows


def _limits(type: Type) -> tuple[int, int]:
    limits = np.iinfo(type.dtype)
    return int(limits.min), int(limits.max)
