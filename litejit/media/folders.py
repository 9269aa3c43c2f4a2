"""Finding the files of one kind in a folder."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from litejit.format.files import File


def walk(folder: File, suffixes: Collection[str], _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files in a folder and those below it, in order, hidden ones aside. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in _above:
        return
    for name in visible(folder):
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            yield from walk(path, suffixes, _above | {real})
        elif os.path.splitext(name)[1].lower() in suffixes:
            yield path


def visible(folder: File) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))
