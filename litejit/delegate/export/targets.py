"""The systems that code can be exported for."""

from __future__ import annotations

import re
from typing import NamedTuple

from litejit.codegen import isa as isas
from litejit.codegen.dsl.machine import architecture, host_triple
from litejit.codegen.isa import Isa


class System(NamedTuple):
    # LLVM reads a triple's parts by position. Without the vendor it misses the system, and so its reserved registers.
    triple: str
    spellings: str  # a pattern of the triples that name it; its group is the oldest version of the system to run on
    version: str  # where the triple gives none
    isa: str  # the default, which nearly all its CPUs have


_ARM, _VERSION = "(?:aarch64|arm64)", r"([\d.]*)"
SYSTEMS = {
    "aarch64-linux-gnu": System(
        "aarch64-unknown-linux-gnu", rf"{_ARM}(?:-unknown)?-linux(?:-gnu|-musl)?()", "", "neon"
    ),
    "aarch64-linux-android": System(
        "aarch64-unknown-linux-android", rf"{_ARM}(?:-unknown|-none)?-linux-android{_VERSION}", "21", "neon"
    ),
    "arm64-apple-macos": System(
        "arm64-apple-macos", rf"{_ARM}-apple-(?:darwin[\d.]*|macosx?){_VERSION}", "11.0", "neon-dotprod"
    ),
    "arm64-apple-ios": System("arm64-apple-ios", rf"{_ARM}-apple-ios{_VERSION}", "14.0", "neon"),
    "x86_64-linux-gnu": System(
        "x86_64-unknown-linux-gnu", r"x86_64(?:-unknown|-pc|-conda)?-linux(?:-gnu|-musl)?()", "", "avx2"
    ),
}


class Target(NamedTuple):
    triple: str
    isa: Isa


def choose_target(triple: str | None, isa_name: str | None, precision: str = "float32") -> Target:
    """With neither a triple nor an ISA, the code is the JIT's. Otherwise it runs on any CPU that has the ISA."""
    name, version = _find_system(triple or host_triple())
    if triple or isa_name:
        isa = isas.named(isa_name or SYSTEMS[name].isa)
        if precision == "half":
            isa = isa.using(frozenset(feature for feature, fields in isa.options.items() if "half_dot" in fields))
    else:
        isa = isas.select()
    fitting = [other.name for other in isas.ISAS.values() if other.architecture in ("", architecture(name))]
    if isa.name not in fitting:
        raise ValueError(f"{isa} is not an instruction set of {name}; name another target, or {', '.join(fitting)}")
    if precision == "half" and isa.half_dot is None:
        raise ValueError(f"{isa} has no 16-bit float arithmetic here; use the precision float32")
    return Target(SYSTEMS[name].triple + version, isa)


def _find_system(triple: str) -> tuple[str, str]:
    for name, system in SYSTEMS.items():
        if match := re.fullmatch(system.spellings, triple):
            return name, match[1] or system.version
    raise ValueError(f"cannot export for {triple!r}; the targets are {', '.join(SYSTEMS)}")
