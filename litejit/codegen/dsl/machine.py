"""From functions to an object file, and from an object file to code in this process."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from litejit.codegen.dsl.function import Function

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Held for every use of LLVM, so that a fork can wait until no thread is inside it.
LLVM_LOCK = threading.RLock()

# Full-width vectors stay whole, and nothing turns into a call to the C library.
_ATTRIBUTES = 'nounwind "no-builtins" "prefer-vector-width"="512" "min-legal-vector-width"="512"'

_USUAL_TRIPLES = {"arm": "armv7a-unknown-linux-gnueabihf", "wasm32": "wasm32-unknown-unknown"}


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def architecture(triple: str) -> str:
    name = triple.split("-")[0]
    return "aarch64" if name == "arm64" else "arm" if name.startswith("arm") else name


def pointer_size(triple: str) -> int:
    """In bytes. An address in one of litejit's own tables fills a word of 8 in any case, with its low bytes first."""
    return 4 if architecture(triple) in ("arm", "wasm32") else 8


def host_triple(wanted: str = "") -> str:
    """What this process can load; for another architecture than its own, Linux on that."""
    with LLVM_LOCK:
        triple = llvm.get_process_triple()
    if wanted and wanted != architecture(triple):
        return _USUAL_TRIPLES.get(wanted, f"{wanted}-linux-gnu")
    return f"{triple}-elf" if "windows" in triple else triple  # LLVM's loader is reliable there only for ELF


@cache
def host_features() -> frozenset[str]:
    with LLVM_LOCK:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@dataclass(frozen=True)
class Constant:
    """Read-only data that starts on a cache line: bytes, or words that point at the things with these names."""

    name: str
    content: bytes | Sequence[str]

    def text(self, linkage: str) -> str:
        if isinstance(self.content, bytes):
            escaped = "\\" + self.content.hex("\\") if self.content else ""
            value = f'[{len(self.content)} x i8] c"{escaped}"'
        else:
            word = "{ptr, [0 x i64]}"  # which pads a shorter pointer to 8 bytes
            words = (f"{word} {{ptr @{name}, [0 x i64] zeroinitializer}}" for name in self.content)
            value = f"[{len(self.content)} x {word}] [{', '.join(words)}]"
        return f"@{self.name} = {linkage} constant {value}, align 64"


@dataclass(frozen=True)
class Machine:
    """What code is generated for."""

    triple: str
    features: frozenset[str] = frozenset()

    def object(self, functions: Sequence[Function], private: Sequence[Function | Constant] = ()) -> bytes:
        """An object file that defines `functions` for others, and `private` for their use only."""
        with LLVM_LOCK, self._module(functions, private) as (target, module):
            return target.emit_object(module)

    def assembly(self, functions: Sequence[Function]) -> str:
        with LLVM_LOCK, self._module(functions, ()) as (target, module):
            return target.emit_assembly(module)

    @contextmanager
    def _module(
        self, functions: Sequence[Function], private: Sequence[Function | Constant]
    ) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
        # dso_local spares calls within the object a table of addresses, which the loader would have to make.
        parts = [part.text("dso_local", self._export(part.name)) for part in functions]
        parts += [part.text("internal") for part in private]
        bodies = [part for part in (*functions, *private) if isinstance(part, Function)]
        parts += [line for function in bodies for line in function.declarations.values()]
        # LLVM would spill a 64-byte register across two cache lines rather than align the stack for it.
        parts.append(f"attributes #0 = {{ {_ATTRIBUTES} {'alignstack=64' * ('avx512f' in self.features)} }}")
        target, heading = _kept_target(self)
        text = "\n".join([heading, *dict.fromkeys(parts)])  # kernels may be equal too
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            _prepare(module, target)
            yield target, module

    @property
    def _is_wasm(self) -> bool:
        return architecture(self.triple) == "wasm32"

    def _export(self, name: str) -> str:
        return f'"wasm-export-name"="{name}"' if self._is_wasm else ""

    def _target(self) -> llvm.TargetMachine:
        _initialize()
        # Without this LLVM splits vpdpwssd in two to shorten its latency, which a tile's other sums hide anyway.
        tuning = {"fast-dpwssd"} if self.features & {"avxvnni", "avx512vnni"} else set()
        if architecture(self.triple) == "arm":  # whose default scheduler spills a tile's sums
            tuning.add("use-misched")
        features = ",".join(f"+{feature}" for feature in sorted(self.features | tuning))
        target = llvm.Target.from_triple(self.triple)
        # In Windows' JIT a large frame calls the system's stack probe, which may lie anywhere. On x86-64 a near call
        # would need a table of addresses, for which llvmlite reserves no memory. On Arm the loader adds a stub instead,
        # and LLVM cannot write the large model's call into an ELF object.
        far = self.triple.endswith("-elf") and architecture(self.triple) == "x86_64"
        reloc, model = ("static", "large") if far else ("pic", "small")
        if self._is_wasm:  # a module has a memory of its own, so its addresses are known
            reloc, model = "static", "default"
        return target.create_target_machine("", features, opt=1, reloc=reloc, codemodel=model)


@cache
def _kept_target(machine: Machine) -> tuple[llvm.TargetMachine, str]:
    """With the lines that declare it in a module. Its tables take as long to build as a small kernel to compile."""
    target = machine._target()
    return target, f'target triple = "{target.triple}"\ntarget datalayout = "{target.target_data}"'


def _prepare(module: llvm.ModuleRef, target: llvm.TargetMachine) -> None:
    """Kernels arrive tiled, unrolled and vectorized, so the only pass is the one that puts variables in registers."""
    module.verify()
    with llvm.create_new_module_pass_manager() as passes, llvm.create_pipeline_tuning_options() as options:
        passes.add_sroa_pass()
        with llvm.create_pass_builder(target, options) as builder:
            passes.run(module, builder)


class Library:
    """An object file loaded into this process, for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        with LLVM_LOCK:
            _unload()
            target = Machine(host_triple())._target()
            # llvmlite's memory manager keeps an object's code and constants together, within reach of near addressing.
            self._engine = llvm.create_mcjit_compiler(empty := llvm.parse_assembly(""), target, use_lmm=True)
            self._engine.remove_module(empty)  # which it would compile, in more time than loading takes
            empty.close()
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        # The last reference may go in any thread, which should not have to wait for a compile: the next load frees it.
        # LLVM keeps pointing into `code` until then.
        weakref.finalize(self, _unused.append, (self._engine, code)).atexit = False

    def address(self, symbol: str) -> int:
        """0 where this library does not define the symbol."""
        with LLVM_LOCK:
            return self._engine.get_function_address(symbol)


_unused: list[tuple[llvm.ExecutionEngine, bytes]] = []


def _unload() -> None:
    while _unused:
        engine, _code = _unused.pop()
        engine.close()
