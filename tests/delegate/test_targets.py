"""The systems that code is exported for."""

import re
import shutil
import subprocess

import pytest
from llvmlite.binding import get_triple_parts

import litejit
from litejit.codegen.dsl.machine import architecture
from litejit.codegen.isa import ISAS
from litejit.delegate.export.cpu_check import cpu_check
from litejit.delegate.export.targets import SYSTEMS, choose_target
from tests.runtime import graphs


@pytest.mark.parametrize(
    ("given", "triple", "isa_name"),
    [
        ("aarch64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "neon"),
        ("aarch64-linux-android29", "aarch64-unknown-linux-android29", "neon"),
        ("arm64-apple-darwin23.1.0", "arm64-apple-macos11.0", "neon-dotprod"),
        ("aarch64-apple-ios16.0", "arm64-apple-ios16.0", "neon"),
        ("arm64-apple-ios17.0-simulator", "arm64-apple-ios17.0-simulator", "neon"),
        ("armv7l-unknown-linux-gnueabihf", "armv7a-unknown-linux-gnueabihf", "neon32"),
        ("armv7a-linux-androideabi24", "armv7a-unknown-linux-android24", "neon32"),
        ("x86_64-linux-android", "x86_64-unknown-linux-android21", "portable"),
        ("x86_64-pc-windows-msvc-elf", "x86_64-pc-windows-msvc", "avx2"),
        ("x86_64-w64-mingw32", "x86_64-w64-windows-gnu", "avx2"),
        ("x86_64-pc-linux-gnu", "x86_64-unknown-linux-gnu", "avx2"),
    ],
)
def test_spellings_of_targets(given, triple, isa_name):
    target = choose_target(given, None)
    assert (target.triple, target.isa.name) == (triple, isa_name)


def test_a_named_isa_assumes_none_of_this_cpus_options():
    assert "avx512vbmi" not in choose_target("x86_64-linux-gnu", "avx512-vnni").isa.needs
    assert "fullfp16" in choose_target("aarch64-linux-gnu", "neon-dotprod", "half").isa.needs


@pytest.mark.parametrize("name", [name for name in SYSTEMS if name != "wasm32"])
def test_llvm_knows_each_targets_system(name):
    parts = get_triple_parts(choose_target(name, None).triple)
    assert parts.OS in ("linux", "macosx", "ios", "windows")
    assert (parts.Env == "android") == ("android" in name)


# Plain Linux leaves x18 free, which shows that the model needs enough registers for the test to mean something.
@pytest.mark.parametrize("name", [name for name in SYSTEMS if architecture(name) == "aarch64"])
def test_x18_is_used_only_where_the_system_does_not_reserve_it(name, tmp_path):
    objdump = shutil.which("llvm-objdump-19") or shutil.which("llvm-objdump") or pytest.skip("needs llvm-objdump")
    exported = litejit.export(graphs.classifier(), tmp_path / "model", target=name)
    assembly = subprocess.check_output([objdump, "--disassemble", exported.object], text=True)
    assert bool(re.search(r"\b[xw]18\b", assembly)) == (name == "aarch64-linux-gnu")


@pytest.mark.parametrize("name", [name for name in SYSTEMS if name != "wasm32"])
def test_a_header_can_ask_about_every_feature(name):
    target = choose_target(name, None)
    for isa in (isa for isa in ISAS.values() if isa.architecture == architecture(name)):
        whole = isa.using(frozenset(isa.options))
        body = cpu_check(target._replace(isa=whole)).body
        assert body.count("&&") >= len(whole.needs - {"neon", "f16c"}) - 1
