"""The frame of a report as one HTML page that needs no other file. Text passes through `text`; the rest is markup."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from litejit.media.text import Table, printable

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 66rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #8884; text-align: left; vertical-align: top }
th { overflow-wrap: normal }
.figure { text-align: right; white-space: nowrap }
"""


def text(words: str) -> str:
    """Any text as markup that shows it, in an element or in a quoted attribute."""
    return html.escape(printable(words))


def document(title: str, parts: Iterable[str], style: str = "") -> str:
    """A page under a title, of parts that are markup already."""
    body = "\n".join(parts)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(title)}</title>
<style>{_STYLE}{style}</style>
</head>
<body>
<h1>{text(title)}</h1>
{body}
</body>
</html>
"""


def element(tag: str, words: str) -> str:
    return f"<{tag}>{text(words)}</{tag}>"


def table(rows: Table, figures: int = 0) -> str:
    """The first row has the headings, and the last `figures` columns are aligned to the right."""
    kinds = [""] * (len(rows[0]) - figures) + [' class="figure"'] * figures

    def row(tag: str, cells: Sequence[str]) -> str:
        return "".join(f"<{tag}{kind}>{text(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))

    body = "\n".join(f"<tr>{row('td' if at else 'th', cells)}</tr>" for at, cells in enumerate(rows))
    return f'<div class="table"><table>\n{body}\n</table></div>'
