"""Depth multipliers and narrow groups, which would leave most of `Gemm`'s lanes idle, as depthwise layers.

Each output channel gets its own copy of its group's inputs, laid out along the row: a group of depth d makes the image
d times as wide, and the window and its stride with it. The weights already lie in that order.
"""

from __future__ import annotations

from dataclasses import replace

from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.common.views import Move, View
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.movement.step import MoveStep
from litejit.delegate.cpu.steps import Step
from litejit.graph import Tensor
from litejit.graph.sizes import ceil_div
from litejit.ops import Window

MOST_TAPS = 16  # in a row; more weights than this do not stay in registers
LARGEST_COPY = 2**26  # elements
EPILOGUE = 3  # instructions for each vector of sums
COPYING = 4  # and for each vector of the copy, by the byte of its elements


def pays(layer: ConvLayer, isa: Isa) -> bool:
    depth, channels, window = layer.group_depth, layer.group_channels, layer.horizontal
    if layer.groups == 1 or layer.depthwise or layer.input.size * channels > LARGEST_COPY:
        return False
    if window.kernel * depth > MOST_TAPS or (depth > 1 and window.dilation > 1):
        return False
    # Instructions for each pixel.
    dot, rows = isa.dot if layer.is_8_bit else isa.float_dot, layer.vertical.kernel
    by_groups = rows * window.kernel * ceil_div(depth, dot.depth) + EPILOGUE
    copying = COPYING * dot.inputs.size * depth * layer.vertical.stride * window.stride
    by_channels = rows * ceil_div(window.kernel * depth, dot.depth) + EPILOGUE + copying
    vectors = ceil_div(layer.channels, isa.lanes)
    return vectors * by_channels < layer.groups * ceil_div(channels, isa.lanes) * by_groups


def spread(layer: ConvLayer, context: Context) -> tuple[Step, ConvLayer]:
    """The step that makes the copies, and the depthwise layer that reads them."""
    x, window, depth = layer.input, layer.horizontal, layer.group_depth
    rows, pixels = layer.batch * layer.vertical.size, x.size // layer.depth
    copies = Tensor(x.name, x.dtype, (rows, window.size * depth, layer.channels), x.quantization)
    source = View.of(x, (pixels, layer.groups, depth, 1)).transpose((0, 2, 1, 3))
    target = View.of(copies, (pixels, depth, layer.groups, layer.group_channels))
    size, kernel, stride, dilation, before, output = window
    widened = Window(size * depth, kernel * depth, stride * depth, dilation, before * depth, output)
    depthwise = replace(layer, input=copies, horizontal=widened, depth=layer.channels, groups=layer.channels)
    return MoveStep([layer.node], [Move(source, target)], context), depthwise
