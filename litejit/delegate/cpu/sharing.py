"""Kernels that take their sizes as arguments, for programs with many unlike layers.

A kernel with its sizes compiled in is a little faster, while its code is in cache. In a program of hundreds of kernels
it is not, and compiling a light one takes as long as thousands of its runs. There, those that differ only in their
sizes become one. The arithmetic and its order stay the same.
"""

from __future__ import annotations

from collections.abc import Iterable

from litejit.codegen.dsl import Function, Sizes
from litejit.codegen.isa import Isa
from litejit.delegate.cpu import driver
from litejit.delegate.cpu.steps import Call, Kernel, Step
from litejit.graph.frozen import frozen

MANY_KERNELS = 128  # about 300 kB of code
HEAVY = 200_000  # cycles of the steps that use a kernel, from which it keeps its own code


@frozen
class General(Kernel):
    """A kernel with so many symbolic sizes, whose arguments come before its own."""

    kernel: Kernel
    sizes: int

    def emit(self, k: Function, isa: Isa) -> None:
        k.take_sizes(self.sizes)
        self.kernel.emit(k, isa)


class Sharing:
    def __init__(self, calls: Iterable[tuple[Step, Call]], isa: Isa) -> None:
        cycles: dict[Kernel, float] = {}
        for kernel, step in dict.fromkeys((call.kernel, step) for step, call in calls):
            cycles[kernel] = cycles.get(kernel, 0) + step.cycles
        light = [kernel for kernel in cycles if cycles[kernel] < HEAVY] if len(cycles) >= MANY_KERNELS else []
        self._forms = {kernel: _generalize(kernel, isa) for kernel in light}

    def shared(self, call: Call) -> Call:
        """The same call on a general kernel, if its own has been replaced."""
        general, sizes = self._forms.get(call.kernel, (call.kernel, ()))
        if not sizes or len(sizes) + len(call.arguments) > driver.MAX_ARGUMENTS:
            return call
        return call._replace(kernel=general, arguments=(*sizes, *call.arguments))


def _generalize(kernel: Kernel, isa: Isa) -> tuple[Kernel, tuple[int, ...]]:
    general = kernel.generalized(sizes := Sizes(), isa)
    return General(general, len(sizes.arguments)), tuple(sizes.arguments)
