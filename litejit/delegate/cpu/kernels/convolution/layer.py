"""Every operator that multiplies by weights, as one kind of convolution."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from litejit import ops
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.sizes import ceil_div
from litejit.ops import Window


def single(size: int) -> Window:
    """The window that reads each position once."""
    return Window(size, 1, 1, 1, 0, size)


def by_image(rows: range, height: int) -> Iterator[tuple[int, range]]:
    """Rows that are counted through a batch, as each image's number and its own rows."""
    for image in range(rows.start // height, ceil_div(rows.stop, height)):
        yield image, range(max(rows.start - image * height, 0), min(rows.stop - image * height, height))


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    batch: int
    vertical: Window
    horizontal: Window
    depth: int  # channels of the input
    channels: int  # of the output
    groups: int = 1

    @classmethod
    def of(cls, node: Node) -> Layer:
        x, weights, channels = node.input(0), node.input(1), node.op.channels(node)
        if isinstance(node.op, ops.FullyConnected):
            depth = weights.shape[1]
            return cls(node, 1, single(x.size // depth), single(1), depth, channels)
        vertical, horizontal = node.op.windows(node)
        if vertical.size == vertical.kernel == vertical.output == 1 and not vertical.before:
            # One row is also one column. As rows, its length is an argument, and threads and bands can divide it.
            vertical, horizontal = horizontal, single(1)
        depth = x.shape[3]
        groups = depth if isinstance(node.op, ops.DepthwiseConv2D) else node.op.groups(node)
        return cls(node, x.shape[0], vertical, horizontal, depth, channels, groups)

    def stacked(self) -> Layer:
        """A pointwise layer's batch as one tall image, so that tiles and calls run across images."""
        return replace(self, batch=1, vertical=single(self.batch * self.vertical.size)) if self.pointwise else self

    def reading(self, x: Tensor) -> Layer:
        """This layer on another form of its input."""
        return replace(self, node=replace(self.node, inputs=(x, *self.node.inputs[1:])))

    @property
    def input(self) -> Tensor:
        return self.node.input(0)

    @property
    def group_depth(self) -> int:
        return self.depth // self.groups

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def quantized(self) -> bool:
        """Whether it takes the 8-bit output stage. Other integer layers take the float one, with a `Scaling`."""
        return is_8_bit(self.input)

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.depth == self.channels

    @property
    def pointwise(self) -> bool:
        return all(window == single(window.size) for window in (self.vertical, self.horizontal))

    @property
    def padded(self) -> bool:
        return self.vertical.padded or self.horizontal.padded

    @property
    def pixels(self) -> int:
        return self.batch * self.vertical.output * self.horizontal.output

    @property
    def macs(self) -> int:
        return self.pixels * self.node.input(1).size

    def is_parameter(self, tensor: Tensor) -> bool:
        """Whether an operand of the nodes after it can be packed with its weights, as one float for each channel."""
        by_channel = tensor.size == self.channels and tensor.shape[-1:] == (self.channels,)
        return not self.quantized and tensor.constant and tensor.dtype == np.float32 and by_channel

    def weights(self) -> np.ndarray:
        """[channels, height, width, depth / groups], as float32, or as int16 with the zero point taken off."""
        tensor = self.node.input(1)
        values = np.moveaxis(tensor.value, self.node.op.channel_axis, 0)
        values = values.reshape(self.channels, self.vertical.kernel, self.horizontal.kernel, -1)
        if self.quantized:
            return values.astype(np.int16, order="C") - np.int16(tensor.quant.zero_point)
        return np.ascontiguousarray(values, np.float32)

    def bias(self) -> np.ndarray:
        tensor, dtype = self.node.op.bias(self.node), np.int64 if self.quantized else np.float32
        return np.zeros(self.channels, dtype) if tensor is None else tensor.value.ravel().astype(dtype)
