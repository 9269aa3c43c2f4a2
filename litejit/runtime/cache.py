"""The disk cache. It only ever saves time: what cannot be read, trusted or written counts as missing.

An entry is a checksum and a pickle. Its large arrays are blobs: files named by the digest of their bytes, which entries
share and which are mapped, not read. Entries hold machine code, so a file is used only if no other user can have
written it, and unpickling adds no risk to that.
"""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import pickle
import stat
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy as np
import platformdirs
import xxhash

from litejit.codegen import isa

MAX_BYTES = 2 << 30
LEAST_BLOB = 1 << 16  # bytes

_CHECKSUM_BYTES = 16
_SUFFIX = ".litejit"
_arrays: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()  # the blobs that this process has in memory
_unlisted: dict[Path, int] = {}  # the bytes that it has written to a folder since it last listed that


def directory() -> Path:
    if chosen := os.environ.get("LITEJIT_CACHE_DIR"):
        return Path(chosen)
    with contextlib.suppress(KeyError, RuntimeError):
        if (usual := Path(platformdirs.user_cache_dir("litejit", appauthor=False))).is_absolute():
            return usual
    raise FileNotFoundError("this user has no home folder for the cache; set LITEJIT_CACHE_DIR")


def load(key: str) -> Any:
    with contextlib.suppress(OSError), _open(name := _name(key)) as file:
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if checksum == _checksum(name, content):
            return _Unpickler(io.BytesIO(content)).load()
    return None


def store(key: str, value: Any) -> None:
    name, content = _name(key), io.BytesIO()
    with contextlib.suppress(OSError):
        _Pickler(content).dump(value)
        _write([_checksum(name, content.getvalue()), content.getvalue()], name).close()


def map_blob(digest: str) -> mmap.mmap:
    """Its bytes are not checked against the digest."""
    with _open(digest) as file:
        return _map(file)


def add_blob(chunks: Iterable[bytes]) -> mmap.mmap:
    with _write(chunks) as file:
        return _map(file)


def entries() -> dict[Path, int]:
    """The size of each entry and blob, the one used last first."""
    found = {}
    for path in directory().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError, PermissionError):  # another process has evicted it, or is at it
            found[path] = path.stat()
    return {path: found[path].st_size for path in sorted(found, key=lambda path: -found[path].st_mtime_ns)}


def clear(keeping: int = 0) -> None:
    """Remove all but the files used last that fit in `keeping` bytes."""
    for path, size in entries().items():
        if 0 < size <= keeping:
            keeping -= size
        elif size or not keeping:  # an empty one is a draft that has only just been begun
            with contextlib.suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is mapped
                path.unlink()


class _Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blobs: dict[int, tuple[np.ndarray, str]] = {}  # by `id`, as each layer refers to its segment of weights

    def persistent_id(self, value: Any) -> tuple[str, np.dtype, tuple[int, ...]] | None:
        if type(value) is not np.ndarray or value.nbytes < LEAST_BLOB or value.dtype.hasobject:
            return None
        if id(value) not in self.blobs:
            flat = (value.dtype, value.ndim, value.flags.c_contiguous) == (np.uint8, 1, True)
            content = value if flat else np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            self.blobs[id(value)] = value, (digest := xxhash.xxh3_128_hexdigest(content.data))
            try:
                _checked(digest)
            except OSError:
                _write([content.data], digest).close()
            _arrays.setdefault(digest, content)
        return self.blobs[id(value)][1], value.dtype, value.shape


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, saved: Any) -> np.ndarray:
        digest, dtype, shape = saved
        if (content := _arrays.get(digest)) is None:
            content = _arrays[digest] = np.frombuffer(_checked(digest), np.uint8)
        return content if (dtype, shape) == (content.dtype, content.shape) else content.view(dtype).reshape(shape)


def _checked(digest: str) -> mmap.mmap:
    with _open(digest) as file:
        if digest_of(file) != digest:
            raise OSError(f"the blob {digest} is damaged")
        return _map(file)


def digest_of(file: BinaryIO) -> str:
    state = xxhash.xxh3_128()
    for chunk in chunks_of(file):
        state.update(chunk)
    return state.hexdigest()


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(functools.partial(file.read, LEAST_BLOB), b"")


def _map(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


@contextlib.contextmanager
def _open(name: str) -> Iterator[BinaryIO]:
    path = directory() / (name + _SUFFIX)
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        shared = hasattr(os, "geteuid") and (
            status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        )
        if shared or not status.st_size:
            raise PermissionError(f"{path} was not written by this user's litejit")
        with contextlib.suppress(OSError):
            path.touch()  # eviction goes by modification time
        yield file


def _write(chunks: Iterable[bytes | memoryview], name: str = "") -> BinaryIO:
    """Write a file, by default under its digest, and give it open for reading. Files are replaced, never changed."""
    directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    # A draft has an entry's suffix, so that one left by a killed process is evicted like any other.
    descriptor, draft = tempfile.mkstemp(_SUFFIX, "draft-", directory())
    try:
        with open(descriptor, "w+b") as file:
            file.writelines(chunks)
            path = directory() / ((name or digest_of(file)) + _SUFFIX)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    written = path.open("rb")
    _evict(os.fstat(written.fileno()).st_size)
    return written


def _evict(added: int) -> None:
    """Listing a full cache takes longer than a write, so a process does it at its first, and then seldom."""
    folder = directory()
    _unlisted[folder] = _unlisted.get(folder, MAX_BYTES) + added
    if _unlisted[folder] > MAX_BYTES // 256:
        _unlisted[folder] = 0
        clear(keeping=MAX_BYTES)


def _name(key: str) -> str:
    return xxhash.xxh3_128_hexdigest(f"{key} {_environment()}".encode())


@functools.cache
def _environment() -> str:
    """Everything besides the key that decides what an entry holds: litejit's own code, NumPy, LLVM and the CPU."""
    code = xxhash.xxh3_128()
    # With pathlib, this loop would be a third of a warm start.
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1])):
        for name in sorted(names):
            if name.endswith(".py"):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    code.update(file.read())
    return f"{code.hexdigest()} {np.__version__} {isa.host_fingerprint()}"


def _checksum(name: str, content: bytes) -> bytes:
    # The name is hashed too, so that a sound entry under another's name is refused.
    return xxhash.xxh3_128_digest(name.encode() + content)
