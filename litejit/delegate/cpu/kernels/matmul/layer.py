"""What is multiplied by what, apart from the arithmetic that will do it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from litejit.codegen.isa import Dot
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul.guarded import GuardedRows
from litejit.delegate.cpu.kernels.matmul.inner_product import RowsWithHeaders
from litejit.delegate.cpu.kernels.matmul.layouts import Plain
from litejit.delegate.cpu.kernels.matmul.rows import ConvertRows, Padding, Rows, StagingStep, padding_value
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.frozen import frozen
from litejit.ops.fixed_point import Multiplier
from litejit.ops.quantization import Bounds

Walk = tuple[tuple[int, int], ...]  # nested loops, outermost first, as counts and strides in bytes

SHARED_WEIGHTS = 2**16  # elements
FEW_PIXELS = 8  # with no more, reading the weights from the shared cache takes longer than multiplying by them


def operands(node: Node, weights: Weights) -> dict[str, Any]:
    """The fields of a `Layer` that an operator with a bias and a fused activation gives."""
    op, x = node.op, node.input(node.op.data_input)
    tensors = {"input": x, "weights": weights.for_input(x), "output": node.output, "bias": op.bias(node)}
    return {"node": node, **tensors, "bounds": op.bounds(node)}


class Box(NamedTuple):
    """Pixels of an image, and the taps of their windows that are to be summed."""

    rows: range
    columns: range
    down: range
    across: range


@frozen(eq=False, kw_only=True)
class Layer:
    """output[pixel, channel] = bounds(bias[channel] + the sum of the pixel's inputs times weights[channel]).

    The output is `batch` images of `height` rows of `width` pixels. Here a pixel's inputs are the input's pixel at the
    same place, so that an image of width 1 is a matrix. A subclass may gather them from several `taps` instead.
    """

    node: Node  # whose work this is, or is a part of
    input: Tensor
    weights: Weights  # with a matrix for each image, in a cycle; most often there is just one
    output: Tensor
    bias: Tensor | None = None
    bounds: Bounds = (-np.inf, np.inf)
    batch: int = 1
    height: int
    width: int = 1
    depth: int  # channels of the input
    channels: int  # of the output
    groups: int = 1
    image_rows: int | None = None  # of one item of any batch, if that is fixed and enough to fill a tile
    joined: int = 1  # rows that make one of the image, after `by_pixels`
    ranges: Tensor | None = None  # the scales and zero points of an input that was quantized as it arrived

    stager: ClassVar[type[ConvertRows]] = ConvertRows

    @property
    def group_depth(self) -> int:
        return self.depth // self.groups

    @property
    def group_channels(self) -> int:
        return self.channels // self.groups

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.depth == self.channels

    @property
    def matrices(self) -> int:
        return self.weights.rows // self.channels

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width

    @property
    def macs(self) -> int:
        return self.pixels * self.channels * self.weights.columns

    @property
    def serves_any_rows(self) -> bool:
        """Whether its weights are packed in one way for one row and for many, so that all batch sizes share them.

        Small weights are not worth sharing, and are packed for the rows at hand. With `image_rows`, there are many.
        """
        return self.constant and self.image_rows is None and self.weights.size >= SHARED_WEIGHTS

    # The arithmetic that the operator defines.

    @property
    def is_8_bit(self) -> bool:
        return is_8_bit(self.output)

    @property
    def hybrid(self) -> bool:
        """Whether integer weights meet a float input."""
        return self.input.dtype.kind == "f" != self.weights.tensor.dtype.kind

    @property
    def constant(self) -> bool:
        """Whether the weights and the bias are known while compiling."""
        return self.weights.tensor.constant and (self.bias is None or self.bias.constant)

    def multipliers(self) -> Multiplier:
        return Multiplier(*map(self.by_row, self.node.op.multipliers(self.node)))

    def biases(self, dtype: type) -> np.ndarray:
        """Zeros stand for a bias that is missing, or that is added at run time."""
        return self.by_row(self.bias.value if self.bias and self.bias.constant else 0).astype(dtype)

    def by_row(self, values: np.ndarray | int) -> np.ndarray:
        """One value, or one for each of the operator's channels, repeated for all the rows of the weights."""
        return np.tile(np.ravel(values), self.weights.rows // np.size(values))

    def is_channel_constant(self, tensor: Tensor) -> bool:
        """Whether an operand of a fused node is one float for each channel, and so can be packed with the weights."""
        by_channel = tensor.size == self.channels and tensor.shape[-1:] == (self.channels,)
        return tensor.constant and tensor.dtype == np.float32 and by_channel

    # Where a pixel's inputs lie.

    @property
    def window(self) -> tuple[int, ...]:
        """The number of taps along each axis."""
        return 1, 1

    @property
    def pointwise(self) -> bool:
        """Whether each pixel's inputs are the input's pixel at the same place."""
        return True

    @property
    def padded(self) -> bool:
        """Whether some taps lie outside the input."""
        return False

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """Its images, rows and pixels."""
        return self.batch, self.height, self.width

    @property
    def period(self) -> int:
        """Images come in runs of this length. Their operands move by one stride within a run, and another between."""
        return self.matrices if self.matrices > 1 else self.batch

    def stacked(self) -> Self:
        """With the batch as one tall image where that can be, so that tiles and calls run across images."""
        return replace(self, batch=1, height=self.batch * self.height) if self.matrices == 1 else self

    def by_pixels(self) -> Self:
        """A pointwise layer with a row for each pixel."""
        return replace(self, height=self.height * self.width, width=1, joined=self.width)

    def strides(self, source: Rows) -> tuple[int, int]:
        """The bytes between the inputs of neighbouring rows of the output, and of neighbouring pixels."""
        return source.row_size, source.pixel_size

    def boxes(self, rows: range) -> list[Box] | None:
        """These rows as boxes that leave out the taps in the padding, if that saves enough."""
        return None

    def taps(self, source: Rows) -> Walk:
        return ()

    def start(self, source: Rows, image: int, row: int) -> int:
        """The offset in bytes of the first input of a row of the output."""
        return image * source.height * source.row_size + row * self.strides(source)[0]

    def padding(self, context: Context) -> Padding:
        return Padding(padding_value(self.input, context), self.ranges if self.padded else None)

    def source(self, dot: Dot, context: Context) -> Rows:
        """What the kernel reads: the input as it lies, if that will do, and otherwise room for a staged copy."""
        images, height, width = self.input_shape
        layout = Plain(dot.inputs, self.depth, width, pitch=dot.header and self.depth + dot.header // dot.inputs.size)
        if self._reads_in_place(dot, context):
            return Rows(self.input, replace(layout, pitch=context.pitch(self.input)), height)
        return Rows.like(self.input, layout, images, height, self.padding(context))

    def staging(self, source: Rows, context: Context) -> list[Step]:
        """The step, if one is needed, that fills `source` from the input."""
        if source.tensor is self.input:
            return []
        headed = GuardedRows if self.input.dtype == np.int16 else RowsWithHeaders
        kind = headed if isinstance(source.layout, Plain) and source.layout.pitch else self.stager
        kernel = kind(context.stored(self.input), source.layout, context.pitch(self.input))
        return [StagingStep(self.node, self.input, self.input_shape[1], kernel, source)]

    def _reads_in_place(self, dot: Dot, context: Context) -> bool:
        # A run that ends inside a dot reads a little past itself, against weights of zero. Only the arena allows that.
        overruns = self.group_depth % dot.depth and context.is_external(self.input)
        return not (self.padded or overruns or dot.header) and context.stored(self.input) is dot.inputs
