"""The CPU behind the back ends' interface. The compiler is imported only if there is something to compile."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar

from litejit.codegen import isa as isas
from litejit.delegate.backend import DiskCache, Executable
from litejit.delegate.cpu.executable import CpuExecutable
from litejit.delegate.cpu.weights import WeightStore
from litejit.graph import Graph, Node


@dataclass(frozen=True)
class CpuBackend:
    isa: str
    threads: int
    precision: str
    store: WeightStore = field(repr=False, compare=False)
    cache: DiskCache | None = field(default=None, repr=False, compare=False)

    is_cpu: ClassVar[bool] = True
    call_on_device: ClassVar[None] = None

    def refusal(self, node: Node) -> str | None:
        from litejit.delegate.cpu.lowering import refusal

        return refusal(node)

    def rounding(self, graph: Graph, node: Node, axes: Sequence[int]) -> Callable[[Node], Hashable] | None:
        from litejit.delegate.cpu.rounding import rounding

        return rounding(isas.select(self.isa), graph, node, axes)

    def split(self, graph: Graph) -> list[Graph]:
        from litejit.delegate.cpu import compiler

        return compiler.split(graph)

    def compile(self, partition: Graph) -> CpuExecutable:
        from litejit.delegate.cpu import compiler

        settings = isas.select(self.isa), self.threads, self.precision, self.store, self.cache
        return CpuExecutable(compiler.compile_graph(partition, *settings))

    def assembly(self, partition: Graph) -> dict[str, str]:
        from litejit.delegate.cpu import compiler

        return compiler.assembly(partition, isas.select(self.isa), self.threads, self.precision)

    def restored(self, executable: Executable) -> None:
        if isinstance(executable, CpuExecutable):
            self.store.add(executable.program.weights)

    def ceiling(self, integer: bool) -> float:
        return self.threads * _ceiling(self.isa, integer)


@cache
def _ceiling(isa: str, integer: bool) -> float:
    from litejit.delegate.cpu import ceiling

    return ceiling.measure(isas.select(isa), integer)
