"""Rewrites of the padding around convolutions."""

from __future__ import annotations

from dataclasses import replace

from litejit import ops
from litejit.graph import Graph, Node, Tensor, scale_of
from litejit.graph.memo import remember
from litejit.passes.padded import with_windows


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
    new = replace(node, op=with_windows(node.op, trimmed), inputs=inputs)
    return node if new.op.quantizes_pixels(new) else new  # which would change the input's scales


def fold_padding(graph: Graph) -> Graph:
    """A PAD of rows and columns becomes part of the windows of the convolutions that read it."""
    results = set(graph.outputs)
    pads = {
        node.output: node
        for node in graph.nodes
        if _pads_an_image(node)
        and node.output not in results
        and all(_convolves(reader, node.output) for reader in graph.consumers[node.output])
    }
    nodes = (node for node in graph.nodes if not (node.outputs and node.output in pads))
    folded = (_fold(pads[node.input()], node) if node.inputs and node.inputs[0] in pads else node for node in nodes)
    return replace(graph, nodes=tuple(folded)) if pads else graph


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
    op = with_windows(node.op, windows)
    return replace(node, op=op, inputs=(x, *node.inputs[1:]), absorbed=(*pad.absorbed, pad, *node.absorbed))
