"""The instruction sets, and the choice among them."""

from __future__ import annotations

import os

from litejit.delegate.dsl.machine import LLVM_VERSION, host_features, host_triple
from litejit.delegate.isa import x86
from litejit.delegate.isa.base import PORTABLE, Dot, Isa

__all__ = ["ISAS", "Dot", "Isa", "host_fingerprint", "runnable", "select"]

ISAS = {isa.name: isa for isa in (PORTABLE, *x86.ISAS)}  # slowest first


def host_fingerprint() -> str:
    """All about this machine and LLVM that compiled code depends on."""
    return " ".join([host_triple(), LLVM_VERSION, *sorted(host_features())])


def runnable() -> list[Isa]:
    """The ISAs that this CPU has, slowest first."""
    return [isa for isa in ISAS.values() if isa.needs <= host_features()]


def select(name: str | None = None) -> Isa:
    """The ISA of this name, or else the one that LITEJIT_ISA names, or else this CPU's best."""
    name = name or os.environ.get("LITEJIT_ISA")
    available = runnable()
    if not name:
        return available[-1]
    if name not in ISAS:
        raise ValueError(f"unknown instruction set {name!r}; choose from {', '.join(ISAS)}")
    if ISAS[name] not in available:
        raise ValueError(
            f"this CPU cannot run {name}: it lacks {', '.join(sorted(ISAS[name].needs - host_features()))}; "
            f"it can run {', '.join(isa.name for isa in available)}"
        )
    return ISAS[name]
