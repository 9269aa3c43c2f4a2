"""Convolutions of volumes. Each frame of the output is an image, whose window takes in several frames of the input."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer, single
from litejit.delegate.cpu.kernels.convolution.staging import over_padding, pad_floats
from litejit.delegate.cpu.kernels.matmul.layer import Walk, operands
from litejit.delegate.cpu.kernels.matmul.rows import Rows
from litejit.delegate.cpu.kernels.matmul.weights import Weights
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node
from litejit.graph.frozen import frozen
from litejit.ops import Window


@frozen(eq=False, kw_only=True)
class VolumeLayer(ConvLayer):
    """Its `batch` counts the frames of all the output's volumes."""

    frames: Window

    @classmethod
    def over(cls, *windows: Window, **fields: Any) -> ConvLayer:
        frames, *image = windows
        fields["batch"] *= frames.output
        # Where no window leaves its frame, the frames are just a batch.
        if frames == single(frames.size):
            return ConvLayer.over(*image, **fields)
        return super().over(*image, frames=frames, **fields)

    @property
    def windows(self) -> tuple[Window, ...]:
        return self.frames, self.vertical, self.horizontal

    @property
    def period(self) -> int:
        return self.frames.output

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.batch // self.frames.output * self.frames.size, self.vertical.size, self.horizontal.size

    def taps(self, source: Rows) -> Walk:
        return (self.frames.kernel, self.frames.dilation * source.height * source.row_size), *super().taps(source)

    def start(self, source: Rows, image: int, row: int) -> int:
        volume, frame = divmod(image, self.frames.output)
        return super().start(source, volume * self.frames.size + frame * self.frames.stride, row)

    def pad_frames(self, context: Context) -> tuple[Step, Self]:
        """The step that adds the frames of zeros that the windows reach, and this layer on its result."""
        frame = single(self.vertical.size * self.horizontal.size)
        step = pad_floats(self.node, self.input, self.frames, frame, context)
        return step, replace(self, input=step.target.tensor, frames=over_padding(self.frames))


def volume_layer(node: Node[ops.Conv3D]) -> ConvLayer:
    x, (*_, depth, channels) = node.input(), node.input(1).shape
    weights = Weights.of(node.input(1), channels, node.input(1).size // channels, transposed=True)
    fields = operands(node, weights) | {"batch": x.shape[0], "depth": depth, "channels": channels}
    return VolumeLayer.over(*node.op.windows(node), **fields)
