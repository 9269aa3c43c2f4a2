"""A report as one HTML page that needs no other file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape

from litejit.quant.report import LayerNoise, Report

_WIDTH, _HEIGHT, _MARGIN = 900, 260, 50
_LEVELS = 4  # labelled lines above the axis
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #8884; text-align: left; white-space: nowrap }
th:nth-last-child(-n+2), td:nth-last-child(-n+2) { text-align: right }
td:nth-child(3) { white-space: normal; overflow-wrap: anywhere }
svg { width: 100% } text { fill: currentColor; font-size: 12px } line { stroke: #8884 }
rect { fill: #3b78c3 } rect.wide { fill: #999 } rect:hover { fill: #e07b39 }
"""


def page(report: Report, title: str = "Quantization report") -> str:
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escape(title)}</h1>
{_table(report.accuracy_table())}
<p>{escape(" ".join(report.notes()))}</p>
<h2>Where the noise comes from</h2>
<p>Each layer's share of the noise in the results, in running order. Grey layers were kept wider than 8 bits.</p>
<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Share of noise by layer">
{"".join(_plot(report.layers))}
</svg>
<h2>Layers, noisiest first</h2>
<p>"Alone" estimates the signal to noise of the results if only that layer were 8-bit.</p>
{_table(report.layer_table())}
</body>
</html>
"""


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return "\n".join(["<table>", row("th", rows[0]), *(row("td", cells) for cells in rows[1:]), "</table>"])


def _plot(layers: Sequence[LayerNoise]) -> Iterator[str]:
    """One bar for each layer, over a scale of whole percents."""
    percents = max(1, math.ceil(100 * max((layer.share for layer in layers), default=0) / _LEVELS))
    floor = _HEIGHT - _MARGIN
    unit = (floor - 10) / (percents * _LEVELS)
    for percent in range(0, percents * _LEVELS + 1, percents):
        y = floor - percent * unit
        yield f'<line x1="{_MARGIN}" x2="{_WIDTH}" y1="{y:.1f}" y2="{y:.1f}"/>'
        yield f'<text x="{_MARGIN - 8}" y="{y + 4:.1f}" text-anchor="end">{percent}%</text>\n'
    pitch = (_WIDTH - _MARGIN) / max(1, len(layers))
    for at, layer in enumerate(sorted(layers, key=lambda layer: layer.index)):
        x, height = _MARGIN + at * pitch, 100 * layer.share * unit
        kind = "" if layer.eight_bit else ' class="wide"'
        label = escape(f"node {layer.index}, {layer.operator} {layer.name}: {layer.share:.1%}")
        yield f'<rect{kind} x="{x:.1f}" y="{floor - height:.1f}" width="{0.8 * pitch:.2f}" height="{height:.1f}">'
        yield f"<title>{label}</title></rect>\n"
        if at % math.ceil(len(layers) / 12) == 0:
            yield f'<text x="{x + 0.4 * pitch:.1f}" y="{floor + 16}" text-anchor="middle">{layer.index}</text>\n'
    yield f'<text x="{(_WIDTH + _MARGIN) / 2}" y="{floor + 38}" text-anchor="middle">node</text>'
