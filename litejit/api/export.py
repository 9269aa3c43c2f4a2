"""`export`, which writes a model as an object file and a C header, or as WebAssembly and a JavaScript module."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from litejit.api.arguments import find_signature
from litejit.delegate.export import choose_target, export_for_c, export_for_web, identifier
from litejit.format import files
from litejit.runtime.engine import Engine, open_engine
from litejit.runtime.file import ModelLike, open_file
from litejit.runtime.options import Options
from litejit.runtime.plan import Route

_C_FILES = {".o": files.EXPORTED_OBJECT, ".h": files.EXPORTED_HEADER}
_WEB_FILES = {".wasm": files.EXPORTED_WASM, ".mjs": files.EXPORTED_SCRIPT, ".d.mts": files.EXPORTED_SCRIPT}


class Exported(NamedTuple):
    object: Path  # for the web, the .wasm file
    header: Path  # and the .mjs file
    name: str  # the start of its C names
    target: str
    isa: str  # for the web there may be several, with commas
    arena_size: int
    threads: int  # how many it can keep busy


def export(
    model: ModelLike,
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    isa: str | None = None,
    threads: int = 1,
    precision: str = "float32",
    shapes: Sequence[Sequence[int]] | None = None,
    signature: str | None = None,
    name: str | None = None,
) -> Exported:
    """Compile a model ahead of time, into `output`.o and `output`.h. It replaces only files that it wrote.

    For the target "wasm32" the files are `output`.wasm, `output`.mjs and `output`.d.mts.

    Args:
        target: the system to run on, such as "aarch64-linux-android"; by default this one.
        isa: the instruction set. By default it is the one that `load` uses, or a target's most common one.
        threads: how many threads the work is divided for. Any number of them can run it.
        precision: "half" lets float operators use the CPU's 16-bit arithmetic.
        shapes: of the inputs, if not the file's.
        signature: the entry point, where the file has several.
        name: the start of each C name; by default the output's.
    """
    options = Options(threads, precision, reference=True)
    if threads < 1:
        raise ValueError(f"threads must be a positive integer, since the device's cores are unknown, not {threads}")
    chosen, stem = choose_target(target, isa, precision), Path(output)
    if stem.is_dir() or not os.path.basename(output):
        raise ValueError(f"{os.fspath(output)!r} is a folder; give the files' name too, as in {str(stem / 'model')!r}")
    if chosen.is_web and (threads > 1 or name):
        raise ValueError("a wasm32 export " + ("runs on one thread" if threads > 1 else "has no C names to set"))
    kinds = _WEB_FILES if chosen.is_web else _C_FILES
    stem = stem.with_suffix("") if stem.suffix in kinds else stem
    name = identifier(stem.name) if name is None else name
    paths = [Path(f"{stem}{suffix}") for suffix in kinds]
    files.check_outputs(*zip(paths, kinds.values(), strict=True))

    engine = open_engine(open_file(model), options)
    route = _route(engine, 0 if signature is None else find_signature(engine.outline, signature).graph, shapes)
    if chosen.is_web:
        result = export_for_web(engine.graph(route.request), paths[0].name, chosen, route.rows)
    else:
        result = export_for_c(engine.graph(route.request), name, chosen, threads, precision, route.rows)
    for path, content in zip(paths, result.files, strict=True):
        files.write_atomically(path, content)
    isas = ", ".join(isa.name for isa in chosen.isas)
    return Exported(paths[0], paths[1], name, chosen.triple, isas, result.arena_size, result.threads)


def _route(engine: Engine, graph: int, shapes: Sequence[Sequence[int]] | None) -> Route:
    inputs = engine.outline.graphs[graph].inputs
    if shapes is not None and len(shapes) != len(inputs):
        raise ValueError(f"the model has {len(inputs)} inputs, but {len(shapes)} shapes were given")
    if shapes is not None and any(size < 1 for shape in shapes for size in shape):
        raise ValueError(f"every size must be positive, but the shapes are {[list(shape) for shape in shapes]}")
    given = [x.shape for x in inputs] if shapes is None else [tuple(map(int, shape)) for shape in shapes]
    route = engine.route(graph, given, keep_rows=True)
    if route.rows > 1 and engine.plan(route.request).stateful:
        raise ValueError(
            f"the model has state for one row, not {route.rows}; export it for one, with a state for each stream"
        )
    return route
