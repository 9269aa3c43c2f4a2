"""A partition's way to a program: rewrite, inline, lower to steps, schedule, and generate the kernels that are new."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from litejit.codegen.dsl import Function
from litejit.codegen.isa import Isa
from litejit.delegate import partition as partitioning
from litejit.delegate.backend import StepInfo
from litejit.delegate.common.context import Context
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.blocks import Block, Glue, inline
from litejit.delegate.cpu.chains import CLIPPED_ROUNDS
from litejit.delegate.cpu.lowering import lower, refusal
from litejit.delegate.cpu.program import Program
from litejit.delegate.cpu.schedule import Schedule
from litejit.delegate.cpu.steps import Kernel, Step
from litejit.delegate.cpu.weights import WeightStore
from litejit.graph import Graph, is_8_bit
from litejit.graph.lru import Lru
from litejit.passes.hoisting import hoist_from_loops
from litejit.passes.matching import Fusion
from litejit.passes.rewrite import rewrite

KEPT_KERNELS = 2000
KERNELS_PER_OBJECT = 100  # bounds LLVM's memory, which holds a whole object's functions at once

# The symbol and the object file of the kernels used most recently, by ISA and kernel; None stands for the driver.
_compiled: Lru[tuple[str, bytes]] = Lru(KEPT_KERNELS)


def split(graph: Graph) -> list[Graph]:
    return partitioning.split(graph, refusal)


def compile_graph(
    partition: Graph, isa: Isa, threads: int = 1, precision: str = "float32", store: WeightStore | None = None
) -> Program:
    _, schedule = plan(partition, isa, threads, precision, store)
    (_, driver_object), *kernels = _compile([None, *schedule.kernels], isa)
    symbols = [symbol for symbol, _ in kernels]
    objects = {id(code): code for code in (driver_object, *(code for _, code in kernels))}
    return Program(
        isa=isa.name,
        threads=schedule.threads,
        cycles=schedule.cycles,
        cycles_alone=schedule.cycles_alone,
        objects=tuple(objects.values()),
        symbols=(driver.RUN, driver.SERVE, *symbols),
        weights=schedule.weights,
        schedule=schedule.words,
        arena_size=schedule.arena_size,
        io_sizes=schedule.io_sizes,
        in_place=schedule.in_place,
        steps=tuple(
            _describe(step, block, [symbols[number] for number in sorted(schedule.used[step])], _saved(step, schedule))
            for step, block in schedule.steps.items()
        ),
        blocks=tuple(schedule.blocks[block] for block in schedule.steps.values()),
        block_count=len(schedule.blocks),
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
        blocks = inline(partition, lambda graph: rewrite(hoist_from_loops(graph, refusal), refusal))
        graph = replace(partition, nodes=tuple(node for block in blocks for node in block.nodes))
        context = Context(graph, isa, min(threads, driver.MAX_THREADS), precision)
        for block in blocks:
            block.steps = lower(block.nodes, context)
    schedule = Schedule(blocks, context, store)
    return list(schedule.steps), schedule


def generate(kernel: Kernel, isa: Isa) -> Function:
    k = isa.function(f"{type(kernel).__name__.lower()}_{xxhash.xxh3_64_hexdigest(repr(kernel).encode())}")
    kernel.emit(k, isa)
    return k


def _compile(kernels: Sequence[Kernel | None], isa: Isa) -> list[tuple[str, bytes]]:
    found = {kernel: entry for kernel in kernels if (entry := _compiled.get((isa, kernel)))}
    if None not in found:
        found[None] = driver.RUN, isa.machine().object(driver.functions(isa))
    missing = [kernel for kernel in kernels if kernel is not None and kernel not in found]
    for start in range(0, len(missing), KERNELS_PER_OBJECT):
        functions = {kernel: generate(kernel, isa) for kernel in missing[start : start + KERNELS_PER_OBJECT]}
        code = isa.machine().object(list(functions.values()))
        found.update({kernel: (function.name, code) for kernel, function in functions.items()})
    return [_compiled.put((isa, kernel), found[kernel]) for kernel in kernels]


def _saved(step: Step, schedule: Schedule) -> float:
    """The share of a step's time on padding that clips save. Threads then get uneven shares of what is left."""
    calls = schedule.clipped.get(step, [False])
    return sum(calls) / len(calls) * (1 - (schedule.threads > 1) / CLIPPED_ROUNDS)


def _describe(step: Step, block: Block, symbols: list[str], saved: float) -> StepInfo:
    """Each graph numbers its own nodes, so a step inside an IF or a WHILE counts as that node, and names the rest."""
    nodes = [part for node in step.nodes for part in (*node.absorbed, node) if not isinstance(part.op, Glue | Fusion)]
    nodes.sort(key=lambda node: node.index)
    path = ""
    if block.callers:
        path = "".join(f"{part}: " for part in (*block.callers[1:], ", ".join(map(str, nodes))) if part)
        nodes = [block.callers[0]]
    return StepInfo(
        nodes=tuple(node.index for node in nodes),
        operators=tuple(node.op.name for node in nodes),
        kernel=path + step.label,
        symbols=tuple(symbols),
        macs=step.macs,
        failure=path + step.failure,
        traffic=step.weight_size + step.traffic,
        integer=any(is_8_bit(node.output) for node in step.nodes if node.outputs),
        cycles=step.cycles,
        clipped=saved,
    )
