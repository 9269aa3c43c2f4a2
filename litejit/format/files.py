"""Saving a file so that it is either whole or as it was."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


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
        raise ValueError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error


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
