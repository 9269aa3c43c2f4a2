"""Printing tables."""

from __future__ import annotations

from rich.console import Console
from rich.table import Column, Table

from litejit.media import text


def console(stderr: bool = False) -> Console:
    """A console that prints strings as they are, with no markup, and does not wrap what goes to a file or pipe."""
    result = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not result.is_terminal:
        result.width = 1000
    return result


def table(rows: text.Table, figures: int = 0) -> Table:
    """The first row has the headings. The last `figures` columns are aligned to the right, and are never folded."""
    headings, *body = ([text.printable(cell) for cell in row] for row in rows)
    words = len(headings) - figures
    columns = [Column(heading, overflow="fold") for heading in headings[:words]]
    columns += [Column(heading, justify="right", no_wrap=True) for heading in headings[words:]]
    result = Table(*columns, box=None, pad_edge=False)
    for row in body:
        result.add_row(*row)
    return result
