"""A model's file, which all its engines in a process share."""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from litejit.delegate.cpu.weights import WeightStore
from litejit.graph import Graph, Module
from litejit.runtime import cache
from litejit.runtime.locks import planning_lock

ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Module | Graph


class ModelFile:
    """Its content is always a copy of our own, since the user's could change after it has been validated.

    `path` is the user's file, if the copy is the disk cache's and has not yet been checked against the digest.
    """

    def __init__(
        self, content: bytes | mmap.mmap | Module, digest: str | None = None, path: Path | None = None
    ) -> None:
        self._content, self._path = content, path
        self._module = content if isinstance(content, Module) else None
        self.digest = digest  # without one, plans stay off the disk
        self.lock = planning_lock()
        self.weights = WeightStore()

    @property
    def module(self) -> Module:
        """Parsed on first use, as a plan from the disk cache runs without it."""
        if self._module is None:
            with self.lock:
                from litejit.format import read

                self._module = self._module or read(self._bytes())
        return self._module

    def page_out(self) -> None:
        """Give back the memory of a mapped file, whose weights have been packed. It is read again if it is needed."""
        _page_out(self._content)

    def _bytes(self) -> memoryview:
        assert not isinstance(self._content, Module)
        if self._path and _digest(self._content) != self.digest:  # the cache's copy is damaged
            self._content = b""  # Windows cannot replace a file that is mapped
            content = _copy(self._path, use_cache=True)
            if _digest(content) != self.digest:
                raise ValueError(f"{self._path} has changed since it was loaded, and so has the cache's copy of it")
            self._content = content
        self._path = None
        return memoryview(self._content)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.lock:
            return open_file, (self._content if isinstance(self._content, Module) else bytes(self._bytes()),)


_open: weakref.WeakValueDictionary[str, ModelFile] = weakref.WeakValueDictionary()


def open_file(model: ModelLike, use_cache: bool = False) -> ModelFile:
    """With `use_cache`, the copy of a large file lies in the disk cache, and takes memory only where it is read."""
    if marker := os.environ.pop("LITEJIT_UNUSED", None):  # an empty folder, which `litejit python` looks for at the end
        with contextlib.suppress(OSError):
            os.rmdir(marker)
    if isinstance(model, Graph | Module):
        return ModelFile(Module((model,)) if isinstance(model, Graph) else model)
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        with contextlib.suppress(OSError):
            if use_cache and _is_large_model(path):
                with path.open("rb") as file:
                    digest = cache.digest_of(file)
                found = _open.get(digest) or ModelFile(cache.map_blob(digest), digest, path.absolute())
                return _open.setdefault(digest, found)
        content = _copy(path, use_cache)
    else:
        given = model.read() if hasattr(model, "read") else model
        if not isinstance(given, bytes | bytearray | memoryview):
            raise TypeError(f"a model is a path, bytes or a file opened in binary mode, not {type(model).__name__}")
        content = bytes(given)
    digest = _digest(content)
    return _open.setdefault(digest, ModelFile(content, digest))


def _is_large_model(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < cache.LEAST_BLOB:
        return False
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


def _copy(path: Path, use_cache: bool) -> bytes | mmap.mmap:
    with contextlib.suppress(OSError):
        if use_cache and _is_large_model(path):
            with path.open("rb") as file:
                return cache.add_blob(cache.chunks_of(file))
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot open {os.fspath(path)!r}: {error.strerror}") from error


def _digest(content: bytes | mmap.mmap) -> str:
    """Each part of a mapped file leaves memory as soon as it has been hashed."""
    state, step = xxhash.xxh3_128(), 1 << 24
    for start in range(0, len(content), step):
        state.update(memoryview(content)[start : start + step])
        _page_out(content)
    return state.hexdigest()


def _page_out(content: object) -> None:
    if isinstance(content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        content.madvise(mmap.MADV_DONTNEED)
