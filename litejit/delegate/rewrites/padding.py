"""A PAD of rows and columns becomes part of the windows of the convolutions that read it."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from litejit import ops
from litejit.delegate.context import scale_of
from litejit.graph import Graph, Node
from litejit.ops import Window


@dataclass(frozen=True)
class _Padded(ops.Convolution):
    given: tuple[Window, ...] = ()

    def windows(self, node: Node) -> tuple[Window, Window]:
        return self.given[0], self.given[1]


@dataclass(frozen=True)
class PaddedConv2D(_Padded, ops.Conv2D):
    """CONV_2D with any padding."""


@dataclass(frozen=True)
class PaddedDepthwiseConv2D(_Padded, ops.DepthwiseConv2D):
    """DEPTHWISE_CONV_2D with any padding."""


_PADDED = {ops.Conv2D: PaddedConv2D, ops.DepthwiseConv2D: PaddedDepthwiseConv2D}


def fold_padding(graph: Graph) -> Graph:
    results = set(graph.outputs)
    pads = {
        node.output: node
        for node in graph.nodes
        if _pads_an_image(node)
        and node.output not in results
        and all(type(reader.op) in _PADDED for reader in graph.consumers[node.output])
    }
    nodes = (node for node in graph.nodes if not (node.outputs and node.output in pads))
    folded = (_fold(pads[node.input()], node) if node.inputs and node.inputs[0] in pads else node for node in nodes)
    return replace(graph, nodes=tuple(folded)) if pads else graph


def _pads_an_image(node: Node) -> bool:
    if type(node.op) is not ops.Pad or node.optional(2) is not None or node.input().variable:
        return False
    x, y = node.input(), node.output
    return len(x.shape) == 4 and x.shape[::3] == y.shape[::3] and scale_of(x) == scale_of(y)


def _fold(pad: Node, node: Node) -> Node:
    x, before = pad.input(), pad.input(1).value.reshape(4, 2)[1:3, 0].tolist()
    windows = tuple(
        window._replace(size=size, before=window.before + extra)
        for window, size, extra in zip(node.op.windows(node), x.shape[1:3], before, strict=True)
    )
    options = {field.name: getattr(node.op, field.name) for field in fields(node.op)}
    op = _PADDED[type(node.op)](**options, given=windows)
    return replace(node, op=op, inputs=(x, *node.inputs[1:]), absorbed=(*pad.absorbed, pad, *node.absorbed))
