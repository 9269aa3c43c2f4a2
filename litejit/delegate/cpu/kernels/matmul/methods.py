"""Which arithmetic each layer takes, which layers have none, and which nodes can join an epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from litejit import ops
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.matmul import (
    blockwise,
    float16_weights,
    half_precision,
    hybrid,
    int16,
    runtime_weights,
    split_k,
    strassen,
)
from litejit.delegate.cpu.kernels.matmul.dots import integer_dot
from litejit.delegate.cpu.kernels.matmul.half_vectors import halved
from litejit.delegate.cpu.kernels.matmul.layer import Layer
from litejit.delegate.cpu.kernels.matmul.layer_step import LayerStep
from litejit.delegate.cpu.kernels.matmul.plan import LayerPlan
from litejit.delegate.cpu.kernels.matmul.step import GemmStep
from litejit.delegate.cpu.steps import Step
from litejit.delegate.formulas import fusion
from litejit.graph import Node, Tensor, is_8_bit, is_scalar
from litejit.graph.limits import MAX_TABLE, MAX_TENSOR_BYTES
from litejit.graph.sizes import round_up

# The code of fused nodes is repeated for each vector of a tile, and that of a float function, such as TANH, is long.
MOST_POST_OPS = 8
MOST_FLOAT_FUNCTIONS = 3
MOST_OPERANDS = 8  # of all of them; each is an argument, and in a looped call up to four

MOST_LANES = 16  # of any ISA
MOST_SPARE_WEIGHTS = 2**28  # zeros in the lanes that no channel takes


def refusal(layer: Layer) -> str | None:
    node, x, weights, y = layer.node, layer.input, layer.weights.tensor, layer.output
    in_blocks = weights.quantization and weights.quant.blocks
    if (in_blocks or layer.hybrid) and not node.op.quantizes_input(node):
        return "it multiplies by dequantized weights"
    if x.dtype.kind != "f" and y.dtype != x.dtype:
        return f"its input is {x.dtype} and its output {y.dtype}"
    if weights.dtype == np.int16 and weights.quant.zero_point:
        return "its int16 weights have a zero point"
    if 4 * max(layer.input.size, layer.output.size) > MAX_TENSOR_BYTES * layer.batch:
        return "its input or output would be too large a tensor in the type that the kernels take"
    if layer.channels > MAX_TABLE:
        return "it has too many channels"
    lanes = layer.channels if layer.depthwise else layer.groups * round_up(layer.group_channels, MOST_LANES)
    if layer.matrices * lanes * layer.weights.columns > 2 * layer.weights.size + MOST_SPARE_WEIGHTS:
        return "it has so few channels for its depth that its packed weights would be mostly zeros"
    if not layer.constant and (reason := runtime_weights.refusal(layer)):
        return reason
    if layer.hybrid:
        return hybrid.refusal(layer)
    if layer.input.dtype == np.int16:
        return int16.refusal(layer)
    if layer.padded and x.dtype.kind == "f" and not layer.weights.all(np.isfinite):
        return "its weights are not all finite, so padding with zeros would change the result"
    return None


def is_plain(layer: Layer) -> bool:
    """Whether it multiplies floats, or 8-bit values, by constants of the same kind."""
    return layer.constant and not layer.hybrid and layer.input.dtype != np.int16


def other_operands(node: Node, made: Sequence[Node]) -> list[Tensor]:
    """What a fused node reads from memory, given the nodes that come before it in the same kernel."""
    inside = {member.output for member in made}
    return [tensor for tensor in node.inputs if tensor and tensor not in inside and not is_scalar(tensor)]


def fuses(layer: Layer, post_ops: Sequence[Node], node: Node) -> bool:
    """Whether a node that is the only reader of their result can follow `post_ops` in the layer's epilogue."""
    made = layer.node, *post_ops
    result, others = made[-1].output, other_operands(node, made)
    return (
        layer.constant
        and layer.input.dtype != np.int16
        and len(post_ops) < MOST_POST_OPS
        and len(others) + sum(len(other_operands(member, made)) for member in post_ops) <= MOST_OPERANDS
        and (layer.is_8_bit or sum(isinstance(n.op, ops.Unary) for n in (*post_ops, node)) <= MOST_FLOAT_FUNCTIONS)
        and fusion.refusal(node) is None
        and _same_rows(node.output, result)
        and all(_same_kind(tensor, result) for tensor in (node.output, *others))
        and all(_same_rows(tensor, result) or layer.is_channel_constant(tensor) for tensor in others)
    )


def pitched(layer: Layer, post_ops: Sequence[Node]) -> set[Tensor]:
    """The tensors that may have room between their pixels: the result, the fused nodes' operands, and a plain input."""
    made = layer.node, *post_ops
    fused = {made[-1].output, *(tensor for node in post_ops for tensor in other_operands(node, made))}
    found = {tensor for tensor in fused if tensor.shape[-1:] == (layer.channels,)} - {layer.input}
    if is_plain(layer) and layer.input.shape[-1] == layer.depth:
        found.add(layer.input)
    return found if layer.constant and not (layer.input.dtype == np.int16 and int16.splits(layer)) else set()


def _same_rows(a: Tensor, b: Tensor) -> bool:
    """A dense layer's result often differs from the residual that is added to it in a leading axis of 1."""
    return a.size == b.size and a.shape[-1:] == b.shape[-1:]


def _same_kind(a: Tensor, b: Tensor) -> bool:
    if is_8_bit(b):
        return is_8_bit(a) and a.quantization is not None
    return a.dtype == b.dtype == np.float32


def plain_plan(layer: Layer, post_ops: Sequence[Node], context: Context) -> LayerPlan:
    if context.precision == "half" and context.isa.half_dot and half_precision.applies(layer, context.isa.half_dot):
        return half_precision.plan(layer, post_ops, context.isa.half_dot)
    if not layer.is_8_bit:
        return LayerPlan(layer, post_ops, float16_weights.float_dot(layer, context.isa))
    return LayerPlan(layer, post_ops, strassen.choose(layer, integer_dot(layer, context.isa), context.isa))


def step_kind(plan: LayerPlan) -> type[LayerStep]:
    return strassen.StrassenStep if isinstance(plan.dot, strassen.StrassenDot) else GemmStep


def lower(
    layer: Layer, post_ops: Sequence[Node], context: Context, kind: Callable[[LayerPlan], type[LayerStep]] = step_kind
) -> list[Step]:
    """The steps of a layer whose result is a tensor. `kind` gives the class of those that multiply."""
    if not layer.constant:
        steps, plan = runtime_weights.prepare(layer, context)
    elif layer.hybrid:
        steps, plan = (blockwise if layer.weights.tensor.quant.blocks else hybrid).prepare(layer, post_ops, context)
    elif layer.input.dtype == np.int16:
        steps, plan = int16.prepare(layer.stacked(), context)
    elif split_k.pays(layer):
        return split_k.lower(layer, post_ops, plain_plan, context)
    else:
        plan = plain_plan(layer.stacked(), post_ops, context)
        steps, plan = [], plan._replace(dot=halved(plan.dot, layer, context.isa.lanes))
    return [*steps, *kind(plan).lower(plan, context), *plan.following]
