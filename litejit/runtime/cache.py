"""The disk cache of compiled programs.

An entry is one file: a checksum, the length of a JSON header, the header, and the arrays and objects that it points to.
The cache only ever saves time. An entry that cannot be read, trusted or written counts as missing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import stat
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import platformdirs
import xxhash

from litejit.codegen import isa
from litejit.delegate import aligned
from litejit.delegate.aligned import LINE
from litejit.delegate.cpu.program import Program, StepInfo

MAX_BYTES = 1 << 30

_CHECKSUM_BYTES = 16
_HEADER_START = _CHECKSUM_BYTES + 8
_SUFFIX = ".litejit"


class Entry(NamedTuple):
    layout: Any  # what the caller needs besides the programs, as JSON values
    programs: Sequence[Program]


def directory() -> Path:
    return Path(os.environ.get("LITEJIT_CACHE_DIR") or platformdirs.user_cache_dir("litejit", appauthor=False))


def load(key: str) -> Entry | None:
    path = _path(key)
    try:
        content = _read_private(path)
    except OSError:
        return None
    if content[:_CHECKSUM_BYTES].tobytes() != _checksum(path, [content[_CHECKSUM_BYTES:].data]):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # eviction goes by modification time
    return _decode(content)


def store(key: str, entry: Entry) -> None:
    path, pieces = _path(key), _encode(entry)
    if sum(map(len, pieces)) > MAX_BYTES:
        return
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Not `write_atomically`: an entry must be private, and its checksum makes syncing needless.
        # A draft has an entry's suffix, so that one left by a killed process is evicted like any other.
        descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_checksum(path, pieces), *pieces])
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict()


def entries() -> dict[Path, int]:
    """The size of each entry, the one used last first."""
    found = {}
    for path in directory().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process evicted it
            found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def clear() -> None:
    for path in entries():
        path.unlink(missing_ok=True)


def _evict() -> None:
    total = 0
    for path, size in entries().items():
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def _path(key: str) -> Path:
    return directory() / (xxhash.xxh3_128_hexdigest(f"{key} {_environment()}".encode()) + _SUFFIX)


@functools.cache
def _environment() -> str:
    """Everything besides the key that decides what the compiler writes: litejit's own code, LLVM and the CPU."""
    code = xxhash.xxh3_128()
    # With pathlib, this loop would be a third of a warm start.
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    code.update(file.read())
    return f"{code.hexdigest()} {isa.host_fingerprint()}"


def _checksum(path: Path, pieces: Sequence[bytes | memoryview]) -> bytes:
    # The name is hashed too, so that a sound entry under another's name is refused.
    checksum = xxhash.xxh3_128(path.name.encode())
    for piece in pieces:
        checksum.update(piece)
    return checksum.digest()


def _read_private(path: Path) -> np.ndarray:
    """An entry holds machine code, so it is read only if no other user can have written it."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        shared = hasattr(os, "geteuid") and (
            status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        )
        if shared or status.st_size > 2 * MAX_BYTES:
            raise PermissionError(f"{path} was not written by this user's litejit")
        content = aligned.empty((status.st_size,), np.dtype(np.uint8))
        file.readinto(content.data)
    return content


def _encode(entry: Entry) -> list[bytes | memoryview]:
    body: list[bytes | memoryview] = []
    length = 0

    def place(data: bytes | memoryview) -> tuple[int, int]:
        nonlocal length
        start, padding = length, bytes(-len(data) % LINE)
        body.extend((data, padding))
        length += len(data) + len(padding)
        return start, start + len(data)

    def describe(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [place(value.ravel().view(np.uint8).data), value.dtype.str, value.shape]
        if name == "objects":
            return [place(code) for code in value]
        return [dataclasses.asdict(step) for step in value] if name == "steps" else value

    programs = [{name: describe(name, value) for name, value in vars(program).items()} for program in entry.programs]
    header = json.dumps({"layout": entry.layout, "programs": programs}, default=np.generic.item).encode()
    header += b" " * (-(_HEADER_START + len(header)) % LINE)
    return [len(header).to_bytes(8, "little"), header, *body]


def _decode(content: np.ndarray) -> Entry:
    header_end = _HEADER_START + int.from_bytes(content[_CHECKSUM_BYTES:_HEADER_START].tobytes(), "little")
    header, body = json.loads(content[_HEADER_START:header_end].tobytes()), content[header_end:]

    def array(span: list[int], dtype: str, shape: list[int]) -> np.ndarray:
        return body[slice(*span)].view(dtype).reshape(shape)

    def program(fields: dict[str, Any]) -> Program:
        fields = _with_tuples(fields)
        fields.update(
            objects=tuple(body[slice(*span)].tobytes() for span in fields["objects"]),
            weights=array(*fields["weights"]),
            schedule=array(*fields["schedule"]),
            steps=tuple(StepInfo(**_with_tuples(step)) for step in fields["steps"]),
        )
        return Program(**fields)

    return Entry(header["layout"], [program(fields) for fields in header["programs"]])


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
