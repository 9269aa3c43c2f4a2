"""The output stage of a layer, while planning: its parameters, its constants and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from litejit.codegen.dsl import f32, u8
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels import elementwise
from litejit.delegate.cpu.kernels.convolution.blocks import Packed
from litejit.delegate.cpu.kernels.convolution.finish import EXACT, FLOAT, Finish
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.layouts import Layout
from litejit.delegate.cpu.kernels.requantize_fma import prove
from litejit.delegate.cpu.steps import Address, Locator, constant
from litejit.delegate.cpu.storage import shift, zero_point
from litejit.graph import Node, Tensor
from litejit.graph.memo import remember

# A deep layer of few pixels spends too little of its time requantizing for a proof to pay.
FEW_PIXELS = 4
DEEP = 160

REQUANTIZING = 3  # instructions for each vector of 8-bit sums, which a tile's own cost already includes


def padding_value(tensor: Tensor, context: Context) -> int:
    """What stands for zero among the inputs of a dot instruction."""
    return 0 if tensor.dtype.kind == "f" else zero_point(tensor, context.isa.byte)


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
        self._rows = [tensor for tensor in self._operands if layer.is_parameter(tensor)]
        self.tensors = tuple(tensor for tensor in self._operands if tensor not in self._rows)
        self._proves = layer.quantized and context.isa.fma and (layer.pixels > FEW_PIXELS or layer.depth < DEEP)

        low, high = self._bounds = layer.node.op.bounds(layer.node)
        if layer.quantized:
            raised = shift(layer.node.output, u8)
            self._zero = zero_point(layer.node.output, u8)
            self._low, self._high = int(low) + raised, int(high) + raised
            self._clamps = self._low > 0, self._high < 255
            padding = padding_value(self.nodes[-1].output, context) & 255
            words = np.array([0x01010101 * self._low, 0x01010101 * self._high, 0x01010101 * padding, self._zero])
            self._constants = constant(words.astype(np.uint32))
        else:
            self._clamps = low > -np.inf, high < np.inf
            self._constants = constant(np.array([low, high, 0], np.float32))

    @property
    def cost(self) -> float:
        """Instructions for each vector of sums."""
        fused = self._fused.expression.cost if self._fused else 0
        return REQUANTIZING + fused / 4 if self.layer.quantized else sum(self._clamps) + fused + 1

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
        layer, node = self.layer, self.layer.node
        # Other nodes may read the same weights in other groups, or along another axis.
        form = node.op.channel_axis, layer.depth, layer.groups, self._context.isa, self._bounds, self._proves
        others = node.op.bias(node), layer.input.quantization, node.output.quantization
        return remember(node.input(1), (key, form, *others, *self._rows), pack)

    def parameters(self, weights: np.ndarray, channels: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The mode and the rows of each block, given the blocks' channels."""
        if self.layer.quantized:
            return self._requantization(weights.reshape(len(weights), -1), channels)
        bias = self.layer.bias()
        table = np.stack([bias, *(t.value.ravel() if t in self._rows else bias for t in self._operands)])
        return [(FLOAT, table[:, block]) for block in channels]

    def _requantization(self, weights: np.ndarray, channels: np.ndarray) -> list[tuple[int, np.ndarray]]:
        layer, isa = self.layer, self._context.isa
        total = weights.sum(1, dtype=np.int64)
        # Kernels multiply the stored inputs, zero point and all.
        start = layer.bias() - padding_value(layer.input, self._context) * total
        multiplier = layer.node.op.multipliers(layer.node)
        counts, proved = np.zeros_like(total), np.zeros((1, len(total)), np.int32)
        if self._proves:
            (lowest, highest), positive = isa.byte.limits, np.maximum(weights, 0).sum(1, dtype=np.int64)
            least = start + positive * lowest + (total - positive) * highest
            most = start + positive * highest + (total - positive) * lowest
            lines = prove(multiplier, least, most, self._zero, self._low, self._high)
            counts, proved = lines.count, np.vstack([lines.start, *lines.lines.view(np.int32)])

        # One channel with no lines sends its whole vector through the fixed-point form.
        exact = (counts[channels] == 0).reshape(len(channels), -1, isa.lanes).any(2)
        lanes = exact.repeat(isa.lanes, 1)
        needed = np.where(lanes, 0, counts[channels]).max(1)
        unchanged = np.array([0, *[1, 0] * needed.max()], np.float32).view(np.int32)[:, None, None]
        rows = np.where(lanes, unchanged, proved[: len(unchanged), channels])
        rows[0] += start[channels].astype(np.int32)
        rows = np.concatenate([rows, np.array(multiplier, np.int32)[:, channels]])
        flags = exact @ (EXACT << np.arange(exact.shape[1]))
        return [
            (count | flag, rows[:, block] if flag else rows[: 1 + 2 * count, block])
            for block, (count, flag) in enumerate(zip(needed.tolist(), flags.tolist(), strict=True))
        ]
