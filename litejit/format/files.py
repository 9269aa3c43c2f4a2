"""Saving a file so that it is either whole or as it was and nothing else is lost, and wording why that failed."""

from __future__ import annotations

import mmap
import os
import re
import shutil
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

File = str | os.PathLike[str]

# What NumPy and zipfile raise for a damaged .npy or .npz.
ARRAY_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class FileType(NamedTuple):
    """A file is of this type if its content starts with the pattern `magic`, or if its name has the `suffix`."""

    name: str
    magic: bytes
    suffix: str | None = None


TFLITE = FileType("a .tflite model", rb"....TFL3", ".tflite")
NPY = FileType("an .npy file", rb"\x93NUMPY", ".npy")
NPZ = FileType("an .npz file", rb"PK.*\.npy", ".npz")
CSV = FileType("a CSV file", rb"\w+(,\w+)+\r?\n", ".csv")
JSON = FileType("a JSON file", rb'\[?\s*\{\s*"', ".json")
HTML = FileType("an HTML page", rb"<!DOCTYPE html>", ".html")
RAW = FileType("a .bin file", rb"(?!)", ".bin")  # no content shows that a file holds raw values
# A header or an object file of the same name is more likely the user's own than not, so a suffix shows nothing.
EXPORTED_HEADER = FileType("a header that litejit wrote", rb"/\* Written by litejit ")
EXPORTED_OBJECT = FileType(
    "an object file that litejit wrote", rb"(\x7fELF|\xcf\xfa\xed\xfe|\x64\x86).*litejit_model\0"
)
EXPORTED_WASM = FileType("a .wasm file that litejit wrote", rb"\0asm\x01\0{4}.{2,6}litejit\.")
EXPORTED_SCRIPT = FileType("a script that litejit wrote", EXPORTED_HEADER.magic)


def reason(error: Exception) -> str:
    """An error's words, without the number and the path that an OSError adds."""
    return getattr(error, "strerror", None) or str(error)


def check_outputs(*outputs: tuple[File | None, FileType], inputs: Iterable[File | None] = ()) -> None:
    """Refuse, before a long job, a path that is mistyped, an input, another output, or a file of another type.

    None stands for a file that was not asked for.
    """
    taken = [(Path(path), "it is also an input") for path in inputs if path]
    for path, kind in ((Path(path), kind) for path, kind in outputs if path):
        if path.exists() and not path.is_file() and not path.is_dir():  # a device or a pipe, where nothing is lost
            continue
        if problem := next((why for other, why in taken if _same(path, other)), None) or _obstacle(path, kind):
            raise ValueError(f"cannot write {path}: {problem}")
        taken.append((path, "it is named for two outputs"))


def _same(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()


def _obstacle(path: Path, kind: FileType) -> str | None:
    if not path.parent.is_dir():
        return f"there is no folder {path.parent}"
    if path.is_dir():
        return "it is a folder"
    if not path.exists() or not path.stat().st_size or path.resolve().suffix.lower() == kind.suffix:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        matches = re.match(kind.magic, content, re.DOTALL) is not None
    return None if matches else f"it exists and is not {kind.name}; remove it, or choose another name"


def write_atomically(path: File, content: bytes) -> None:
    target = Path(path)
    try:
        if target.exists() and not target.is_file():  # a device or a pipe, which must not be replaced
            target.write_bytes(content)
        else:
            _replace(target.resolve(), content)
    except OSError as error:
        raise ValueError(f"cannot write {os.fspath(path)}: {reason(error)}") from error


def _replace(target: Path, content: bytes) -> None:
    draft = target.with_name(f".litejit-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
