"""`export`, which writes a model as an object file and a C header."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from litejit.api.arguments import find_signature
from litejit.delegate.export import choose_target, export_graph, identifier
from litejit.format.files import EXPORTED_HEADER, EXPORTED_OBJECT, check_outputs, write_atomically
from litejit.runtime.engine import Engine, open_engine
from litejit.runtime.file import ModelLike, open_file
from litejit.runtime.options import Options
from litejit.runtime.plan import Route


class Exported(NamedTuple):
    object: Path
    header: Path
    name: str  # the start of its C names
    target: str
    isa: str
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
    stem = stem.with_suffix("") if stem.suffix in (".o", ".h") else stem
    name = identifier(stem.name) if name is None else name
    paths = Path(f"{stem}.o"), Path(f"{stem}.h")
    check_outputs(*zip(paths, (EXPORTED_OBJECT, EXPORTED_HEADER), strict=True))

    engine = open_engine(open_file(model), options)
    route = _route(engine, 0 if signature is None else find_signature(engine.outline, signature).graph, shapes)
    result = export_graph(engine.graph(route.request), name, chosen, threads, precision, route.rows)
    for path, content in zip(paths, (result.code, result.header.encode()), strict=True):
        write_atomically(path, content)
    return Exported(*paths, name, chosen.triple, chosen.isa.name, result.arena_size, result.threads)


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
