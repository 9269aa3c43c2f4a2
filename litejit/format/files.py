"""Saving a file so that it is either whole or as it was, and saying why one cannot be read or written."""

from __future__ import annotations

import os
import shutil
import tokenize
import uuid
import zipfile
import zlib
from pathlib import Path

# What NumPy and zipfile raise for a damaged .npy or .npz.
ARRAY_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


def reason(error: Exception) -> str:
    """An error's words, without the number and the path that an OSError adds."""
    return getattr(error, "strerror", None) or str(error)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Catch a mistyped path before a long job, rather than after it."""
    if not (folder := Path(path).parent).is_dir():
        raise ValueError(f"cannot write {os.fspath(path)}: there is no folder {folder}")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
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
