"""A GPU behind the back ends' interface, with the CPU's back end for the nodes that it leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

from litejit.delegate import partition as partitioning
from litejit.delegate.backend import Executable
from litejit.delegate.cpu.backend import CpuBackend
from litejit.delegate.cpu.executable import CpuExecutable
from litejit.delegate.cuda.arrays import call_on_device
from litejit.delegate.cuda.driver import open_device
from litejit.delegate.cuda.executable import CudaExecutable
from litejit.graph import Graph, Node


@dataclass(frozen=True)
class CudaBackend:
    ordinal: int
    precision: str
    cpu: CpuBackend

    is_cpu: ClassVar[bool] = False

    def __post_init__(self) -> None:
        open_device(self.ordinal).check_process()

    @property
    def isa(self) -> str:
        return f"cuda:{self.ordinal} ({open_device(self.ordinal).name})"

    @property
    def threads(self) -> int:
        return self.cpu.threads

    def refusal(self, node: Node) -> str | None:
        return _gpu_refusal(node) and self.cpu.refusal(node)

    def rounding(self, graph: Graph, node: Node, axes: Sequence[int]) -> Callable[[Node], Hashable] | None:
        raise ValueError("the GPU takes no buckets")

    def split(self, graph: Graph) -> list[Graph]:
        parts = partitioning.split(graph, _gpu_refusal)
        return [piece for part in parts for piece in (self.cpu.split(part) if _gpu_refusal(part.nodes[0]) else [part])]

    def compile(self, partition: Graph) -> Executable:
        if not _gpu_refusal(partition.nodes[0]):
            from litejit.delegate.cuda.compiler import compile_graph

            return CudaExecutable(compile_graph(partition, self.precision), self.ordinal)
        program, reasons = self.cpu.compile(partition).program, {x.index: _gpu_refusal(x) for x in partition.nodes}
        steps = []
        for step in program.steps:
            why = "; ".join(dict.fromkeys(filter(None, map(reasons.get, step.nodes))))
            steps.append(replace(step, kernel=f"CPU, as {why}: {step.kernel}" if why else f"CPU: {step.kernel}"))
        return CpuExecutable(replace(program, steps=tuple(steps)))

    def assembly(self, partition: Graph) -> dict[str, str]:
        if _gpu_refusal(partition.nodes[0]):
            return self.cpu.assembly(partition)
        from litejit.delegate.cuda.compiler import compile_graph

        return compile_graph(partition, self.precision).kernels

    def restored(self, executable: Executable) -> None:
        self.cpu.restored(executable)

    def ceiling(self, integer: bool) -> float:
        return _ceiling(self.ordinal, integer, self.precision)

    def call_on_device(self, model: Any, inputs: Sequence[Any]) -> list[Any] | None:
        return call_on_device(model, inputs, open_device(self.ordinal))


def _gpu_refusal(node: Node) -> str | None:
    from litejit.delegate.cuda.lowering import refusal

    return refusal(node)


@cache
def _ceiling(ordinal: int, integer: bool, precision: str) -> float:
    from litejit.codegen.dsl import f16, f32, i8
    from litejit.codegen.isa.ptx import MatrixUnit
    from litejit.delegate.cuda.ceiling import measure

    type = i8 if integer else f16 if precision == "half" else f32
    return measure(open_device(ordinal), MatrixUnit(type, type))
