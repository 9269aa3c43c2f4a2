"""Depth multipliers and narrow groups, which would leave most of `Gemm`'s lanes idle, as depthwise layers.

Each output channel gets its own copy of its group's inputs, laid out along the row: a group of depth d makes the image
d times as wide, and the window and its stride with it. The weights already lie in that order.
"""

from __future__ import annotations

from dataclasses import replace

from litejit.codegen.isa import Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.kernels.movement.views import Move, View
from litejit.delegate.cpu.steps import Step
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div
from litejit.ops import Window

WIDEST = 16  # taps in a row; more weights than this do not stay in registers
LARGEST = 2**26  # elements of the copy
FINISHING = 3  # instructions for each vector of sums
COPYING = 4  # and for each vector of the copy, by the byte of its elements


def pays(layer: Layer, isa: Isa) -> bool:
    depth, channels, window = layer.group_depth, layer.group_channels, layer.horizontal
    if layer.groups == 1 or layer.depthwise or layer.input.size * channels > LARGEST:
        return False
    if window.kernel * depth > WIDEST or (depth > 1 and window.dilation > 1):
        return False
    # Instructions for each pixel.
    dot, rows = isa.dot if layer.quantized else isa.float_dot, layer.vertical.kernel
    by_groups = rows * window.kernel * ceil_div(depth, dot.depth) + FINISHING
    copying = COPYING * dot.inputs.size * depth * layer.vertical.stride * window.stride
    by_channels = rows * ceil_div(window.kernel * depth, dot.depth) + FINISHING + copying
    vectors = ceil_div(layer.channels, isa.lanes)
    return vectors * by_channels < layer.groups * ceil_div(channels, isa.lanes) * by_groups


def spread(layer: Layer, context: Context) -> tuple[Step, Layer]:
    """The step that makes the copies, and the depthwise layer that reads them."""
    x, window, depth = layer.input, layer.horizontal, layer.group_depth
    rows, pixels = layer.batch * layer.vertical.size, x.size // layer.depth
    copies = Tensor(x.name, x.dtype, (rows, window.size * depth, layer.channels), x.quantization)
    source = View.of(x, (pixels, layer.groups, depth, 1)).transpose((0, 2, 1, 3))
    target = View.of(copies, (pixels, depth, layer.groups, layer.group_channels))
    size, kernel, stride, dilation, before, output = window
    widened = Window(size * depth, kernel * depth, stride * depth, dilation, before * depth, output)
    depthwise = replace(layer.reading(copies), horizontal=widened, depth=layer.channels, groups=layer.channels)
    return MoveStep([layer.node], [Move(source, target)], context), depthwise
