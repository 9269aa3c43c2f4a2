"""Finding the tensors whose channels can be scaled together without changing what the model computes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.quant.histogram import channels
from litejit.quant.layers import Layer
from litejit.quant.rules import reals


@dataclass
class Chain:
    """If the producers multiply each channel by a gain and the consumers divide by it, only the tensors change."""

    tensors: list[Tensor] = field(default_factory=list)
    producers: list[Node] = field(default_factory=list)
    consumers: list[Node] = field(default_factory=list)


def find_chains(graph: Graph) -> Iterator[Chain]:
    """All chains, in running order. Each tensor is in one at most.

    A product takes its gain from either operand. It takes it from the larger if it can. Otherwise, as after the
    hard-swish in a squeeze-and-excite, it takes it from the gate.
    """
    taken: set[Tensor] = set()
    for side in (max, min):
        tried = set(taken)
        for node in graph.nodes:
            if scalable(node) and node.output not in tried:
                chain, closed = _grow(graph, node.output, side)
                tried.update(chain.tensors)
                if closed and taken.isdisjoint(chain.tensors):
                    taken.update(chain.tensors)
                    yield chain


def scalable(node: Node) -> bool:
    """Whether a node has constants that can take any gain on the channels of its input and of its result."""
    if not Layer.fits(node) and not (isinstance(node.op, ops.Mul) and len(node.operands) == 1):
        return False
    return node.output.shape[-1:] != () and channels(node.output) > 1


def _grow(graph: Graph, start: Tensor, side: Callable[..., Tensor]) -> tuple[Chain, bool]:
    """The chain around a tensor, and whether every node that touches it can take the gains."""
    chain, closed, members = Chain([start]), True, {start}
    ends = {*graph.inputs, *graph.outputs}
    for tensor in chain.tensors:
        producer = graph.producers.get(tensor)
        closed &= producer is not None and tensor not in ends
        for node in dict.fromkeys(filter(None, [producer, *graph.consumers[tensor]])):
            if isinstance(node.op, ops.ShapeOf):
                continue
            if scalable(node):
                (chain.producers if node is producer else chain.consumers).append(node)
                closed &= node is producer or _reads_channels(node, tensor)
                continue
            linked = _linked(node, side)
            closed &= bool(linked) and (tensor in linked or isinstance(node.op, ops.Mul))
            if tensor in linked:
                chain.tensors += [other for other in linked if other not in members]
                members.update(linked)
    # A product with both operands in the chain would square the gains, and one with the wrong operand would keep them.
    closed &= all(
        sum(x in members for x in node.inputs) == (node.output in members)
        for tensor in chain.tensors
        for node in graph.consumers[tensor]
        if isinstance(node.op, ops.Mul) and not scalable(node)
    )
    return chain, closed


def _reads_channels(node: Node, tensor: Tensor) -> bool:
    if isinstance(node.op, ops.Mul):
        return channels(node.output) == channels(tensor)
    return Layer.of(node).depth == channels(tensor)


def _linked(node: Node, side: Callable[..., Tensor]) -> list[Tensor]:
    """The node's tensors that have the same gains as its result, that included; none if gains cannot pass it."""
    if isinstance(node.op, ops.Mul):
        operands = [side(reals(node.inputs), key=lambda tensor: tensor.size)]
    elif isinstance(node.op, ops.Add | ops.Sub):
        operands = reals(node.inputs)
    elif node.op.homogeneous and _keeps_channels(node):
        operands = [node.input()]
    else:
        return []
    alike = all(not x.constant and channels(x) == channels(node.output) > 1 for x in operands)
    return list(dict.fromkeys([*operands, node.output])) if alike else []


def _keeps_channels(node: Node) -> bool:
    if isinstance(node.op, ops.Pad):
        return node.optional(2) is None  # a fill value would not take the gains
    if not isinstance(node.op, ops.Mean):
        return True
    return node.input(1).constant and len(node.input().shape) - 1 not in node.op.axes(node)
