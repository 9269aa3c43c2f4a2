"""Which convolutions are claimed, what they absorb, and which method each takes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, starmap

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.convolution import dilated, grouped, winograd
from litejit.delegate.cpu.kernels.convolution.depthwise_step import DepthwiseStep
from litejit.delegate.cpu.kernels.convolution.layer import ConvLayer
from litejit.delegate.cpu.kernels.convolution.volumes import VolumeLayer, volume_layer
from litejit.delegate.cpu.kernels.matmul import hybrid, methods
from litejit.delegate.cpu.kernels.matmul.layer_step import LayerStep
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node, Tensor
from litejit.graph.limits import MAX_TENSOR_BYTES
from litejit.passes.padding import PaddedConv2D, PaddedDepthwiseConv2D

MOST_PADDING = 100  # times the pixels of the input and the output together
LEAST_INTERLEAVED = 4  # pixels in a row that a `Gemm` writes for a depthwise layer


def _layer(node: Node) -> ConvLayer:
    return volume_layer(node) if isinstance(node.op, ops.Conv3D) else ConvLayer.of(node)


def refusal(layer: ConvLayer) -> str | None:
    items = layer.batch // layer.period if isinstance(layer, VolumeLayer) else layer.batch
    if items * layer.staged_pixels > MOST_PADDING * (layer.input.size // layer.depth + layer.pixels + 100):
        return "its windows lie mostly in the padding"
    spare = methods.MOST_LANES if layer.groups > 1 else 0  # channels, in an interleaved row
    if layer.staged_pixels * (layer.depth + spare) * 4 > MAX_TENSOR_BYTES:  # at worst, as floats
        return "its padded input would be too large a tensor"
    return methods.refusal(layer)


def _split(group: Sequence[Node]) -> list[tuple[ConvLayer, Sequence[Node]]]:
    """Each layer of a group, with the elementwise nodes after it."""
    starts = [at for at, node in enumerate(group) if not at or isinstance(node.op, ops.Convolution)]
    return [(_layer(group[start]), group[start + 1 : end]) for start, end in pairwise([*starts, len(group)])]


def _absorbs(group: Sequence[Node], node: Node) -> bool:
    """Elementwise nodes join the epilogue, and a depthwise layer has its input written as it wants it."""
    layer, post_ops = _split(group)[-1]
    if not isinstance(node.op, ops.Convolution):
        return methods.fuses(layer, post_ops, node)
    reader = ConvLayer.of(node)
    others = (tensor for member in post_ops for tensor in methods.other_operands(member, group))
    return (
        methods.is_plain(layer)
        and methods.is_plain(reader)
        and reader.runs_depthwise
        and layer.groups == 1
        and reader.horizontal.size == layer.width >= LEAST_INTERLEAVED
        and all(map(layer.is_channel_constant, others))
    )


def _pitched(group: Sequence[Node]) -> set[Tensor]:
    layers = _split(group)
    return set() if isinstance(layers[0][0], VolumeLayer) else set().union(*starmap(methods.pitched, layers))


@lowers(
    ops.Conv2D,
    ops.DepthwiseConv2D,
    ops.Conv3D,
    PaddedConv2D,
    PaddedDepthwiseConv2D,
    refusal=lambda node: refusal(_layer(node)),
    absorbs=_absorbs,
    pitched=_pitched,
)
def _lower(group: Sequence[Node], context: Context) -> list[Step]:
    layers = _split(group)
    if len(layers) == 1:
        return lower(*layers[0], context)
    # Each layer writes its result as the next one reads it, which Winograd's method and halved dots cannot.
    plans = [methods.plain_plan(layer, post_ops, context) for layer, post_ops in layers]
    rows = [*(plan.layer.source(plan.dot, context) for plan in plans), plans[-1].result(context)]
    steps = plans[0].layer.staging(rows[0], context)
    for plan, (source, target) in zip(plans, pairwise(rows), strict=True):
        steps.append(_step_kind(plan)(plan, source, target, context))
    return steps


def _step_kind(plan: LayerPlan) -> type[LayerStep]:
    assert isinstance(plan.layer, ConvLayer)
    return DepthwiseStep if plan.layer.runs_depthwise else methods.step_kind(plan)


def lower(layer: ConvLayer, post_ops: Sequence[Node], context: Context) -> list[Step]:
    """The steps of a layer whose result is a tensor."""
    isa, first = context.isa, None
    if isinstance(layer, VolumeLayer):
        if layer.frames.padded:
            first, layer = layer.pad_frames(context)
    elif method := winograd.choose(layer, isa):
        if not layer.hybrid:
            return winograd.lower(LayerPlan(layer, post_ops, method.dot), method, context)
        steps, plan = hybrid.prepare(layer, post_ops, context, isa.byte)
        return [*steps, *winograd.lower(plan, method, context)]
    elif not post_ops and dilated.pays(layer, context):
        return [dilated.DilatedStep(layer, isa)]
    elif methods.is_plain(layer) and grouped.pays(layer, isa):
        first, layer = grouped.spread(layer, context)
    return [*filter(None, [first]), *methods.lower(layer, post_ops, context, _step_kind)]
