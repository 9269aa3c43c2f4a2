"""From a table of blocks and a source of weights to a float graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.format import Builder
from litejit.graph import Graph, Shape, Tensor
from litejit.models.families import FAMILIES, HARD_SWISH, RELU, RELU6, Block, Plain, Universal
from litejit.models.names import Variant

CLASSES = 1000

_FUSED = {RELU: ops.Activation.RELU, RELU6: ops.Activation.RELU6}


class Slot(NamedTuple):
    """A layer that needs weights, under the names that timm gives it."""

    name: str
    norm: str | None  # the batch norm that follows it
    shape: Shape  # output channels, input channels per group, height, width


# Gives a layer's kernel, in `Slot.shape`, and its bias, with the batch norm folded into both.
WeightSource = Callable[[Slot], tuple[np.ndarray, np.ndarray]]


def assemble(variant: Variant, weights: WeightSource, *, centred: bool = False) -> Graph:
    """The float32 graph of a variant. `centred` pads equally on all sides, as PyTorch does, instead of as SAME."""
    return _Network(variant, weights, centred).graph()


def _multiple_of_eight(channels: float) -> int:
    """The nearest multiple of 8 that loses no more than a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


class _Network:
    def __init__(self, variant: Variant, weights: WeightSource, centred: bool) -> None:
        self.variant, self.family = variant, FAMILIES[variant.family]
        self.weights, self.centred = weights, centred
        self.builder = Builder()

    def graph(self) -> Graph:
        family, size = self.family, self.variant.size
        x = self.builder.input((1, size, size, 3), np.float32, name="image")
        stem = family.stem if self.variant.width < family.whole_stem_below else self.scaled(family.stem)
        x = self.convolve(x, Slot("conv_stem", "bn1", (stem, 3, 3, 3)), family.activation, stride=2)
        for i, stage in enumerate(family.stages):
            for j, block in enumerate(stage):
                x = self.block(x, f"blocks.{i}.{j}", block)
        x = self.head(x)
        kernel, bias = self.constants(Slot("classifier", None, (CLASSES, x.shape[-1])), (0, 1))
        logits = self.builder.apply(ops.FullyConnected(), x, kernel, bias, name="logits")
        return self.builder.graph([self.builder.apply(ops.Softmax(beta=1.0), logits, name="scores")])

    def scaled(self, channels: int) -> int:
        return _multiple_of_eight(channels * self.variant.width)

    def block(self, source: Tensor, name: str, block: Block | Universal | Plain) -> Tensor:
        if isinstance(block, Plain):
            shape = self.scaled(block.channels), source.shape[3], block.kernel, block.kernel
            slot = Slot(f"{name}.conv", f"{name}.bn1", shape)
            return self.convolve(source, slot, self.family.activation, block.stride)
        x = self.inverted(source, name, block) if isinstance(block, Block) else self.universal(source, name, block)
        if self.family.bottlenecks and block.stride == 1 and x.shape == source.shape:
            x = self.builder.apply(ops.Add(), source, x, name=f"{name}.add")
        return x

    def universal(self, x: Tensor, name: str, block: Universal) -> Tensor:
        def slot(part: str, *shape: int) -> Slot:
            return Slot(f"{name}.{part}.conv", f"{name}.{part}.bn", shape)

        narrow, activation = x.shape[3], self.family.activation
        wide = _multiple_of_eight(narrow * block.expansion)
        if side := block.first_kernel:
            x = self.convolve(x, slot("dw_start", narrow, 1, side, side), None, 1 if block.kernel else block.stride)
        x = self.convolve(x, slot("pw_exp", wide, narrow, 1, 1), activation)
        if side := block.kernel:
            x = self.convolve(x, slot("dw_mid", wide, 1, side, side), activation, block.stride)
        return self.convolve(x, slot("pw_proj", self.scaled(block.channels), wide, 1, 1), None)

    def inverted(self, x: Tensor, name: str, block: Block) -> Tensor:
        expanded = block.expansion != 1
        norms = (f"{name}.bn{i}" for i in (1, 2, 3))
        if expanded:
            wide = _multiple_of_eight(x.shape[3] * block.expansion)
            x = self.pointwise(x, f"{name}.conv_pw", next(norms), wide, block.activation)
        slot = Slot(f"{name}.conv_dw", next(norms), (x.shape[3], 1, block.kernel, block.kernel))
        x = self.convolve(x, slot, block.activation, block.stride)
        if block.excite:
            x = self.excite(x, f"{name}.se")
        projection = f"{name}.conv_pwl" if expanded else f"{name}.conv_pw"
        activation = None if self.family.bottlenecks else block.activation
        return self.pointwise(x, projection, next(norms), self.scaled(block.channels), activation)

    def excite(self, x: Tensor, name: str) -> Tensor:
        """x * relu6(g + 3) / 6, where g comes from x's mean through two small layers."""
        channels = x.shape[3]
        gate = self.pool(x, f"{name}.mean", keep_dims=True)
        gate = self.pointwise(gate, f"{name}.conv_reduce", None, _multiple_of_eight(channels / 4), RELU)
        gate = self.convolve(gate, Slot(f"{name}.conv_expand", None, (channels, gate.shape[3], 1, 1)), RELU6, shift=3)
        sixth = self.builder.constant(np.array(1 / 6, np.float32), name=f"{name}.sixth")
        gate = self.builder.apply(ops.Mul(), gate, sixth, name=f"{name}.gate")
        return self.builder.apply(ops.Mul(), x, gate, name=name)

    def head(self, x: Tensor) -> Tensor:
        family = self.family
        if family.hidden:
            name = f"blocks.{len(family.stages)}.0"
            x = self.pointwise(x, f"{name}.conv", f"{name}.bn1", self.scaled(family.features), family.activation)
            x = self.pool(x, "mean", keep_dims=True)
            return self.pointwise(x, "conv_head", family.hidden_norm, family.hidden, family.activation)
        if family.features:
            channels = max(family.features, self.scaled(family.features))
            x = self.pointwise(x, "conv_head", "bn2", channels, family.activation)
        return self.pool(x, "mean", keep_dims=False)

    def pool(self, x: Tensor, name: str, keep_dims: bool) -> Tensor:
        axes = self.builder.constant(np.array([1, 2], np.int32), name=f"{name}.axes")
        return self.builder.apply(ops.Mean(keep_dims=keep_dims), x, axes, name=name)

    def pointwise(self, x: Tensor, name: str, norm: str | None, channels: int, activation: str | None) -> Tensor:
        return self.convolve(x, Slot(name, norm, (channels, x.shape[3], 1, 1)), activation)

    def convolve(self, x: Tensor, slot: Slot, activation: str | None, stride: int = 1, shift: float = 0) -> Tensor:
        padding, margin = ops.Padding.SAME, slot.shape[2] // 2
        if self.centred and stride == 2 and x.shape[1] % 2 == 0:  # only here does SAME pad one side more
            margins = np.array([[0, 0], [margin, margin], [margin, margin], [0, 0]], np.int32)
            amounts = self.builder.constant(margins, name=f"{slot.name}.margins")
            x, padding = self.builder.apply(ops.Pad(), x, amounts, name=f"{slot.name}.pad"), ops.Padding.VALID
        depthwise = slot.shape[1] == 1
        op = (ops.DepthwiseConv2D if depthwise else ops.Conv2D)(
            padding=padding,
            stride_h=stride,
            stride_w=stride,
            fused_activation_function=_FUSED.get(activation or "", ops.Activation.NONE),
        )
        kernel, bias = self.constants(slot, (1, 2, 3, 0) if depthwise else (0, 2, 3, 1), shift)
        x = self.builder.apply(op, x, kernel, bias, name=slot.name)
        return self.builder.apply(ops.HardSwish(), x, name=f"{slot.name}.act") if activation == HARD_SWISH else x

    def constants(self, slot: Slot, axes: Shape, shift: float = 0) -> tuple[Tensor, Tensor]:
        kernel, bias = self.weights(slot)
        return (
            self.builder.constant(np.ascontiguousarray(kernel.transpose(axes), np.float32), name=f"{slot.name}.weight"),
            self.builder.constant((bias + shift).astype(np.float32), name=f"{slot.name}.bias"),
        )
