"""MediaPipe's .task files: zip archives of models, and of other such archives. One of them is BUNDLE.task:NAME."""

from __future__ import annotations

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from litejit.format.files import TFLITE, File, reason
from litejit.graph import limits

_MEMBER = re.compile(r"(.+\.task):(.+)", re.IGNORECASE | re.DOTALL)


def is_bundle(path: File) -> bool:
    return Path(path).suffix.lower() == ".task" and os.path.isfile(path)


def sizes(path: File) -> dict[str, int]:
    """Each model's name, and its size in bytes."""
    return {name: member.file_size for name, member, _ in _models(path)}


def source(path: File) -> str | bytes:
    """The model that BUNDLE.task:NAME names, or a bundle's only one. Any other path stays as it is."""
    match = None if os.path.exists(path) else _MEMBER.fullmatch(os.fspath(path))
    if not match and not is_bundle(path):
        return os.fspath(path)
    bundle, wanted = match.groups() if match else (os.fspath(path), None)
    names = list(sizes(bundle))
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if wanted in (None, PurePosixPath(name).name, PurePosixPath(name).stem)]
    if len(found) != 1:
        problem = f"has {len(found) or 'no'} models" + (f" named {wanted!r}" if wanted else "")
        raise ValueError(f"{bundle} {problem}. Name one of these:" + "".join(f"\n  {bundle}:{name}" for name in names))
    return next(content for _, _, content in _models(bundle, read=found[0]) if content)


def _models(path: File, read: str | None = None) -> Iterator[tuple[str, zipfile.ZipInfo, bytes]]:
    try:
        with open(path, "rb") as file:
            models = list(_members(file, read))
    except OSError as error:
        raise ValueError(f"cannot open {os.fspath(path)!r}: {reason(error)}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is not a whole MediaPipe bundle: {error}") from error
    if not models:
        raise ValueError(f"{path} has no .tflite model in it")
    return iter(models)


def _members(file: IO[bytes], read: str | None, folder: str = "") -> Iterator[tuple[str, zipfile.ZipInfo, bytes]]:
    """Each model's name and entry, with the content of the one named `read`."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name, nested = folder + member.filename, not folder and member.filename.endswith(".task")
            # zipfile puts no bound on the output of the other methods.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} is neither stored nor deflated")
            if member.compress_type != zipfile.ZIP_STORED and member.file_size > limits.MAX_UNPACKED_BYTES:
                raise ValueError(f"{name} unpacks to more than {limits.MAX_UNPACKED_BYTES:,} bytes")
            with archive.open(member) as content:
                if nested:
                    yield from _members(io.BytesIO(content.read(member.file_size)), read, f"{name}/")
                elif re.match(TFLITE.magic, start := content.read(8), re.DOTALL):
                    yield name, member, start + content.read(member.file_size) if name == read else b""
