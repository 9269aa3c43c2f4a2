"""Running a few lines of the DSL as a kernel, on any instruction set."""

from dataclasses import dataclass, replace

from litejit.delegate.common.context import Context
from litejit.delegate.cpu import compiler
from litejit.delegate.cpu.blocks import Block
from litejit.delegate.cpu.schedule import Schedule
from litejit.delegate.cpu.steps import Call, Step
from litejit.graph import Graph, Tensor
from tests.delegate import harness


@dataclass(eq=False)
class _OneCall(Step):
    inputs: tuple
    outputs: tuple = ()
    cycles: float = 0

    def calls(self, rows, columns, at):
        return [Call(None, tuple(map(at, self.inputs)))]


def run(isa, write, *arrays):
    """`write(k, *pointers)` gives the body. Returns copies of the arrays, which lie against guard pages, after it."""
    k = isa.function("snippet")
    write(k, *(k.pointer() for _ in arrays))
    graph = Graph((), tuple(Tensor("", array.dtype, array.shape) for array in arrays), ())
    empty = compiler.compile_graph(graph, isa)
    program = replace(
        empty,
        objects=(*empty.objects, isa.machine().object([k])),
        symbols=(*empty.symbols, k.name),
        schedule=Schedule([Block(steps=[_OneCall(graph.inputs)])], Context(graph, isa)).words,
    )
    return harness.execute(program, isa, arrays)
