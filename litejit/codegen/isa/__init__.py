"""The instruction sets, and the choice among them."""

from __future__ import annotations

import os
from functools import cache

from litejit.codegen.dsl import machine
from litejit.codegen.isa import arm, arm32, arm_host, wasm, x86
from litejit.codegen.isa.base import Isa
from litejit.codegen.isa.caches import host_caches
from litejit.codegen.isa.dot import Dot, Sums

__all__ = [
    "ISAS",
    "PORTABLE",
    "Dot",
    "Isa",
    "Sums",
    "host_features",
    "host_fingerprint",
    "named",
    "runnable",
    "runs_here",
    "select",
]

PORTABLE = Isa("portable", options=x86.PORTABLE_OPTIONS)
ISAS = {isa.name: isa for isa in (PORTABLE, *x86.ISAS, *arm.ISAS, *arm32.ISAS, *wasm.ISAS)}  # slowest first


@cache
def host_features() -> frozenset[str]:
    # On Arm only the operating system knows, and LLVM does not ask it about the features that matter here.
    on_arm = machine.architecture(machine.host_triple()) == arm.NEON.architecture
    return arm_host.arm_features() if on_arm else machine.host_features()


def host_fingerprint() -> str:
    """All about this machine and LLVM that compiled code depends on."""
    return " ".join([machine.host_triple(), machine.LLVM_VERSION, str(host_caches()), *sorted(host_features())])


def named(name: str) -> Isa:
    """An ISA with none of its options, whether or not this CPU has it."""
    if name not in ISAS:
        raise ValueError(f"unknown instruction set {name!r}; choose from {', '.join(ISAS)}")
    return ISAS[name]


def runs_here(isa: Isa) -> bool:
    return not _lacking(isa)


def _lacking(isa: Isa) -> frozenset[str]:
    """Features are named for each architecture, and the JIT runs only on those of 64 bits."""
    return (isa.needs - host_features()) or frozenset(
        {"32-bit mode"} if machine.pointer_size(isa.architecture) < 8 else ()
    )


def runnable() -> list[Isa]:
    """The ISAs that this CPU has, slowest first."""
    return [isa.using(host_features(), host_caches()) for isa in ISAS.values() if runs_here(isa)]


def select(name: str | None = None) -> Isa:
    """The ISA of this name, or else the one that LITEJIT_ISA names, or else this CPU's best."""
    name = name or os.environ.get("LITEJIT_ISA")
    if not name:
        return runnable()[-1]
    if lacking := _lacking(named(name)):
        raise ValueError(
            f"this CPU cannot run {name}: it lacks {', '.join(sorted(lacking))}; "
            f"it can run {', '.join(isa.name for isa in runnable())}"
        )
    return named(name).using(host_features(), host_caches())
