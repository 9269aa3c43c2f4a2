"""A report as one HTML page that needs no other file."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence

from litejit.media.page import document, element, table, text
from litejit.quant.report import GraphReport, LayerNoise, Report

_WIDTH, _HEIGHT, _MARGIN = 900, 260, 50
_LEVELS = 4  # labelled lines above the axis
_STYLE = """
.table + .table { margin-top: 1rem } td:not(:nth-child(3)) { white-space: nowrap }
svg { width: 100% } text { fill: currentColor; font-size: 12px } line { stroke: #8884 }
rect { fill: #3b78c3 } rect.wide { fill: #999 } rect:hover { fill: #e07b39 }
"""


def page(report: Report, title: str = "Quantization report") -> str:
    accuracy = report.accuracy_table()
    parts = [f"<p>{element('strong', report.verdict())}</p>", table(report.cost_table(), 2)]
    parts += [table(accuracy, len(accuracy[0]) - 1)] if accuracy[1:] else []
    parts += [element("p", note) for note in report.notes()]
    for key, graph in report.signatures.items():
        parts += _layers(graph, f" in {key}" if report.others else "", report.scheme.activations.name)
    return document(title, parts, _STYLE)


def _layers(graph: GraphReport, where: str, dtype: str) -> Iterator[str]:
    if graph.accuracy:
        yield element("h2", f"Where the noise comes from{where}")
        yield element("p", "Each layer's share of the noise in the results, in running order. Grey ones were widened.")
        yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Share of noise by layer">'
        yield from _plot(
            graph.layers, {"float32"} if dtype in ("int16", "float32") else {"float32", "int16", "dynamic8"}
        )
        yield "</svg>"
    yield element("h2", f"Layers{where}, noisiest first" if graph.accuracy else f"Layers{where}")
    if graph.accuracy:
        yield element("p", '"Alone" estimates the signal to noise of the results if only that layer were quantized.')
    yield table(graph.layer_table(), 2)


def _plot(layers: Sequence[LayerNoise], wide: Container[str]) -> Iterator[str]:
    """One bar for each layer, over a scale of whole percents."""
    percents = max(1, math.ceil(100 * max((layer.share for layer in layers), default=0) / _LEVELS))
    floor = _HEIGHT - _MARGIN
    unit = (floor - 10) / (percents * _LEVELS)
    for percent in range(0, percents * _LEVELS + 1, percents):
        y = floor - percent * unit
        yield f'<line x1="{_MARGIN}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text x="{_MARGIN - 8}" y="{y + 4:.1f}" text-anchor="end">{percent}%</text>'
    pitch = (_WIDTH - _MARGIN) / max(1, len(layers))
    for at, layer in enumerate(sorted(layers, key=lambda layer: layer.index)):
        x, height = _MARGIN + at * pitch, 100 * layer.share * unit
        kind = ' class="wide"' if layer.dtype in wide else ""
        label = text(f"node {layer.index}, {layer.operator} {layer.name}: {layer.share:.1%}")
        yield f'<rect{kind} x="{x:.1f}" y="{floor - height:.1f}" width="{0.8 * pitch:.2f}" height="{height:.1f}">'
        yield f"<title>{label}</title></rect>"
        if at % math.ceil(len(layers) / 12) == 0:
            yield f'<text x="{x + 0.4 * pitch:.1f}" y="{floor + 16}" text-anchor="middle">{layer.index}</text>'
    yield f'<text x="{(_WIDTH + _MARGIN) / 2}" y="{floor + 38}" text-anchor="middle">node</text>'
