"""Ahead-of-time export: an object file with a C header, or WebAssembly with a JavaScript module."""

from __future__ import annotations

import re
from typing import NamedTuple

from litejit.delegate.export import javascript, web
from litejit.delegate.export.compiled import compile_object
from litejit.delegate.export.header import header
from litejit.delegate.export.targets import Target, choose_target
from litejit.graph import Graph

__all__ = ["Export", "Target", "choose_target", "export_for_c", "export_for_web", "identifier"]


class Export(NamedTuple):
    files: tuple[bytes, ...]
    arena_size: int
    threads: int  # how many the schedule can keep busy


def identifier(text: str) -> str:
    """A file's name made fit to start the names of C functions."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if _is_prefix(name) else f"model_{name}".rstrip("_")


def export_for_c(graph: Graph, name: str, target: Target, threads: int, precision: str, rows: int) -> Export:
    """The object file and the header. Each of their C names starts with `name`."""
    if not _is_prefix(name):
        raise ValueError(f"the name must be a C identifier that starts with a letter and not with litejit: {name!r}")
    done = compile_object(graph, name, target, threads, precision, rows)
    text = header(name, done.ends, target, done.arena_size, done.threads)
    return Export((done.code, text.encode()), done.arena_size, done.threads)


def export_for_web(graph: Graph, file: str, target: Target, rows: int) -> Export:
    """The .wasm file, whose name is `file`, its module, and the module's type declarations."""
    programs = [compile_object(graph, "model", target._replace(isa=isa), 1, "float32", rows) for isa in target.isas]
    content, layout = web.bundle(programs)
    texts = javascript.loader(file, layout), javascript.declarations(layout)
    return Export((content, *map(str.encode, texts)), max(program.arena_size for program in programs), 1)


def _is_prefix(name: str) -> bool:
    return re.fullmatch(r"(?!litejit)[a-z]\w*", name, re.ASCII | re.IGNORECASE) is not None
