"""Rewrites of the padding around convolutions. They give windows that no file can express, which back ends take."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import fields, replace

from litejit import ops
from litejit.graph import Graph, Node, Tensor, scale_of
from litejit.graph.frozen import frozen
from litejit.graph.memo import remember
from litejit.ops import Window
from litejit.passes.nodes import replacing


@frozen
class _Padded(ops.Convolution):
    given: tuple[Window, ...] = ()  # the vertical and the horizontal window, in place of those that the options imply

    def windows(self, node: Node) -> tuple[Window, Window]:
        return self.given[0], self.given[1]


@frozen
class PaddedConv2D(_Padded, ops.Conv2D):
    """CONV_2D with any padding."""


@frozen
class PaddedDepthwiseConv2D(_Padded, ops.DepthwiseConv2D):
    """DEPTHWISE_CONV_2D with any padding."""


def _with_windows(op: ops.Convolution, windows: Iterable[Window]) -> _Padded:
    options = {field.name: getattr(op, field.name) for field in fields(op)}
    options["given"] = tuple(windows)
    return (PaddedConv2D if isinstance(op, ops.Conv2D) else PaddedDepthwiseConv2D)(**options)


def trim_windows(graph: Graph) -> Graph:
    """Taps that only ever meet padding are dropped, as two rows of a 3x3 window are on an image of one row."""
    return replace(
        graph, nodes=tuple(_trim(node) if isinstance(node.op, ops.Convolution) else node for node in graph.nodes)
    )


def _trim(node: Node[ops.Convolution]) -> Node:
    weights, windows = node.input(1), node.op.windows(node)
    rows, columns = taps = tuple(window.useful_taps for window in windows)
    if not weights.constant or (len(rows), len(columns)) == weights.shape[1:3]:
        return node

    def cut() -> Tensor:
        data = weights.value[:, rows.start : rows.stop, columns.start : columns.stop]
        return replace(weights, shape=data.shape, data=data, index=-1)

    trimmed = (
        window._replace(kernel=len(kept), before=window.before - kept.start * window.dilation)
        for window, kept in zip(windows, taps, strict=True)
    )
    inputs = node.input(0), remember(weights, ("taps", taps), cut), *node.inputs[2:]
    new = replace(node, op=_with_windows(node.op, trimmed), inputs=inputs)
    return node if new.op.quantizes_pixels(new) else new  # which would change the input's scales


def fold_padding(graph: Graph) -> Graph:
    """A PAD of rows and columns becomes part of the windows of the convolutions that read it."""
    folded: dict[Node, list[Node]] = {}
    for pad in filter(_pads_an_image, graph.nodes):
        readers = graph.consumers[pad.output]
        if pad.output not in graph.outputs and all(_convolves(reader, pad.output) for reader in readers):
            folded |= {pad: [], **{reader: [_fold(pad, reader)] for reader in readers}}
    return replacing(graph, folded)


def _convolves(node: Node, image: Tensor) -> bool:
    return isinstance(node.op, ops.Convolution) and image not in node.inputs[1:] and not node.op.quantizes_pixels(node)


def _pads_an_image(node: Node) -> bool:
    if type(node.op) is not ops.Pad or node.optional(2) is not None or node.input().variable:
        return False
    x, y = node.input(), node.output
    only_pixels = len(x.shape) == 4 and (x.shape[0], x.shape[3]) == (y.shape[0], y.shape[3])
    return only_pixels and scale_of(x) == scale_of(y)


def _fold(pad: Node, node: Node) -> Node:
    x, borders = pad.input(), pad.op.paddings(pad)
    windows = (
        window._replace(size=size, before=window.before + extra)
        for window, size, (extra, _) in zip(node.op.windows(node), x.shape[1:3], borders[1:3], strict=True)
    )
    op = _with_windows(node.op, windows)
    return replace(node, op=op, inputs=(x, *node.inputs[1:]), absorbed=(*pad.absorbed, pad, *node.absorbed))
