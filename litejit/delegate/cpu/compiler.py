"""A partition's way to a program: rewrite, lower to steps, schedule, and generate the kernels that are new."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import xxhash

from litejit.codegen.dsl import Function
from litejit.codegen.isa import Isa
from litejit.delegate import partition as partitioning
from litejit.delegate.backend import StepInfo
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.context import Context
from litejit.delegate.cpu.lowering import lower, refusal
from litejit.delegate.cpu.program import Program
from litejit.delegate.cpu.schedule import Schedule
from litejit.delegate.cpu.steps import Kernel, Step
from litejit.delegate.cpu.weights import WeightStore
from litejit.graph import Graph, is_8_bit
from litejit.passes.rewrite import rewrite

KEPT_KERNELS = 2000
KERNELS_PER_OBJECT = 100  # bounds LLVM's memory, which holds a whole object's functions at once

# The symbol and the object file of the kernels compiled most recently; None stands for the driver.
_compiled: OrderedDict[tuple[Isa, Kernel | None], tuple[str, bytes]] = OrderedDict()


def split(graph: Graph) -> list[Graph]:
    return partitioning.split(graph, refusal)


def compile_graph(
    partition: Graph, isa: Isa, threads: int = 1, precision: str = "float32", store: WeightStore | None = None
) -> Program:
    steps, schedule = plan(partition, isa, threads, precision, store)
    (_, driver_object), *kernels = _compile([None, *schedule.kernels], isa)
    symbols = [symbol for symbol, _ in kernels]
    objects = {id(code): code for code in (driver_object, *(code for _, code in kernels))}
    return Program(
        isa=isa.name,
        threads=schedule.threads,
        objects=tuple(objects.values()),
        symbols=(driver.RUN, driver.SERVE, *symbols),
        weights=schedule.weights,
        schedule=schedule.words,
        arena_size=schedule.arena_size,
        io_sizes=schedule.io_sizes,
        steps=tuple(_describe(step, [symbols[number] for number in sorted(schedule.used[step])]) for step in steps),
    )


def assembly(partition: Graph, isa: Isa, threads: int = 1, precision: str = "float32") -> dict[str, str]:
    """The text of each kernel, by its symbol."""
    functions = [generate(kernel, isa) for kernel in plan(partition, isa, threads, precision)[1].kernels]
    return {function.name: isa.machine().assembly([function]) for function in functions}


def plan(
    partition: Graph, isa: Isa, threads: int, precision: str, store: WeightStore | None = None
) -> tuple[list[Step], Schedule]:
    if precision == "half" and isa.half_dot is None:
        raise ValueError(
            f'precision="half" needs bfloat16 (x86) or float16 (Arm) arithmetic, which {isa} on this CPU lacks; '
            'use precision="float32"'
        )
    with np.errstate(all="ignore"):  # odd constants overflow as they do in the reference, silently
        context = Context(rewrite(partition, refusal), isa, min(threads, driver.MAX_THREADS), precision)
        steps = lower(context)
    return steps, Schedule(steps, context, store)


def generate(kernel: Kernel, isa: Isa) -> Function:
    k = Function(f"{type(kernel).__name__.lower()}_{xxhash.xxh3_64_hexdigest(repr(kernel).encode())}", masks=isa.masks)
    kernel.emit(k, isa)
    return k


def _compile(kernels: Sequence[Kernel | None], isa: Isa) -> list[tuple[str, bytes]]:
    # Each use of the table is atomic, so threads need no lock: at worst two of them compile the same kernel.
    found = {kernel: entry for kernel in kernels if (entry := _compiled.get((isa, kernel)))}
    if None not in found:
        found[None] = driver.RUN, isa.machine().object(driver.functions(isa))
    missing = [kernel for kernel in kernels if kernel is not None and kernel not in found]
    for start in range(0, len(missing), KERNELS_PER_OBJECT):
        functions = {kernel: generate(kernel, isa) for kernel in missing[start : start + KERNELS_PER_OBJECT]}
        code = isa.machine().object(list(functions.values()))
        found.update({kernel: (function.name, code) for kernel, function in functions.items()})
    _compiled.update({(isa, kernel): entry for kernel, entry in found.items()})
    while len(_compiled) > KEPT_KERNELS:
        _compiled.popitem(last=False)
    return [found[kernel] for kernel in kernels]


def _describe(step: Step, symbols: list[str]) -> StepInfo:
    nodes = [part for node in step.nodes for part in (*node.absorbed, node)]
    nodes.sort(key=lambda node: node.index)
    return StepInfo(
        nodes=tuple(node.index for node in nodes),
        operators=tuple(node.op.name for node in nodes),
        kernel=step.label,
        symbols=tuple(symbols),
        macs=step.macs,
        failure=step.failure,
        traffic=step.weight_size + sum(tensor.nbytes for tensor in (*step.inputs, *step.outputs)),
        integer=any(is_8_bit(node.output) for node in step.nodes if node.outputs),
    )
