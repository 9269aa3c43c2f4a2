"""The names of a model's classes, from a label file or from the model itself. `labels[i]` names class i."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from litejit.format import attachments, metadata
from litejit.format.files import File, reason
from litejit.graph import Module
from litejit.media import provenance, text, ultralytics

Labels = File | Sequence[str]  # a file, or the names themselves

BACKGROUND = "background"
IMAGENET_CLASSES = 1000  # TensorFlow's models and lists have a background class ahead of these

_NUMBER = re.compile(r"\d{1,6}")
_NUMBERED_ROW = re.compile(r"(\d{1,6})[:\s]\s*(.+)")
_NAME_KEYS = ("display_name", "name", "class_name", "label_name", "label", "class", "category")
_NUMBER_KEYS = ("index", "id", "class_id", "classid", "class_index", "idx", "label", "class")
_MAP_KEYS = ("id2label", "names", "labels", "classes", "class_names", "categories")


def choose(given: Labels | None, module: Module, output: int, classes: int | None) -> list[str]:
    """The user's labels, or else those that the model carries for this output, or else none."""
    if isinstance(given, str | os.PathLike):
        return read(given, classes)
    return list(given) if given is not None else packed(module, output) or []


def read(path: File, classes: int | None = None) -> list[str]:
    """Labels one a row, rows such as "0 person", or a class map in JSON or CSV. `classes` is how many the model has."""
    parse = {".json": _from_json, ".csv": _from_table, ".tsv": _from_table}.get(Path(path).suffix.lower(), _from_rows)
    try:
        if not any(labels := parse(Path(path).read_bytes(), classes)):
            raise ValueError("it has none")
        return labels
    except json.JSONDecodeError as error:
        raise ValueError(f"cannot read labels from {path}: it is not JSON ({error})") from error
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read labels from {path}: {reason(error)}") from error


def packed(module: Module, output: int = 0) -> list[str] | None:
    """The labels that the model carries for one of its outputs, if any."""
    if export := ultralytics.export(module):
        return export.names
    if output == 0 and isinstance(recorded := provenance.read(module).get("labels"), list):
        return list(map(str, recorded))
    name = metadata.label_file(module, output)
    contents = attachments.unpack(module.attachments).get(name) if name else None
    try:
        # TFLite's libraries count every row of a packed file, so its empty rows are not ambiguous.
        return None if contents is None else _rows(contents)
    except ValueError as error:
        raise ValueError(f"cannot read the labels packed in the model, {name}: {error}") from error


def fit(labels: Sequence[str], classes: int) -> list[str]:
    """One label for each class, where only a background class or placeholders set them apart. None stay none."""
    if len(labels) in (0, classes):
        return list(labels)
    if len(named := [label for label in labels if not is_background(label)]) == classes:  # as COCO's 80 of 91
        return named
    if len(labels) == classes + 1 and (classes == IMAGENET_CLASSES or is_background(labels[0])):
        return list(labels[1:])
    if len(labels) == IMAGENET_CLASSES == classes - 1:
        return [BACKGROUND, *labels]
    raise ValueError(f"there are {len(labels)} labels, but the model has {classes} classes")


def is_background(label: str) -> bool:
    return label.strip("_? ").lower() in ("", BACKGROUND, "bg", "dummy", "n/a", "unlabeled")


def _rows(contents: bytes) -> list[str]:
    return [row.strip() for row in "".join(text.lines(io.BytesIO(contents))).rstrip().split("\n")]


def _from_rows(contents: bytes, classes: int | None) -> list[str]:
    rows = _rows(contents)
    labels = [row for row in rows if row]
    matches = [match for row in labels if (match := _NUMBERED_ROW.fullmatch(row))]
    if labels and len(matches) == len(labels) and _are_indices([int(match[1]) for match in matches], classes):
        return _by_number((match.groups() for match in matches), classes)
    if len(labels) in (0, len(rows), classes):
        return labels
    if len(rows) == classes:
        return rows
    if rows.index("") == classes:  # a remark follows the labels
        return rows[:classes]
    raise ValueError(
        f"row {rows.index('') + 1} is empty, and may be either a gap or a class without a name; "
        "remove it, or write ??? there"
    )


def _are_indices(numbers: list[int], classes: int | None) -> bool:
    """As against the start of each name, as in "1 euro", "2 euros", "5 euros"."""
    rising = numbers == sorted(set(numbers))
    return rising and numbers[0] <= 1 and (len(numbers) != classes or numbers[-1] <= classes)


def _by_number(pairs: Iterable[Sequence[Any]], classes: int | None) -> list[str]:
    """Numbers that are left out get empty labels. They may start at 1, which is class 0 unless the model has more."""
    labels: dict[int, str] = {}
    for number, label in pairs:
        if not _NUMBER.fullmatch(str(number)):
            raise ValueError(f"{number!r} is not the number of a class")
        if labels.setdefault(int(number), label) != label:
            raise ValueError(f"class {number} is both {labels[int(number)]!r} and {label!r}")
    last = max(labels, default=0)
    first = 0 if 0 in labels or classes == last + 1 else 1
    return [labels.get(number, "") for number in range(first, last + 1)]


def _from_json(contents: bytes, classes: int | None) -> list[str]:
    found = json.loads("".join(text.lines(io.BytesIO(contents))))
    if isinstance(found, dict):
        found = next((found[key] for key in _MAP_KEYS if isinstance(found.get(key), list | dict)), found)
    if isinstance(found, dict):
        inverted = all(isinstance(value, int) for value in found.values())
        pairs = [(value, key) if inverted else (key, _name(value)) for key, value in found.items()]
        return _by_number(pairs, classes)
    if not isinstance(found, list):
        raise ValueError("it is neither a list of names nor a map between numbers and names")
    if all(isinstance(entry, dict) and entry.keys() & _NUMBER_KEYS[:2] for entry in found):
        return _by_number(((entry.get("index", entry.get("id")), _name(entry)) for entry in found), classes)
    return list(map(_name, found))


def _name(entry: Any) -> str:
    if isinstance(entry, list):  # as ["n01440764", "tench"]
        return " ".join(map(_name, entry))
    if isinstance(entry, dict):
        entry = next((entry[key] for key in _NAME_KEYS if key in entry), entry)
    if not isinstance(entry, str | int):
        raise ValueError(f"{json.dumps(entry)[:60]} is not the name of a class")
    return str(entry).strip()


def _from_table(contents: bytes, classes: int | None) -> list[str]:
    if not (rows := [cells for _, cells in text.table(io.BytesIO(contents))]):
        return []
    headings = [heading.lower().replace(" ", "_") for heading in rows[0]]
    known = not set(headings).isdisjoint(_NAME_KEYS + _NUMBER_KEYS) and not any(map(_NUMBER.fullmatch, headings))
    numbered_below = any(all(_NUMBER.fullmatch(cell) for cell in column[1:]) for column in zip(*rows, strict=False))
    headed = known or (len(headings) > 1 and numbered_below and not any(map(_NUMBER.fullmatch, headings)))
    if headed and (len(headings) > 1 or len(rows) != classes):
        rows = rows[1:]
    columns = {at: [row[at] if at < len(row) else "" for row in rows] for at in range(len(headings))}
    numbers = [at for at, column in columns.items() if len(columns) > 1 and all(map(_NUMBER.fullmatch, column))]
    names = [at for at, column in columns.items() if at not in numbers and (any(column) or headings[at])]
    names = names or numbers[1:]
    name = _column(headings, _NAME_KEYS, names, "names")
    if not (numbers := [at for at in numbers if at != name]):
        return columns[name]
    return _by_number(
        zip(columns[_column(headings, _NUMBER_KEYS, numbers, "numbers")], columns[name], strict=True), classes
    )


def _column(headings: list[str], keys: Sequence[str], candidates: list[int], what: str) -> int:
    named = [at for key in keys for at in candidates if headings[at] == key]
    if not named and len(candidates) != 1:
        raise ValueError(f"it is not clear which column has the classes' {what}; head it {keys[1]!r}")
    return (named or candidates)[0]
