"""A partition's way to a program: rewrite, inline, lower to steps, schedule, and generate the kernels that are new."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from litejit.codegen.isa import Isa
from litejit.delegate import partition as partitioning
from litejit.delegate.backend import DiskCache, StepInfo
from litejit.delegate.common.context import Context
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.blocks import Block, Glue, inline
from litejit.delegate.cpu.chains import CLIPPED_ROUNDS
from litejit.delegate.cpu.lowering import Expect, lower, refusal
from litejit.delegate.cpu.objects import Compilation, generate
from litejit.delegate.cpu.program import Program
from litejit.delegate.cpu.schedule import Schedule
from litejit.delegate.cpu.steps import Step
from litejit.delegate.cpu.weights import WeightStore
from litejit.graph import Graph, is_8_bit
from litejit.passes.hoisting import hoist_from_loops
from litejit.passes.matching import Fusion
from litejit.passes.rewrite import rewrite

_HEAP_BYTES = 4 << 20


def split(graph: Graph) -> list[Graph]:
    return partitioning.split(graph, refusal)


def whole(graph: Graph, purpose: str) -> Graph:
    """The one partition that holds every node. `purpose` is the verb for the error if there is none."""
    left = [f"{node}: {reason}" for node in graph.nodes if (reason := refusal(node))]
    left += [f"{node}: its output's shape depends on values" for node in (graph.cut.sizing.nodes if graph.cut else ())]
    if left:
        raise ValueError("\n  ".join([f"cannot {purpose} a model with nodes that only Python can run:", *left]))
    return next(iter(split(graph)), Graph((), (), ()))


def compile_graph(
    partition: Graph,
    isa: Isa,
    threads: int = 1,
    precision: str = "float32",
    store: WeightStore | None = None,
    cache: DiskCache | None = None,
) -> Program:
    with Compilation(isa, cache) as compilation:
        _, schedule = plan(partition, isa, threads, precision, store, compilation.expect)
        (_, driver_object), *kernels = compilation.finish(schedule.kernels)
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
    partition: Graph,
    isa: Isa,
    threads: int,
    precision: str,
    store: WeightStore | None = None,
    expect: Expect | None = None,
) -> tuple[list[Step], Schedule]:
    if precision == "half" and isa.half_dot is None:
        raise ValueError(
            f'precision="half" needs bfloat16 (x86) or float16 (Arm) arithmetic, which {isa} on this CPU lacks; '
            'use precision="float32"'
        )
    # Once it has freed a block this large, glibc keeps the pages of smaller ones, such as the tables of the proofs.
    # Until then it gives them back after each layer, and faulting them in again takes longer than using them.
    np.empty(_HEAP_BYTES, np.uint8)
    with np.errstate(all="ignore"):  # odd constants overflow as they do in the reference, silently
        blocks = inline(partition, lambda graph: rewrite(hoist_from_loops(graph, refusal), refusal))
        graph = replace(partition, nodes=tuple(node for block in blocks for node in block.nodes))
        context = Context(graph, isa, min(threads, driver.MAX_THREADS), precision)
        lower(blocks, context, expect)
    schedule = Schedule(blocks, context, store)
    return list(schedule.steps), schedule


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
