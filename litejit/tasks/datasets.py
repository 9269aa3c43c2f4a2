"""Examples and their truths, one at a time: from a folder, from NumPy's files, or from a CSV."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from litejit.api.model import Model
from litejit.format.files import File, reason
from litejit.media import arrays, folders, images, sound, text
from litejit.tasks.feeding import suffixes_in
from litejit.tasks.truth import Truth

_TRUTH_NAMES = ("label", "labels", "y", "class", "classes", "truth", "target", "targets", "category")
_ROW_NAMES = ("", "id", "index")


class Example(NamedTuple):
    name: str
    truth: Truth | None
    content: str | Sequence[np.ndarray] | Sequence[str]  # a file, an array for each input, or a row's numbers as text


class Dataset(NamedTuple):
    """Gone through once to count it and find its truths, and then again as it is used."""

    examples: Callable[[], Iterator[Example]]
    length: int
    truths: set[Truth]


def open_dataset(data: File, model: Model, truth: str | None = None) -> Dataset:
    """`truth` names the array or the column that holds it, where that is not plain."""
    suffix, path = Path(data).suffix.lower(), os.fspath(data)
    if os.path.isdir(path):
        if truth is not None:
            raise ValueError("--truth names an array or a column; in a folder, the truth is each inner folder's name")
        suffixes = suffixes_in(path, model)
        return _surveyed(path, lambda _: _in_folder(path, suffixes))
    if suffix in arrays.SUFFIXES:
        return _surveyed(path, lambda whole: _in_arrays(path, model.input_names, truth, whole))
    if suffix in (".csv", ".tsv"):
        return _surveyed(path, lambda _: _in_table(path, model, truth))
    problem = "is none of these" if os.path.exists(path) else "does not exist"
    raise ValueError(f"the data is a folder, an .npz, an .npy or a CSV, and {path} {problem}")


def _surveyed(path: str, examples: Callable[[bool], Iterator[Example]]) -> Dataset:
    """`examples` is told whether their contents are needed."""
    count, truths = 0, set[Truth]()
    for example in examples(False):
        count += 1
        truths.update(() if example.truth is None else [example.truth])
    if not count:
        raise ValueError(f"there are no examples in {path}")
    return Dataset(lambda: examples(True), count, truths)


def _in_folder(folder: str, suffixes: Collection[str]) -> Iterator[Example]:
    start = len(os.path.join(folder, ""))
    for path in folders.walk(folder, suffixes):
        first, below, _ = path[start:].partition(os.sep)
        yield Example(path[start:], first if below else None, path)


def _in_arrays(path: str, inputs: Sequence[str], truth: str | None, whole: bool) -> Iterator[Example]:
    with arrays.open_stacks(path) as stacks:
        names, truth = _array_names(path, list(stacks), inputs, truth)
        lengths = {name: stacks[name].length for name in [*names, *([] if truth is None else [truth])]}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the arrays of {path} must have equally many rows, but they have {lengths}")
        contents = zip(*(stacks[name].rows for name in names), strict=True) if whole else repeat(())
        truths: Iterable[Truth | None] = repeat(None) if truth is None else map(_truth_of, stacks[truth].rows)
        for row, known, content in zip(range(lengths[names[0]]), truths, contents, strict=False):
            yield Example(f"row {row}", known, content)


def _array_names(path: str, names: list[str], inputs: Sequence[str], truth: str | None) -> tuple[list[str], str | None]:
    """Those of the inputs, and that of the truth."""
    if truth is not None and truth not in names:
        raise ValueError(f"{path} has no array {truth!r}; it has {names}")
    if truth is None and len(names) > len(inputs):
        spare = [name for name in names if name not in inputs]
        usual = [name for name in spare if name.lower() in (*_TRUTH_NAMES, f"arr_{len(inputs)}")]
        paired = [name for name in spare if _partner(name) in names]
        truth = next((found[0] for found in (usual, paired, spare) if len(found) == 1), None)
    rest = [name for name in names if name != truth]
    if set(inputs) <= set(rest):
        return list(inputs), truth
    if len(inputs) == 1 and truth and _partner(truth) in rest:
        return [_partner(truth)], truth
    if len(rest) == len(inputs) and (len(rest) == 1 or all(name.startswith("arr_") for name in rest)):
        return rest, truth
    raise ValueError(
        f"{path} has the arrays {names}, and the model the inputs {list(inputs)}. "
        "Name the arrays after those, or the truth's with --truth"
    )


def _partner(truth: str) -> str:
    """The inputs that go with such an array as y_test or test_labels."""
    return f"x{truth[1:]}" if truth.startswith("y") else truth.replace("labels", "images") if "labels" in truth else "/"


def _truth_of(row: np.ndarray) -> Truth:
    """A name, a number, or a row with a one at the class."""
    if row.size != 1:
        if row.ndim != 1 or row.dtype.kind in "SU" or np.count_nonzero(row) != 1 or row.max() != 1:
            raise ValueError(
                f"a truth is a class's name or number, or a one among zeros, not {row.dtype}{list(row.shape)}"
            )
        return int(row.argmax())
    if isinstance(value := row.item(), str | bytes):
        return value.decode() if isinstance(value, bytes) else value
    if not float(value).is_integer():
        raise ValueError(f"the truth {value} is not the number of a class")
    return int(value)


def _in_table(path: str, model: Model, truth: str | None) -> Iterator[Example]:
    """Each row names a file, relative to the table, or has the numbers of the model's one input."""
    try:
        with open(path, "rb") as file:
            rows = text.table(file)
            if (first := next(rows, None)) is None:
                return
            second = next(rows, None)
            headed = _is_heading(first[1], second and second[1])
            if headed and second is None:
                return
            body = chain([] if headed else [first], [second] if second else [], rows)
            headings = [cell.lower() if headed else "?" for cell in first[1]]
            columns = _Columns.of(headings, (second or first)[1], model.inputs[0].size, truth)
            for line, cells in body:
                yield columns.example(os.path.dirname(path), line, cells + [""] * (len(headings) - len(cells)))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {reason(error)}") from error


def _is_heading(cells: list[str], below: list[str] | None) -> bool:
    """It has words where the row below has a file or a number, or it has the truth's usual heading."""
    if any(map(_is_file, cells)):
        return False
    above_values = (
        _is_file(b) or (_is_number(b) and not _is_number(a)) for a, b in zip(cells, below or [], strict=False) if a
    )
    return any(cell.lower() in _TRUTH_NAMES for cell in cells) or any(above_values) or cells[:3] == ["0", "1", "2"]


class _Columns(NamedTuple):
    file: int | None
    values: list[int]
    truth: int | None

    @classmethod
    def of(cls, headings: list[str], sample: list[str], size: int, truth: str | None) -> _Columns:
        sample = sample + [""] * len(headings)
        file = next((at for at in range(len(headings)) if _is_file(sample[at])), None)
        rest = [at for at, heading in enumerate(headings) if at != file and heading not in _ROW_NAMES]
        found = [at for name in ([truth.lower()] if truth else _TRUTH_NAMES) for at in rest if headings[at] == name]
        if truth and not found:
            if not (truth.isdecimal() and 1 <= int(truth) <= len(headings)):
                raise ValueError(f"it has no column {truth!r}")
            found = [int(truth) - 1]
        needed = size if file is None else 0
        if not truth and len(rest) == needed:  # a column named y can be a feature too
            return cls(file, rest, None)
        if not found and len(rest) == needed + 1:
            found = rest if file is not None else [at for at in rest if not _is_number(sample[at])]
        if file is None and len(set(rest) | set(found[:1])) != size + 1:
            raise ValueError(
                f"it names no files, and its {len(rest)} columns are not the {size} values of the input and a truth"
            )
        if not found:
            raise ValueError(
                "it is not clear which column has the truth; give --truth its heading, or its number from 1"
            )
        return cls(file, [at for at in rest if at != found[0]], found[0])

    def example(self, folder: str, line: int, cells: list[str]) -> Example:
        truth = None if self.truth is None else cells[self.truth] or None
        if self.file is None:
            return Example(f"line {line}", truth, [cells[at] for at in self.values])
        path = os.path.join(folder, name := cells[self.file])
        return Example(name, truth, path if os.path.exists(path) else path.replace("\\", "/"))


def _is_file(cell: str) -> bool:
    suffix = os.path.splitext(cell)[1].lower()
    return not _is_number(cell) and suffix in {*images.suffixes(), *sound.SUFFIXES, *arrays.SUFFIXES}


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
