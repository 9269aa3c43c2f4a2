"""MAX_POOL_2D, AVERAGE_POOL_2D and L2_POOL_2D."""

from __future__ import annotations

import numpy as np

from litejit.graph import Node, Shape
from litejit.graph.frozen import frozen
from litejit.ops.base import NUMPY_CALL, Arrays, AxisMap, operator, same_axes
from litejit.ops.checks import check_like_type, check_quantized, check_rank
from litejit.ops.dtypes import FLOAT32, FLOATS, INT8, INT16, QUANTIZED, REALS, extremes
from litejit.ops.fitting import Fit, open_axes
from litejit.ops.fixed_point import rounding_divide
from litejit.ops.fused import Fused, is_quantized
from litejit.ops.windows import Padding, Window, reads_past_end, window_masks


@frozen
class Pool(Fused):
    """Works on the stored values inside the image, and never rescales."""

    types = REALS
    ignores_other_activations = True
    options_table = "Pool2DOptions"
    padding: Padding = Padding.SAME
    stride_h: int = 1
    stride_w: int = 1
    filter_height: int = 1
    filter_width: int = 1

    def windows(self, node: Node) -> tuple[Window, Window]:
        image = node.input().shape
        return (
            Window.of(image[1], self.filter_height, self.stride_h, 1, self.padding, may_be_empty=True),
            Window.of(image[2], self.filter_width, self.stride_w, 1, self.padding, may_be_empty=True),
        )

    def shapes(self, node: Node) -> list[Shape]:
        x = node.input()
        check_rank(x, 4)
        check_like_type(x, node.output)
        if is_quantized(node.output):
            check_quantized(node.output)
        rows, columns = self.windows(node)
        return [(x.shape[0], rows.output, columns.output, x.shape[3])]

    def reduce(self, node: Node, x: np.ndarray, function: np.ufunc, initial: np.generic) -> np.ndarray:
        """Reduce each window, down the rows and then along them, in the type of `initial`."""
        for window in self.windows(node):
            y = np.full((len(x), window.output, *x.shape[2:]), initial)
            if window.kernel > window.output:  # loop over whichever are fewer
                for at in range(window.output):
                    start = at * window.stride - window.before
                    y[:, at] = function.reduce(x[:, max(start, 0) : start + window.kernel], 1, y.dtype, initial=initial)
            else:
                for _, outputs, inputs in window.taps():
                    function(y[:, outputs], x[:, inputs], out=y[:, outputs])
            x = y.swapaxes(1, 2)
        return x

    def counts(self, node: Node) -> np.ndarray:
        """How many positions of each window are inside the image, as [output rows, output columns, 1]."""
        return np.outer(*(window.counts() for window in self.windows(node)))[..., None]

    def mean(self, node: Node, x: np.ndarray) -> np.ndarray:
        """Of each window of floats."""
        return self.reduce(node, x, np.add, np.float32(0)) / self.counts(node).astype(FLOAT32)

    def axis_map(self, node: Node) -> AxisMap:
        return same_axes([0, 3])

    def neutral(self, node: Node) -> float | None:
        """A value that changes the result of no window, if there is one."""
        return None

    def fit(self, node: Node, bucket: Node) -> Fit | None:
        x, windows = node.input(), self.windows(node)
        shape = x.shape[0], windows[0].output, windows[1].output, x.shape[3]
        if not reads_past_end([windows[axis - 1] for axis in open_axes(x) if axis in (1, 2)], self.padding):
            return Fit(shape)
        if (fill := self.neutral(node)) is None:
            return None
        return Fit(shape, window_masks(node, bucket, windows, self.padding, fill))

    def work(self, node: Node) -> int:
        turns = sum(min(window.kernel, window.output) for window in self.windows(node))
        return (node.input().size + 2 * NUMPY_CALL) * turns + 16 * (node.output.size + NUMPY_CALL)


@operator("MAX_POOL_2D")
class MaxPool2D(Pool):
    """As in the reference, NaN is passed over."""

    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    homogeneous = True

    def neutral(self, node: Node) -> float:
        return extremes(node.input().dtype)[0]

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        return self.clamp(node, self.reduce(node, x, np.fmax, x.dtype.type(self.neutral(node))))


@operator("AVERAGE_POOL_2D")
class AveragePool2D(Pool):
    versions = {INT8: 2, INT16: 3}
    quantizes_to = QUANTIZED
    shares_scale = True
    homogeneous = True

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        x = arrays[0]
        if x.dtype == FLOAT32:
            return self.clamp(node, self.mean(node, x))
        return self.clamp(node, rounding_divide(self.reduce(node, x, np.add, np.int64(0)), self.counts(node)))


@operator("L2_POOL_2D")
class L2Pool2D(Pool):
    """The root of the mean square of each window."""

    types = FLOATS

    def compute(self, node: Node, arrays: Arrays) -> np.ndarray:
        return self.clamp(node, np.sqrt(self.mean(node, np.square(arrays[0]))))
