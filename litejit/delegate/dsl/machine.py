"""From functions to an object file, and from an object file to code in this process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from litejit.delegate.dsl.function import Function

LLVM_VERSION = ".".join(map(str, llvm.llvm_version_info))

# Full-width vectors stay whole, and nothing turns into a call to the C library.
_ATTRIBUTES = 'attributes #0 = { nounwind "no-builtins" "prefer-vector-width"="512" "min-legal-vector-width"="512" }'


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def architecture(triple: str) -> str:
    name = triple.split("-")[0]
    return "aarch64" if name == "arm64" else name


def host_triple(wanted: str = "") -> str:
    """What this process can load; for another architecture than its own, Linux on that."""
    triple = llvm.get_process_triple()
    if wanted and wanted != architecture(triple):
        return f"{wanted}-linux-gnu"
    return f"{triple}-elf" if "windows" in triple else triple  # LLVM's loader is reliable there only for ELF


@cache
def host_features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@dataclass(frozen=True)
class Machine:
    """What code is generated for."""

    triple: str
    features: frozenset[str] = frozenset()
    cpu: str = ""

    def object(self, functions: Sequence[Function]) -> bytes:
        with llvm.create_context() as context, self._target() as target, _parse(functions, target, context) as module:
            return target.emit_object(module)

    def assembly(self, functions: Sequence[Function]) -> str:
        with llvm.create_context() as context, self._target() as target, _parse(functions, target, context) as module:
            return target.emit_assembly(module)

    def _target(self) -> llvm.TargetMachine:
        _initialize()
        features = ",".join(f"+{feature}" for feature in sorted(self.features))
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, features, opt=1, reloc="pic", codemodel="small")


def _parse(functions: Sequence[Function], target: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    """Kernels arrive tiled, unrolled and vectorized, so the only pass is the one that puts variables in registers."""
    declarations = {line: None for function in functions for line in function.declarations.values()}
    module = llvm.parse_assembly("\n".join([*(f.text() for f in functions), *declarations, _ATTRIBUTES]), context)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    with llvm.create_new_module_pass_manager() as passes, llvm.create_pipeline_tuning_options() as options:
        passes.add_sroa_pass()
        with llvm.create_pass_builder(target, options) as builder:
            passes.run(module, builder)
    return module


class Library:
    """An object file loaded into this process, for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        target = Machine(host_triple())._target()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target, use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._code = code  # LLVM keeps pointing into it

    def address(self, symbol: str) -> int:
        """0 where this library does not define the symbol."""
        return self._engine.get_function_address(symbol)
