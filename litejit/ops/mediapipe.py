"""MediaPipe's MaxPoolingWithArgmax2D and MaxUnpooling2D.

They pass the place of each maximum within its window as a float: row * filter_width + column + 0.1.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import NUMPY_CALL, Arrays, AxisMap, Operator, Runner, operator
from litejit.ops.checks import check_filled, check_indices, check_rank, check_same_type, check_shape, require
from litejit.ops.dtypes import FLOAT32
from litejit.ops.fused import Activation
from litejit.ops.pooling import MaxPool2D
from litejit.ops.windows import Padding, Window


@frozen
class IndexedPool(Operator):
    types = (FLOAT32,)
    options_struct = ("padding", "stride_w", "stride_h", "filter_width", "filter_height", "fused_activation_function")
    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1
    filter_height: int = 1
    filter_width: int = 1
    fused_activation_function: Activation = Activation.NONE

    def axis_map(self, node: Node) -> AxisMap:
        return {(position, axis): axis for position in range(len(node.inputs)) for axis in (0, 3)}


@operator("MaxPoolingWithArgmax2D")
class MaxPoolingWithArgmax2D(IndexedPool):
    """Gives each window's maximum, and the place of its first occurrence."""

    @property
    def pool(self) -> MaxPool2D:
        return MaxPool2D(**vars(self))

    def shapes(self, node: Node) -> list[Shape]:
        check_same_type(node.input(), *node.outputs)
        self.pool.check_inputs(node)
        return self.pool.shapes(node) * 2

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        rows, columns = self.pool.windows(node)
        x, places = arrays[0], np.zeros(arrays[0].shape, np.int64)
        for window, step in (columns, 1), (rows, self.filter_width):
            x, places = _first_maxima(x.swapaxes(1, 2), places.swapaxes(1, 2), window, step)
        return [self.pool.clamp(node, x), places.astype(FLOAT32) + np.float32(0.1)]

    def work(self, node: Node) -> int:
        taps = sum(len(window.useful_taps) for window in self.pool.windows(node))
        return 4 * (node.input().size + NUMPY_CALL) * taps


def _first_maxima(x: np.ndarray, places: np.ndarray, window: Window, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Pool along axis 1. A winner's place grows by `step` for each tap before it."""
    shape = (len(x), window.output, *x.shape[2:])
    best, found = np.full(shape, np.finfo(FLOAT32).min), np.zeros(shape, np.int64)
    for tap, outputs, inputs in window.taps():
        wins = x[:, inputs] > best[:, outputs]
        best[:, outputs] = np.where(wins, x[:, inputs], best[:, outputs])
        found[:, outputs] = np.where(wins, places[:, inputs] + tap * step, found[:, outputs])
    return best, found


@operator("MaxUnpooling2D")
class MaxUnpooling2D(IndexedPool):
    """Takes values and their places, and puts each in its window of an image of zeros.

    The image is the filter's size times as large. As in MediaPipe, the padding and the activation have no effect.
    """

    arity = (2, 2)

    def windows(self, node: Node) -> tuple[Window, Window]:
        def window(count: int, kernel: int, stride: int) -> Window:
            checked = Window.of(count * kernel, kernel, stride, 1, Padding.VALID)
            return checked._replace(output=count, before=max(0, (count - 1) * (stride - kernel)) // 2)

        _, height, width, _ = node.input().shape
        return window(height, self.filter_height, self.stride_h), window(width, self.filter_width, self.stride_w)

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_rank(x, 4)
        check_filled(x)
        check_same_type(x, node.input(1), node.output)
        check_shape(node.input(1), x.shape)
        rows, columns = self.windows(node)
        return [(x.shape[0], rows.size, columns.size, x.shape[3])]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x, places = arrays
        require(np.isfinite(places).all(), "a place in a window is not finite")
        check_indices(places, self.filter_height * self.filter_width)
        image, *starts, channel = np.indices(x.shape, sparse=True)
        taps, positions = np.divmod(places.astype(np.int64), self.filter_width), []
        for window, start, tap in zip(self.windows(node), starts, taps, strict=True):
            positions.append(start * window.stride - window.before + tap)
            check_indices(positions[-1], window.size)
        y = np.zeros(node.output.shape, FLOAT32)
        y[(image, *positions, channel)] = x
        return y

    def work(self, node: Node) -> int:
        return 16 * node.input().size + node.output.size
