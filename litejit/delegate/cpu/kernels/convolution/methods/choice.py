"""The rule for the convolutions and FULLY_CONNECTED: which method each node takes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.kernels.convolution import lowering
from litejit.delegate.cpu.kernels.convolution.dots import integer_dot
from litejit.delegate.cpu.kernels.convolution.half_vectors import halved
from litejit.delegate.cpu.kernels.convolution.layer import Layer
from litejit.delegate.cpu.kernels.convolution.lowering import Part
from litejit.delegate.cpu.kernels.convolution.methods import (
    compact,
    deep,
    grouped,
    half_precision,
    hybrid,
    late,
    wide,
    winograd,
)
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.steps import Step
from litejit.graph import Node
from litejit.passes.padded import PaddedConv2D, PaddedDepthwiseConv2D


def _is_late(node: Node) -> bool:
    """Whether its weights or bias are known only at run time."""
    return not all(tensor is None or tensor.constant for tensor in node.inputs[1:])


def _is_wide(node: Node) -> bool:
    return bool(node.input().dtype == np.int16)


def refusal(node: Node) -> str | None:
    if _is_late(node):
        return late.refusal(node) or lowering.refusal(node)
    if node.op.hybrid(node):
        return lowering.refusal(node) or hybrid.refusal(node)
    if _is_wide(node):
        return lowering.refusal(node) or wide.refusal(node)
    return lowering.refusal(node)


def _absorbs(group: Sequence[Node], node: Node) -> bool:
    if _is_late(group[0]) or _is_wide(group[0]):
        return False
    if isinstance(node.op, ops.Weighted):
        plain = isinstance(node.op, ops.Convolution) and not _is_late(node)
        if not plain or any(member.op.hybrid(member) for member in (group[0], node)):
            return False
    return lowering.absorbs(group, node)


@lowers(
    ops.Conv2D,
    ops.DepthwiseConv2D,
    ops.FullyConnected,
    PaddedConv2D,
    PaddedDepthwiseConv2D,
    refusal=refusal,
    absorbs=_absorbs,
)
def lower(group: Sequence[Node], context: Context) -> list[Step]:
    node, *tail = group
    if _is_late(node):
        return late.lower(node, context)
    if node.op.hybrid(node) or _is_wide(node):
        steps, part = wide.prepare(node, context) if _is_wide(node) else hybrid.prepare(node, tail, context)
        return [*steps, *lowering.lower([part], context)]
    layers = lowering.split(group)
    if len(layers) == 1:
        return _lower_alone(*layers[0], context)
    return lowering.lower([_usual(layer, tail, context) for layer, tail in layers], context)


def _lower_alone(layer: Layer, tail: Sequence[Node], context: Context) -> list[Step]:
    """A layer has more ways to run when no depthwise one takes its result, which must be in whole vectors."""
    if winograd.pays(layer, context.isa):
        return winograd.lower(layer, tail, context)
    if deep.pays(layer):
        return deep.lower(layer, tail, _usual, context)
    steps: list[Step] = []
    if grouped.pays(layer, context.isa):
        copy, layer = grouped.spread(layer, context)
        steps.append(copy)
    part = _usual(layer, tail, context)
    return [*steps, *lowering.lower([part._replace(dot=halved(part.dot, layer, context.isa.lanes))], context)]


def _usual(layer: Layer, tail: Sequence[Node], context: Context) -> Part:
    if context.precision == "half" and context.isa.half_dot and half_precision.pays(layer):
        return half_precision.part(layer, tail, context.isa.half_dot)
    return Part(layer, tail, (integer_dot if layer.quantized else compact.float_dot)(layer, context.isa))
