"""Results as CSV and JSON."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from litejit.graph import STRING
from litejit.media.text import cell
from litejit.tasks.results import Box, Finding, Guess, Result, Segment

Record = dict[str, Any]

_KINDS = {
    "classify": ("classes", Guess._fields),
    "detect": ("boxes", Box._fields),
    "segment": ("segments", Segment._fields),
}
_DIGITS = {"score": 6, "area": 6, "left": 1, "top": 1, "right": 1, "bottom": 1}
_FIRST_COLUMNS = ("file", "start", "end", "row", "output", "rank")


def record(result: Result) -> Record:
    """A result in JSON's types. It has the outputs themselves only where their meaning is not known."""
    if result.error is not None:
        return {"file": result.file, "error": result.error}
    if not result.parts:
        return {"file": result.file, **_content(result)}
    parts = [_place(part) | _content(part) for part in result.parts]
    whole = _content(result) if result.found else {}
    return {"file": result.file, **whole, "windows" if result.parts[0].seconds else "rows": parts}


def as_json(records: list[Record]) -> str:
    return json.dumps(records, indent=2) + "\n"


def as_csv(records: list[Record], task: str | None = None) -> str:
    """A row for each class, box or segment, or else for each row of each output, with a column for each value.

    The columns of `task` are there even if no file could be read.
    """
    rows = [row for entry in records for row in _rows(entry)]
    keys = dict.fromkeys(key for row in rows for key in row) | (_blank(_KINDS[task][1]) if task in _KINDS else {})
    columns = [key for key in _FIRST_COLUMNS if key in keys] or ["file"]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, *(key for key in keys if key not in (*columns, "error")), "error"])
    writer.writeheader()
    writer.writerows({key: cell(x) if isinstance(x, str) else x for key, x in row.items()} for row in rows)
    return text.getvalue()


def _place(part: Result) -> Record:
    return {"start": round(part.seconds[0], 6), "end": round(part.seconds[1], 6)} if part.seconds else {}


def _content(result: Result) -> Record:
    if not result.found:
        return {"outputs": {name: _values(values) for name, values in result.outputs.items()}}
    several = len(result.found) > 1
    entries = [
        ({"output": name} if several else {}) | _fields(x) for name, found in result.found.items() for x in found
    ]
    return {_KINDS[result.task][0]: entries}


def _fields(finding: Finding) -> Record:
    fields = {"class" if key == "number" else key: value for key, value in finding._asdict().items()}
    return fields | {key: _finite(round(fields[key], digits)) for key, digits in _DIGITS.items() if key in fields}


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _values(array: np.ndarray) -> Any:
    if array.dtype.kind in "iub":
        return array.tolist()
    if array.dtype == STRING:
        items: list[Any] = [item.decode(errors="backslashreplace") for item in array.flat]
    else:  # by way of text, which has no more digits than the type does
        items = [str(item) if array.dtype.kind == "c" else _finite(float(str(item))) for item in array.flat]
    return np.array(items, object).reshape(array.shape).tolist()


def _rows(entry: Record) -> Iterator[Record]:
    parts = entry.get("windows") or [{"row": at} | row for at, row in enumerate(entry.get("rows", []))] or [entry]
    for part in parts:
        start = {"file": entry["file"]} | {key: part[key] for key in ("start", "end", "row", "error") if key in part}
        for name, values in part.get("outputs", {}).items():
            yield from (start | {"output": name} | cells for cells in _cells(np.array(values, object)))
        for key, fields in _KINDS.values():
            ranks: dict[str | None, int] = {}
            for finding in part.get(key, []):
                rank = ranks[finding.get("output")] = ranks.get(finding.get("output"), 0) + 1
                yield start | {"rank": rank} | finding
            if part.get(key) == []:  # the file still has its row, and the table its columns
                yield start | _blank(fields)
        if "error" in part:
            yield start


def _cells(values: np.ndarray) -> Iterator[Record]:
    """One row of an output's values, or one for each index of its first axis if it has several, as a batch does."""
    batched = values.ndim > 1 and len(values) > 1
    columns = list(map(str, range(values[0].size if batched else values.size)))
    for at, row in enumerate(values if batched else [values]):
        yield ({"row": at} if batched else {}) | dict(zip(columns, row.flat, strict=True))


def _blank(fields: tuple[str, ...]) -> Record:
    return dict.fromkeys(["rank", "class", *fields[1:]])
