"""A graph as one object file: the JIT's driver, kernels, schedule and weights, behind the functions of `entry`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from litejit.codegen.dsl import Function
from litejit.codegen.dsl.machine import Constant, pointer_size
from litejit.delegate.cpu import compiler, driver, objects
from litejit.delegate.export.entry import Entry
from litejit.delegate.export.targets import Target
from litejit.graph import Graph, Tensor
from litejit.ops.dtypes import BFLOAT16, FLOAT8S

_MOST_IN_32_BITS = 2**31 - 2**24  # bytes, with room for code and a stack


class Compiled(NamedTuple):
    target: Target
    code: bytes
    ends: Graph  # the inputs and outputs, as the caller sees them
    arena_size: int
    threads: int  # how many the schedule can keep busy
    functions: int  # how many the object has


def compile_object(graph: Graph, name: str, target: Target, threads: int, precision: str, rows: int) -> Compiled:
    """Compile a specialized graph, to run once for each of a batch's `rows`. Its functions' names start with `name`."""
    for tensor in (*graph.inputs, *graph.outputs):
        if tensor.dtype in (BFLOAT16, *FLOAT8S):
            raise ValueError(f"cannot export a model with the input or output {tensor!r}, whose type C lacks")
    part, isa = compiler.whole(graph, "export"), target.isa
    ends = Graph((), _batched(graph.inputs, rows), _batched(graph.outputs, rows))
    _, schedule = compiler.plan(part, isa, threads, precision)
    kernels = [objects.generate(kernel, isa) for kernel in schedule.kernels]
    tables = [
        Constant("litejit_schedule", schedule.words.tobytes()),
        Constant("litejit_weights", schedule.weights.segments[0].tobytes()),
    ]
    parts: list[Constant | Function] = [*tables, *kernels]  # in the order of `driver.Model`
    model = Constant("litejit_model", [item.name for item in parts])
    entry = Entry(name, graph, part, rows, model, schedule.arena_size, target)
    size = entry.arena_size + schedule.weights.segments[0].size + sum(x.nbytes for x in (*ends.inputs, *ends.outputs))
    if pointer_size(target.triple) < 8 and size > _MOST_IN_32_BITS:
        raise ValueError(f"the model needs {size:,} bytes of memory, and a 32-bit target has {_MOST_IN_32_BITS:,}")
    private = [*driver.functions(isa), *parts, model, *entry.constants]
    code = isa.machine(target.triple).object(entry.functions, private)
    return Compiled(target, code, ends, entry.arena_size, schedule.threads, len(entry.functions) + len(private))


def _batched(tensors: Sequence[Tensor], rows: int) -> tuple[Tensor, ...]:
    return tuple(t if rows == 1 else replace(t, shape=(rows * t.shape[0], *t.shape[1:])) for t in tensors)
