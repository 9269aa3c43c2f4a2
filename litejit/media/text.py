"""Text: reading it from users' files, showing it so that it stays text, and writing sizes and times."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO

from rich import filesize

Table = Sequence[Sequence[str]]  # the first row has the headings

# Control characters, line separators, overrides of the writing direction, and the surrogates of undecodable names.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_DELIMITERS = "\t;|,"
_PEEK = 20  # lines


def printable(text: str) -> str:
    """Text from a user's file, with anything that a terminal would obey written as an escape."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def file_size(size: int) -> str:
    return filesize.decimal(size, precision=2)


def duration(seconds: float) -> str:
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def cell(text: str) -> str:
    """Text that a spreadsheet will not take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def lines(file: IO[bytes]) -> Iterator[str]:
    """The lines of a UTF-8 file. Another encoding is refused as such."""
    try:
        for line in io.TextIOWrapper(file, "utf-8-sig"):
            if "\0" in line:
                raise ValueError("it contains NUL characters, as UTF-16 does; save it as UTF-8")
            yield line
    except UnicodeDecodeError as error:
        wide = error.object.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        raise ValueError(f"its encoding is {'UTF-16, ' if wide else ''}not UTF-8; save it as UTF-8") from None


def table(file: IO[bytes]) -> Iterator[tuple[int, list[str]]]:
    """The line number and the trimmed cells of each row of a CSV, without empty rows or titles above the table."""
    rest = _rows(lines(file))
    first = list(islice(rest, _PEEK))
    narrow = [sum(map(bool, cells)) == 1 for _, cells in first]
    return chain(first[narrow.index(False) :] if 2 * sum(narrow) < len(narrow) else first, rest)


def _rows(rest: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    first = list(islice(rest, _PEEK))
    # The delimiter is what most lines have. At a tie it is not the comma, which names and decimals hold too.
    counts = {mark: sum(mark in line for line in first) for mark in _DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__) if any(counts.values()) else ","
    reader = csv.reader(chain(first, rest), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [text.strip() for text in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from error
