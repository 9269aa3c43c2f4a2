"""The systems that code can be exported for."""

from __future__ import annotations

import re
from typing import NamedTuple

from litejit.codegen import isa as isas
from litejit.codegen.dsl.machine import architecture, host_triple, pointer_size
from litejit.codegen.isa import Isa, wasm


class System(NamedTuple):
    # LLVM reads a triple's parts by position. Without the vendor it misses the system, and so its reserved registers.
    triple: str  # with {} for the version
    spellings: str  # a pattern of the triples that name it; its group is the oldest version of the system to run on
    isa: str  # the default, which nearly all its CPUs have
    version: str = ""  # where the triple gives none
    features: frozenset[str] = frozenset()  # that all its CPUs have


_ARM, _ARM32, _VERSION = "(?:aarch64|arm64)", "arm(?:v7[al]?)?", r"([\d.]*)"
_VENDOR, _SSE2, _SSE4 = "(?:-unknown|-none|-pc|-conda)?", frozenset({"sse2"}), frozenset({"sse2", "sse4.1"})
SYSTEMS = {
    "aarch64-linux-gnu": System("aarch64-unknown-linux-gnu", rf"{_ARM}{_VENDOR}-linux(?:-gnu|-musl)?()", "neon"),
    "aarch64-linux-android": System(
        "aarch64-unknown-linux-android{}", rf"{_ARM}{_VENDOR}-linux-android{_VERSION}", "neon", "21"
    ),
    "arm-linux-gnueabihf": System(
        "armv7a-unknown-linux-gnueabihf", rf"{_ARM32}{_VENDOR}-linux-(?:gnu|musl)eabihf()", "neon32"
    ),
    "armv7a-linux-androideabi": System(
        "armv7a-unknown-linux-android{}", rf"{_ARM32}{_VENDOR}-linux-android(?:eabi)?{_VERSION}", "neon32", "21"
    ),
    "arm64-apple-macos": System(
        "arm64-apple-macos{}", rf"{_ARM}-apple-(?:darwin[\d.]*|macosx?){_VERSION}", "neon-dotprod", "11.0"
    ),
    "arm64-apple-ios": System("arm64-apple-ios{}", rf"{_ARM}-apple-ios{_VERSION}", "neon", "14.0"),
    "arm64-apple-ios-simulator": System(
        "arm64-apple-ios{}-simulator", rf"{_ARM}-apple-ios{_VERSION}-sim(?:ulator)?", "neon", "14.0"
    ),
    "x86_64-apple-ios-simulator": System(
        "x86_64-apple-ios{}-simulator", rf"x86_64-apple-ios{_VERSION}(?:-simulator)?", "portable", "14.0", _SSE4
    ),
    "x86_64-linux-gnu": System(
        "x86_64-unknown-linux-gnu", rf"x86_64{_VENDOR}-linux(?:-gnu|-musl)?()", "avx2", features=_SSE2
    ),
    "x86_64-linux-android": System(
        "x86_64-unknown-linux-android{}", rf"x86_64{_VENDOR}-linux-android{_VERSION}", "portable", "21", _SSE4
    ),
    "x86_64-windows-msvc": System(
        "x86_64-pc-windows-msvc", rf"x86_64{_VENDOR}-windows(?:-msvc[\d.]*)?(?:-elf)?()", "avx2", features=_SSE2
    ),
    "x86_64-windows-gnu": System(
        "x86_64-w64-windows-gnu", rf"x86_64(?:-w64|{_VENDOR})-(?:windows-gnu|mingw32)()", "avx2", features=_SSE2
    ),
    "wasm32": System("wasm32-unknown-unknown", r"wasm32(?:-unknown-unknown)?()", "wasm-simd"),
}


class Target(NamedTuple):
    triple: str
    isa: Isa
    given: frozenset[str] = frozenset()  # the features that need no check
    faster: tuple[Isa, ...] = ()  # on the web, others that the loader tries first, in this order

    @property
    def is_web(self) -> bool:
        return architecture(self.triple) == "wasm32"

    @property
    def isas(self) -> tuple[Isa, ...]:
        return *self.faster, self.isa


def choose_target(triple: str | None, isa_name: str | None, precision: str = "float32") -> Target:
    """With neither a triple nor an ISA, the code needs all that the JIT's does. Otherwise it needs only the ISA."""
    name, version = _find_system(triple or host_triple())
    system = SYSTEMS[name]
    if triple or isa_name:
        isa = isas.named(isa_name or system.isa)
        half = [feature for feature, fields in isa.options.items() if precision == "half" and "half_dot" in fields]
        isa = isa.using(system.features.union(half))
    else:
        isa = isas.named(isas.select().name).using(isas.host_features())
    architectures = architecture(name), *[""] * (pointer_size(name) == 8)
    fitting = [other.name for other in isas.ISAS.values() if other.architecture in architectures]
    if isa.name not in fitting:
        raise ValueError(f"{isa} is not an instruction set of {name}; name another target, or {', '.join(fitting)}")
    if precision == "half" and isa.half_dot is None:
        raise ValueError(f"{isa} has no 16-bit float arithmetic here; use the precision float32")
    faster = wasm.ISAS[:0:-1] if isa is wasm.SIMD and not isa_name else ()
    return Target(system.triple.format(version), isa, system.features, faster)


def _find_system(triple: str) -> tuple[str, str]:
    for name, system in SYSTEMS.items():
        if match := re.fullmatch(system.spellings, triple):
            return name, match[1] or system.version
    raise ValueError(f"cannot export for {triple!r}; the targets are {', '.join(SYSTEMS)}")
