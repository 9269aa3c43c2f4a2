"""The names of a model's classes, from a label file or from the model itself. `labels[i]` names class i."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path

from litejit.format import attachments, metadata
from litejit.format.files import reason
from litejit.graph import Module

_NUMBERED_ROW = re.compile(r"(\d{1,6})[:\s]\s*(.+)")


def read(path: str | os.PathLike[str], classes: int | None = None) -> list[str]:
    """A UTF-8 file with one label a row, or with rows such as "0 person". `classes` is how many the model has."""
    try:
        return _parse(Path(path).read_bytes(), classes)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read labels from {path}: {reason(error)}") from error


def packed(module: Module, output: int = 0) -> list[str] | None:
    """The labels that the model carries for one of its outputs, if any."""
    name = metadata.label_file(module, output)
    contents = attachments.unpack(module.attachments).get(name) if name else None
    if contents is None:
        return None
    # TFLite's libraries count every row of a packed file, so its empty rows are not ambiguous.
    return _rows(contents)


def _parse(contents: bytes, classes: int | None) -> list[str]:
    rows = _rows(contents)
    labels = [row for row in rows if row]
    if not labels:
        raise ValueError("it has none")
    if (numbered := _numbered(labels)) is not None:
        return numbered
    if len(labels) in (len(rows), classes):
        return labels
    if len(rows) == classes:
        return rows
    raise ValueError(
        f"row {rows.index('') + 1} is empty, and may be either a gap or a class without a name; "
        "remove it, or write ??? there"
    )


def _rows(contents: bytes) -> list[str]:
    try:
        text = io.TextIOWrapper(io.BytesIO(contents), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError("the labels are not UTF-8 text; save them as UTF-8") from None
    if "\0" in text:
        raise ValueError("the labels contain NUL characters, as UTF-16 does; save them as UTF-8")
    return [row.strip() for row in text.rstrip().split("\n")]


def _numbered(rows: list[str]) -> list[str] | None:
    """Rows that all begin with a rising index, from 0 on. Numbers that are left out get empty labels."""
    matches = [match for row in rows if (match := _NUMBERED_ROW.fullmatch(row))]
    labels = {int(match[1]): match[2] for match in matches}
    if len(labels) != len(rows) or list(labels) != sorted(labels) or 0 not in labels:
        return None
    return [labels.get(index, "") for index in range(max(labels) + 1)]
