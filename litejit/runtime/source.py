"""A model's content and the plans made from it, which all its instances in a process share."""

from __future__ import annotations

import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import xxhash

from litejit.graph import RESOURCE, Graph, Module
from litejit.runtime.locks import PLANNING
from litejit.runtime.lru import Recent

if TYPE_CHECKING:
    from litejit.runtime.batching import Batching
    from litejit.runtime.plan import Plan
    from litejit.runtime.sliding import Sliding

ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Module | Graph

_PLANS_KEPT = 16


class Source:
    def __init__(self, content: bytes | Module, digest: str | None = None) -> None:
        self._content = content
        self._module = content if isinstance(content, Module) else None
        self.digest = digest  # without one, plans stay off the disk
        self.plans: Recent[Plan] = Recent(_PLANS_KEPT)
        self.batching: Recent[Batching] = Recent(_PLANS_KEPT)
        self.sliding: Recent[Sliding] = Recent(_PLANS_KEPT)
        self.plans_met = 0

    @property
    def module(self) -> Module:
        """Parsed on first use, as a plan from the disk cache runs without it."""
        if self._module is None:
            from litejit.format import read

            with PLANNING:
                if self._module is None and isinstance(self._content, bytes):
                    self._module = read(self._content)
        assert self._module is not None
        return self._module

    @property
    def has_custom_operators(self) -> bool:
        from litejit.ops import Unknown

        return any(isinstance(node.op, Unknown) for graph in self.module.graphs for node in graph.nodes)

    @property
    def has_variables(self) -> bool:
        return any(
            tensor.variable or tensor.dtype == RESOURCE for graph in self.module.graphs for tensor in graph.tensors
        )

    def private(self) -> Source:
        """The same model, with plans of its own that stay off the disk."""
        source = Source(self._content)
        source._module = self._module
        return source

    def __reduce__(self) -> tuple[Any, ...]:
        return open_source, (self._content,)


_open: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()


def open_source(model: ModelLike) -> Source:
    if isinstance(model, Graph):
        model = Module((model,))
    if isinstance(model, Module):
        return Source(model)
    content = _content(model)
    digest = xxhash.xxh3_128_hexdigest(content)
    return _open.setdefault(digest, Source(content, digest))


def _content(model: object) -> bytes:
    # Always a copy of our own: a mapped file or a caller's buffer could change after it has been validated.
    if isinstance(model, str | os.PathLike):
        try:
            return Path(model).read_bytes()
        except OSError as error:
            raise ValueError(f"cannot open {os.fspath(model)!r}: {error.strerror}") from error
    content = model.read() if hasattr(model, "read") else model
    if not isinstance(content, bytes | bytearray | memoryview):
        raise TypeError(f"a model is a path, bytes or a file opened in binary mode, not {type(model).__name__}")
    return bytes(content)
