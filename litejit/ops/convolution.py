"""CONV_2D, DEPTHWISE_CONV_2D and TRANSPOSE_CONV. Images are [batch, height, width, channels]."""

from __future__ import annotations

import math
from dataclasses import field
from itertools import product

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import BAND, NUMPY_CALL, AxisMap, elements, operator, same_axes
from litejit.ops.checks import check_filled, check_fit, check_rank, check_symmetric, integers, require
from litejit.ops.dtypes import FLOAT32, FLOATS, INT8, INT16, QUANTIZED
from litejit.ops.fitting import Fit, open_axes
from litejit.ops.weighted import Finish, Weighted
from litejit.ops.windows import Padding, Window, reads_past_end, window_masks


def _taps(node: Node) -> int:
    return node.input(1).shape[1] * node.input(1).shape[2]


@frozen
class Convolution(Weighted):
    """A window slides over the image; padded positions add nothing."""

    ignores_other_activations = True
    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1
    dilation_h_factor: int = 1
    dilation_w_factor: int = 1

    def windows(self, node: Node) -> tuple[Window, Window]:
        image, kernel = node.input(0).shape, node.input(1).shape
        return (
            Window.of(image[1], kernel[1], self.stride_h, self.dilation_h_factor, self.padding, may_be_empty=True),
            Window.of(image[2], kernel[2], self.stride_w, self.dilation_w_factor, self.padding, may_be_empty=True),
        )

    def quantizes_pixels(self, node: Node) -> bool:
        """Whether each pixel of the input gets its own scale, as a row of a dense layer does, and not each image."""
        pointwise = all(w.kernel == w.stride == 1 and not w.padded for w in self.windows(node))
        return pointwise and self.quantizes_input(node) and self.dense(node)

    def tap(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """What one tap adds to the sums of some pixels."""
        raise NotImplementedError

    def output_shape(self, node: Node) -> Shape:
        x, weights = node.input(0), node.input(1)
        check_rank(x, 4)
        check_rank(weights, 4)
        check_filled(weights)
        check_fit(x.shape[3], weights, x)
        if x.dtype == INT8 == weights.dtype:
            check_symmetric(weights)
        rows, columns = self.windows(node)
        return x.shape[0], rows.output, columns.output, self.channels(node)

    def apply(self, node: Node, x: np.ndarray, weights: np.ndarray, finish: Finish) -> np.ndarray:
        rows, columns = self.windows(node)
        y = np.empty((*node.output.shape[:3], weights.shape[self.channel_axis]), node.output.dtype)
        height = max(1, BAND // y[0, 0].size)
        column_taps = list(columns.taps())
        for image, top in product(range(len(x)), range(0, rows.output, height)):
            place = np.s_[image : image + 1, top : top + height]
            band = y[place]
            sums = np.zeros(band.shape, x.dtype)
            row_taps = rows.band(top, top + band.shape[1]).taps()
            for (i, to_rows, from_rows), (j, to_columns, from_columns) in product(row_taps, column_taps):
                sums[0, to_rows, to_columns] += self.tap(x[image, from_rows, from_columns], weights[:, i, j])
            band[...] = finish(sums, place)
        return y

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0])

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        """Values past the end also count if they set an image's scale, or share a tile of Winograd's method."""
        x, windows = node.input(), self.windows(node)
        if 3 in open_axes(x) or any(open_axes(other) for other in node.inputs[1:] if other):
            return None
        shape, floats = (x.shape[0], windows[0].output, windows[1].output, self.channels(node)), x.dtype in FLOATS
        tiled = floats and min(windows[0].kernel, windows[1].kernel) > 1 and self.dense(node)
        scaled = floats and self.quantizes_input(node) and not self.quantizes_pixels(node)
        if not (tiled or scaled or reads_past_end(windows, self.padding)):
            return Fit(shape)
        zero = 0 if floats else x.quant.zero_point
        return Fit(shape, window_masks(node, bucket, windows, self.padding, zero))

    def work(self, node: Node) -> int:
        pixels = node.output.size // self.channels(node)
        bands = node.output.shape[0] + node.output.size // BAND
        return elements((*node.inputs, node.output)) + pixels * node.input(1).size + bands * _taps(node) * NUMPY_CALL


@operator("CONV_2D")
class Conv2D(Convolution):
    """Weights are [output channels, height, width, input channels / groups]."""

    versions = {INT8: 3, INT16: 4}
    hybrid_versions = (2, 5)
    packed_versions = {4: 7}
    quantizes_to = QUANTIZED
    quantized_bias_type: np.dtype = field(default=FLOAT32, kw_only=True)

    def groups(self, node: Node) -> int:
        return node.input(0).shape[3] // node.input(1).shape[3]

    def dense(self, node: Node) -> bool:
        return self.groups(node) == 1

    def input_rows(self, node: Node) -> int:
        return math.prod(node.output.shape[: 3 if self.quantizes_pixels(node) else 1])

    def output_shape(self, node: Node) -> Shape:
        shape = super().output_shape(node)
        x, weights = node.input(0), node.input(1)
        check_fit(x.shape[3] % weights.shape[3] == 0 and shape[3] % self.groups(node) == 0, weights, x)
        return shape

    def tap(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        depth = weights.shape[1]
        groups = pixels.shape[2] // depth
        sums = pixels.reshape(-1, groups, depth).swapaxes(0, 1) @ weights.reshape(groups, -1, depth).swapaxes(1, 2)
        return sums.swapaxes(0, 1).reshape(*pixels.shape[:2], -1)

    def version(self, node: Node) -> int:
        grouped = node.input(0).shape[-1:] != node.input(1).shape[-1:]
        return 6 if grouped else super().version(node)


@operator("DEPTHWISE_CONV_2D")
class DepthwiseConv2D(Convolution):
    """Weights are [1, height, width, output channels]; output channel c reads input channel c // multiplier."""

    channel_axis = 3
    versions = {INT8: 3, INT16: 5}
    hybrid_versions = (4, 6)
    packed_versions = {4: 7}
    quantizes_to = QUANTIZED
    depth_multiplier: int = 1  # TFLite ignores this option; see `multiplier`

    def multiplier(self, node: Node) -> int:
        return self.channels(node) // node.input(0).shape[3]

    def dense(self, node: Node) -> bool:
        return False

    def quantizes_input(self, node: Node) -> bool:
        return False  # which would cost more than its few products

    def wide(self, node: Node) -> bool:
        return super().wide(node) or (node.input().dtype == INT16 and self.bias(node) is None)

    def output_shape(self, node: Node) -> Shape:
        shape = super().output_shape(node)
        x, weights = node.input(0), node.input(1)
        check_fit(weights.shape[0] == 1 and shape[3] % x.shape[3] == 0, weights, x)
        return shape

    def tap(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        multiplier = weights.size // pixels.shape[2]
        return (pixels if multiplier == 1 else pixels.repeat(multiplier, 2)) * weights

    def version(self, node: Node) -> int:
        dilated = (self.dilation_h_factor, self.dilation_w_factor) != (1, 1)
        return max(super().version(node), 2 if dilated else 1)


@frozen
class Transposed(Weighted):
    """The transpose of a convolution: each input pixel adds a scaled kernel into the output."""

    ignores_other_activations = True
    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1

    def image_size(self, node: Node) -> tuple[int, int]:
        """The height and width of the output."""
        raise NotImplementedError

    def quantizes_input(self, node: Node) -> bool:
        return False

    def windows(self, node: Node) -> tuple[Window, Window]:
        """Those of the forward convolution: `size` is this node's output, and `output` is its input."""
        image, kernel, (height, width) = node.input(self.data_input).shape, node.input(1).shape, self.image_size(node)
        return (
            Window.of(height, kernel[1], self.stride_h, 1, self.padding)._replace(output=image[1]),
            Window.of(width, kernel[2], self.stride_w, 1, self.padding)._replace(output=image[2]),
        )

    def output_shape(self, node: Node) -> Shape:
        x, weights = node.input(self.data_input), node.input(1)
        check_rank(x, 4)
        check_rank(weights, 4)
        check_filled(weights)
        require(x.shape[1] and x.shape[2], f"the images of {x!r} are empty")
        check_fit(x.shape[3] == weights.shape[3], weights, x)
        rows, columns = self.windows(node)
        return x.shape[0], rows.size, columns.size, self.channels(node)

    def apply(self, node: Node, x: np.ndarray, weights: np.ndarray, finish: Finish) -> np.ndarray:
        rows, columns = self.windows(node)
        y = np.empty((*node.output.shape[:3], len(weights)), node.output.dtype)
        for image in range(len(x)):
            sums = np.zeros((1, *y.shape[1:]), x.dtype)
            for (i, from_rows, to_rows), (j, from_columns, to_columns) in product(rows.taps(), columns.taps()):
                sums[0, to_rows, to_columns] += x[image, from_rows, from_columns] @ weights[:, i, j].T
            y[image] = finish(sums, slice(image, image + 1))
        return y

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0], self.data_input)

    def work(self, node: Node) -> int:
        x = node.input(self.data_input)
        products = x.size // x.shape[3] * node.input(1).size
        return elements((*node.inputs, node.output)) + products + x.shape[0] * _taps(node) * NUMPY_CALL


@operator("TRANSPOSE_CONV")
class TransposeConv(Transposed):
    """Takes the output's shape, weights as CONV_2D's, the input and a bias. The batch follows the input's."""

    arity = (3, 4)
    data_input = 2
    bias_input = 3
    parameters = (0,)
    versions = {INT8: 2, "fused_activation_function": 4}
    quantizes_to = QUANTIZED
    shape_inputs = (0,)
    quantized_bias_type: np.dtype = field(default=FLOAT32, kw_only=True)

    def image_size(self, node: Node) -> tuple[int, int]:
        _, height, width, channels = integers(node.input(0), 4)
        require(channels == self.channels(node), f"weights {node.input(1)!r} do not give {channels} channels")
        return height, width

    def version(self, node: Node) -> int:
        return max(super().version(node), 3 if self.bias(node) else 1)


@operator("Convolution2DTransposeBias")
class Convolution2DTransposeBias(Transposed):
    """MediaPipe's custom operator: it takes the input, weights and bias, and works out the output's size."""

    options_struct = ("padding", "stride_w", "stride_h")

    def image_size(self, node: Node) -> tuple[int, int]:
        def extent(size: int, kernel: int, stride: int) -> int:
            require(stride > 0, f"its stride is {stride}, but must be positive")
            trimmed = max(0, kernel - (size - 1) % stride - 1) if self.padding == Padding.SAME else 0
            return stride * (size - 1) + kernel - trimmed

        image, kernel = node.input(0).shape, node.input(1).shape
        return extent(image[1], kernel[1], self.stride_h), extent(image[2], kernel[2], self.stride_w)
