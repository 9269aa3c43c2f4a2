"""Ahead-of-time export: the JIT's driver, kernels, schedule and weights as one object file, with a C header."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from litejit.codegen.dsl import Function
from litejit.codegen.dsl.machine import Constant, pointer_size
from litejit.delegate.cpu import compiler, driver
from litejit.delegate.cpu.lowering import refusal
from litejit.delegate.export.entry import Entry
from litejit.delegate.export.header import header
from litejit.delegate.export.targets import Target, choose_target
from litejit.graph import Graph, Tensor

__all__ = ["Export", "Target", "choose_target", "export_graph", "identifier"]


class Export(NamedTuple):
    code: bytes
    header: str
    arena_size: int
    threads: int  # how many the schedule can keep busy


def identifier(text: str) -> str:
    """A file's name made fit to start the names of C functions."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if _is_prefix(name) else f"model_{name}".rstrip("_")


def export_graph(graph: Graph, name: str, target: Target, threads: int, precision: str, rows: int) -> Export:
    """Compile a specialized graph, to run once for each of a batch's `rows`. Each of its C names starts with `name`."""
    if not _is_prefix(name):
        raise ValueError(f"the name must be a C identifier that starts with a letter and not with litejit: {name!r}")
    part, isa = _whole(graph), target.isa
    _, schedule = compiler.plan(part, isa, threads, precision)
    kernels = [compiler.generate(kernel, isa) for kernel in schedule.kernels]
    tables = [
        Constant("litejit_schedule", schedule.words.tobytes()),
        Constant("litejit_weights", schedule.weights.segments[0].tobytes()),
    ]
    parts: list[Constant | Function] = [*tables, *kernels]  # in the order of `driver.Model`
    model = Constant("litejit_model", [item.name for item in parts])
    entry = Entry(name, graph, part, rows, model, schedule.arena_size, target)
    _check_size(entry.arena_size + schedule.weights.segments[0].size, target)
    code = isa.machine(target.triple).object(entry.functions, [*driver.functions(isa), *parts, model, *entry.constants])
    ends = Graph((), _batched(graph.inputs, rows), _batched(graph.outputs, rows))
    text = header(name, ends, target, entry.arena_size, schedule.threads)
    return Export(code, text, entry.arena_size, schedule.threads)


def _check_size(size: int, target: Target) -> None:
    if pointer_size(target.triple) < 8 and size >= 2**31:
        raise ValueError(f"the model needs {size:,} bytes of memory, and a 32-bit target has room for 2 GiB")


def _batched(tensors: Sequence[Tensor], rows: int) -> tuple[Tensor, ...]:
    return tuple(t if rows == 1 else replace(t, shape=(rows * t.shape[0], *t.shape[1:])) for t in tensors)


def _is_prefix(name: str) -> bool:
    return re.fullmatch(r"(?!litejit)[a-z]\w*", name, re.ASCII | re.IGNORECASE) is not None


def _whole(graph: Graph) -> Graph:
    """The one partition that holds every node."""
    left = [f"{node}: {reason}" for node in graph.nodes if (reason := refusal(node))]
    left += [f"{node}: its output's shape depends on values" for node in (graph.cut.sizing.nodes if graph.cut else ())]
    if left:
        raise ValueError("\n  ".join(["cannot export a model with nodes that only Python can run:", *left]))
    return next(iter(compiler.split(graph)), Graph((), (), ()))
