"""Making a plan from a graph. This is the slow path, which imports the operators and the kernels."""

from __future__ import annotations

from collections.abc import Iterator

from litejit.codegen import isa
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.executable import Executable
from litejit.graph import Graph
from litejit.graph.limits import check_arena
from litejit.runtime.plan import Compiled, Plan, Reference, Stage, Target


def make_plan(graph: Graph, declared: Graph, target: Target | None) -> Plan:
    """Plan `graph`, a specialization of `declared`. With no target, every node runs on its reference."""
    stages = tuple(_delegated(graph, target) if target else (Reference(node, "on request") for node in graph.nodes))
    return Plan(graph.inputs, graph.outputs, stages, Graph((), declared.inputs, declared.outputs))


def _delegated(graph: Graph, target: Target) -> Iterator[Stage]:
    arenas = 0
    for part in compiler.split(graph):
        if isinstance(part, Graph):
            program = compiler.compile_graph(part, isa.select(target.isa), target.threads, target.precision)
            arenas += program.arena_size
            check_arena(arenas)
            yield Compiled(Executable(program), part.inputs, part.outputs)
        else:
            yield Reference(part.node, part.reason)
