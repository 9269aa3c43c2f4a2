"""Loading code as other systems and other CPUs do."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from litejit.codegen import isa as isas
from litejit.codegen.dsl import Function, f32, machine
from litejit.delegate.cpu import driver
from tests.delegate import emulator, harness
from tests.delegate.targets import BEST, CHOSEN

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs x86-64 Linux")

# The whole package on two threads, beside its reference. An argument replaces the triple that LLVM reports.
SCRIPT = """
import sys, llvmlite.binding, numpy, litejit
from litejit.codegen import isa
from tests.delegate.networks import Network
if sys.argv[1:]:
    llvmlite.binding.get_process_triple = lambda: sys.argv[1]
net = Network((1, 40, 40, 8), "int8").conv(48, (3, 3)).depthwise().apply(litejit.ops.HardSwish()).conv(16)
x = numpy.random.default_rng(0).integers(-128, 128, (1, 40, 40, 8), numpy.int8)
model = litejit.load(net.graph(), threads=2, strict=True)
print(isa.select(), (model(x) == litejit.load(net.graph(), reference=True)(x)).all())
"""


def run_package(*arguments, under=()):
    environment = {name: value for name, value in os.environ.items() if name != "LITEJIT_ISA"}
    command = [*under, sys.executable, "-c", SCRIPT, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_mach_o_objects_load_and_run():
    # On x86-64, macOS calls functions as Linux does.
    assert run_package("x86_64-apple-darwin23.0.0") == [BEST.name, "True"]


@pytest.mark.skipif(not CHOSEN or not shutil.which("qemu-x86_64"), reason="set LITEJIT_TEST_ISAS and install qemu-user")
@pytest.mark.parametrize(("cpu", "name"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_older_cpus_get_code_that_they_can_run(cpu, name):
    assert run_package(under=["qemu-x86_64", "-cpu", cpu]) == [name, "True"]


@pytest.mark.parametrize(("triple", "name"), [("x86_64-pc-windows-msvc", "avx2"), ("aarch64-pc-windows-msvc", "neon")])
def test_on_windows_the_driver_is_an_elf_object_that_needs_nothing(triple, name, monkeypatch):
    monkeypatch.setattr(llvm, "get_process_triple", lambda: triple)
    code = isas.named(name).machine().object(driver.functions(isas.named(name)))
    assert code.startswith(b"\x7fELF")
    assert harness.undefined_symbols(code) == []


def large_frame(triple):
    k = Function("scale")
    spare, data = k.stack(20_000), k.parameters[0]
    (spare + data.address % 4096).store(data.load(f32, 4) * k.vector(f32, [2, 3, 4, 5]))
    data.store((spare + data.address % 4096).load(f32, 4))
    code = machine.Machine(triple).object([k])
    assert harness.undefined_symbols(code) == ["__chkstk"]
    return code


@pytest.mark.skipif(not emulator.AVAILABLE, reason=emulator.MISSING)
def test_a_function_with_a_large_frame_runs_on_windows_for_arm(tmp_path):
    """Linux calls functions in the same way there. The probe that stands in for Windows' own only returns."""
    (tmp_path / "scale.o").write_bytes(large_frame("aarch64-pc-windows-msvc-elf"))
    (tmp_path / "main.c").write_text(
        "int scale(float *); void __chkstk(void) {}"
        "int main(void) { float x[4] = {1, 1, 1, 1}; scale(x); return x[0] * x[1] * x[2] * x[3]; }"
    )
    subprocess.run([emulator.tool("gcc", "neon"), "main.c", "scale.o", "-o", "main"], cwd=tmp_path, check=True)
    assert subprocess.run([*emulator.command("neon"), tmp_path / "main"]).returncode == 2 * 3 * 4 * 5


def test_a_windows_function_with_a_large_frame_reaches_its_stack_probe():
    """Windows has `__chkstk` in ntdll, far from the code. Here a function that changes no register stands in."""
    code = large_frame("x86_64-pc-windows-msvc-elf")
    probe, caller = Function("probe", 0), Function("caller", 2)
    probe.emit("ret i32 undef\nunused:")
    caller.emit("call win64cc i32 %p0(ptr %p1)")
    helpers = machine.Library(isas.PORTABLE.machine().object([probe, caller]))
    llvm.add_symbol("__chkstk", helpers.address("probe"))
    library, values = machine.Library(code), np.ones(4, np.float32)
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(helpers.address("caller"))
    call(library.address("scale"), values.ctypes.data)
    assert values.tolist() == [2, 3, 4, 5]
