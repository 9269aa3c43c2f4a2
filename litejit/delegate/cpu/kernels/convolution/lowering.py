"""Which convolutions are claimed, what they absorb, and their steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.codegen.isa import Dot, Isa
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels import elementwise
from litejit.delegate.cpu.kernels.convolution.depthwise import input_layout
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.layouts import Layout, Plain
from litejit.delegate.cpu.kernels.convolution.output import Output
from litejit.delegate.cpu.kernels.convolution.rows import Rows, StageStep
from litejit.delegate.cpu.kernels.convolution.steps import DepthwiseStep, GemmStep
from litejit.delegate.cpu.kernels.elementwise.expression import is_scalar
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.graph.memo import remember

MOST_PADDING = 100  # times the pixels of the input and the output together
MOST_IMAGES = 2**14  # each has calls of its own in the schedule, which must be quick to make
WIDEST_DEPTHWISE = 32  # taps in a row, which are unrolled; wider ones run as a grouped convolution
LONGEST_TAIL = 8  # elementwise nodes in an output stage, whose code is repeated for each vector of a tile
LARGEST_WEIGHTS = 2**26  # elements, which keeps offsets into their packed form within 32 bits


class Part(NamedTuple):
    """A layer, the elementwise nodes after it, and its arithmetic."""

    layer: Layer
    tail: Sequence[Node]
    dot: Dot
    output: Callable[[Layer, Sequence[Node], Layout, Context], Output] = Output
    gemm: Callable[[Rows, Output, Rows, Dot, Isa], Step] = GemmStep


def refusal(node: Node) -> str | None:
    x, weights, layer = node.input(0), node.input(1), Layer.of(node)
    staged = layer.batch * layer.vertical.extent * (layer.horizontal.extent + layer.horizontal.size)
    if staged > MOST_PADDING * (x.size // layer.depth + layer.pixels + 100):
        return "its windows lie mostly in the padding"
    staged_size = staged * (layer.depth + 16) * 4  # at worst floats, with a vector of spare channels
    if staged_size > MAX_TENSOR_BYTES * layer.batch or weights.size > LARGEST_WEIGHTS:
        return "it is too large for the kernels' offsets"
    if layer.stacked().batch > MOST_IMAGES:
        return f"it has more than {MOST_IMAGES:,} images"
    if layer.padded and not layer.quantized and not _is_finite(weights):
        return "its weights are not all finite, so padding with zeros would change the result"
    return None


def _is_finite(weights: Tensor) -> bool:
    return remember(weights, "finite", lambda: bool(np.isfinite(weights.value).all()))


def _runs_depthwise(layer: Layer) -> bool:
    return layer.depthwise and layer.horizontal.kernel <= WIDEST_DEPTHWISE


def split(group: Sequence[Node]) -> list[tuple[Layer, Sequence[Node]]]:
    """Each layer of a group, with the elementwise nodes after it."""
    starts = [index for index, node in enumerate(group) if isinstance(node.op, ops.Weighted)]
    ends = [*starts[1:], len(group)]
    return [(Layer.of(group[start]), group[start + 1 : end]) for start, end in zip(starts, ends, strict=True)]


def absorbs(group: Sequence[Node], node: Node) -> bool:
    """Elementwise nodes join the output stage, and a depthwise layer has its input written as it wants it."""
    (layer, tail), result = split(group)[-1], group[-1].output

    def others(reader: Node, made: Sequence[Node]) -> list[Tensor]:
        inside = {member.output for member in made}
        return [tensor for tensor in reader.inputs if tensor and tensor not in inside and not is_scalar(tensor)]

    if isinstance(node.op, ops.Weighted):
        reader = Layer.of(node)
        return (
            _runs_depthwise(reader)
            and layer.groups == 1
            and reader.horizontal.size == layer.horizontal.output >= 4
            and all(layer.is_parameter(tensor) for member in tail for tensor in others(member, group))
        )
    return (
        len(tail) < LONGEST_TAIL
        and elementwise.refusal(node) is None
        and node.output.shape == result.shape
        and all(_same_kind(tensor, result) for tensor in (node.output, *others(node, group)))
        and all(tensor.shape == result.shape or layer.is_parameter(tensor) for tensor in others(node, group))
    )


def _same_kind(a: Tensor, b: Tensor) -> bool:
    if is_8_bit(b):
        return is_8_bit(a) and a.quantization is not None
    return a.dtype == b.dtype == np.float32


def lower(parts: Sequence[Part], context: Context) -> list[Step]:
    """The steps of layers that each write their result as the next one reads it."""
    if len(parts) == 1:
        parts = [parts[0]._replace(layer=parts[0].layer.stacked())]
    steps, source = stage(parts[0].layer, parts[0].dot, context)
    for position, (layer, tail, dot, output, gemm) in enumerate(parts, 1):
        if position < len(parts):
            target = _source_of(parts[position].layer, parts[position].dot, context)
        else:
            target = Rows.of_result(layer, tail, context)
        step = DepthwiseStep if _runs_depthwise(layer) else gemm
        steps.append(step(source, output(layer, tail, target.layout, context), target, dot, context.isa))
        source = target
    return steps


def stage(layer: Layer, dot: Dot, context: Context) -> tuple[list[Step], Rows]:
    """The step, if one is needed, that makes what a layer's kernel reads, and those rows."""
    source = _source_of(layer, dot, context)
    return [] if source.tensor is layer.input else [StageStep(layer, source, context)], source


def _source_of(layer: Layer, dot: Dot, context: Context) -> Rows:
    """What a layer's kernel reads: its input as it lies, if that will do."""
    window, x = layer.horizontal, layer.input
    if _runs_depthwise(layer):
        return Rows.staged(layer, input_layout(window, layer.depth, dot, context.isa.lanes), context)
    layout = Plain.under(window, dot.inputs, layer.depth)
    # A run that ends inside a dot reads a little past itself, against weights of zero.
    overruns = layer.group_depth % dot.depth and context.is_external(x)
    if layer.padded or overruns or context.stored(x) is not dot.inputs:
        return Rows.staged(layer, layout, context)
    return Rows(x, layout, layer.vertical.size)
