"""CONV_3D and CONV_3D_TRANSPOSE, which are float only. Volumes are [batch, depth, height, width, channels]."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import ClassVar

import numpy as np

from litejit.graph import Node, Shape, Tensor
from litejit.graph.frozen import frozen
from litejit.ops.base import NUMPY_CALL, Arrays, AxisMap, operator, same_axes
from litejit.ops.checks import check_filled, check_fit, check_rank, check_type, integers, require
from litejit.ops.dtypes import FLOATS
from litejit.ops.fused import Fused
from litejit.ops.windows import Padding, Window


@frozen
class Volumetric(Fused):
    """The weights are input 1, and start with the window's depth, height and width. The last input is a bias."""

    types = FLOATS
    options_table = "Conv3DOptions"
    channel_axis: ClassVar[int]  # of the weights: the output's channels. The other of the last two is the input's
    padding: Padding = Padding.SAME
    stride_d: int = 1
    stride_h: int = 1
    stride_w: int = 1
    dilation_d_factor: int = 1
    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    def swept_size(self, node: Node) -> Shape:
        """The depth, height and width of the volume over which the window slides."""
        raise NotImplementedError

    def output_size(self, node: Node) -> Shape:
        raise NotImplementedError

    def accumulate(self, node: Node, x: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
        raise NotImplementedError

    def bias(self, node: Node) -> Tensor | None:
        return node.optional(self.arity[1] - 1)

    def windows(self, node: Node) -> tuple[Window, ...]:
        """For the depth, height and width. Those of a transposed convolution are the forward one's."""
        strides = self.stride_d, self.stride_h, self.stride_w
        dilations = self.dilation_d_factor, self.dilation_h_factor, self.dilation_w_factor
        return tuple(map(Window.of, self.swept_size(node), node.input(1).shape, strides, dilations, [self.padding] * 3))

    def taps(self, node: Node) -> Iterator[tuple[tuple, tuple, tuple]]:
        """For each tap: its index in the weights, the windows in which it meets the volume, and what it meets."""
        for along_axes in product(*(window.taps() for window in self.windows(node))):
            tap, placed, met = zip(*along_axes, strict=True)
            yield tap, (slice(None), *placed), (slice(None), *met)

    def shapes(self, node: Node) -> list[Shape]:
        x, weights, bias = node.input(self.data_input), node.input(1), self.bias(node)
        check_rank(x, 5)
        check_rank(weights, 5)
        check_filled(x, weights)
        for tensor in filter(None, (weights, bias, node.output)):
            check_type(tensor, FLOATS)
        check_fit(x.shape[4] == weights.shape[7 - self.channel_axis], weights, x)
        channels = weights.shape[self.channel_axis]
        require(bias is None or bias.size == channels, f"bias {bias!r} must hold {channels} values")
        return [(x.shape[0], *self.output_size(node), channels)]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        sums = np.zeros(node.output.shape, np.float32)
        self.accumulate(node, arrays[self.data_input], arrays[1], sums)
        return self.clamp(node, sums if arrays[-1] is None else sums + arrays[-1].ravel())

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0], self.data_input)

    def work(self, node: Node) -> int:
        weights, voxels = node.input(1), math.prod(window.output for window in self.windows(node))
        calls = math.prod(weights.shape[:3]) * NUMPY_CALL
        return node.output.size + node.output.shape[0] * voxels * weights.size + calls


@operator("CONV_3D")
class Conv3D(Volumetric):
    """Weights are [depth, height, width, input channels, output channels]."""

    arity = (2, 3)
    channel_axis = 4

    def swept_size(self, node: Node) -> Shape:
        return node.input().shape[1:4]

    def output_size(self, node: Node) -> Shape:
        return tuple(window.output for window in self.windows(node))

    def accumulate(self, node: Node, x: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
        for tap, placed, met in self.taps(node):
            sums[placed] += np.tensordot(x[met], weights[tap], 1)


@operator("CONV_3D_TRANSPOSE")
class Conv3DTranspose(Volumetric):
    """Takes the output's shape, weights [depth, height, width, output channels, input channels], the input and a bias.

    The batch follows the input's.
    """

    arity = (3, 4)
    data_input = 2
    channel_axis = 3
    parameters = (0,)
    shape_inputs = (0,)

    def swept_size(self, node: Node) -> Shape:
        return tuple(integers(node.input(0), 5)[1:4])

    def output_size(self, node: Node) -> Shape:
        x, shape = node.input(2), integers(node.input(0), 5)
        fits = tuple(window.output for window in self.windows(node)) == x.shape[1:4]
        require(fits and shape[4] == node.input(1).shape[3], f"it cannot make the shape {shape} from {x!r}")
        return self.swept_size(node)

    def accumulate(self, node: Node, x: np.ndarray, weights: np.ndarray, sums: np.ndarray) -> None:
        for tap, placed, met in self.taps(node):
            sums[met] += np.tensordot(x[placed], weights[tap].T, 1)
