"""The C with which a header asks whether the CPU has an export's instructions."""

from __future__ import annotations

from typing import NamedTuple

from litejit.codegen.dsl.machine import architecture
from litejit.codegen.isa.arm_host import ARM_FEATURES, AT_HWCAP
from litejit.delegate.export.targets import Target

_ARM32_BITS = {"neon": 12, "vfp4": 16}  # in the word `AT_HWCAP`

# The leaf and the subleaf of `cpuid`, the register from eax to edx, and the bit.
_CPUID = {
    "sse4.1": (1, 0, 2, 19),
    "fma": (1, 0, 2, 12),
    "f16c": (1, 0, 2, 29),
    "avx2": (7, 0, 1, 5),
    "avx512f": (7, 0, 1, 16),
    "avx512dq": (7, 0, 1, 17),
    "avx512bw": (7, 0, 1, 30),
    "avx512vl": (7, 0, 1, 31),
    "avx512vbmi": (7, 0, 2, 1),
    "avx512vbmi2": (7, 0, 2, 6),
    "avx512vnni": (7, 0, 2, 11),
    "avxvnni": (7, 1, 0, 4),
    "avx512bf16": (7, 1, 0, 5),
}
_OSXSAVE = 27
_SAVED_REGISTERS = {16: 0, 32: 0x4, 64: 0xE4}  # the state that Windows must save for vectors of each size


class CpuCheck(NamedTuple):
    includes: tuple[str, ...]
    body: str  # of a function that returns whether the CPU will do
    attribute: str = ""  # lines before that function


def cpu_check(target: Target) -> CpuCheck:
    needs, cpu = sorted(target.isa.needs - target.given), architecture(target.triple)
    arm = [ARM_FEATURES[name] for name in needs if name in ARM_FEATURES]  # every 64-bit Arm has NEON
    if not (arm if cpu == "aarch64" else needs):
        return CpuCheck((), "return 1;")
    if "windows" in target.triple:
        return _windows(needs, _SAVED_REGISTERS[target.isa.vector_size])
    if cpu == "x86_64":  # every CPU with AVX2 has F16C, which not all compilers can ask about
        tests = [f'__builtin_cpu_supports("{name}")' for name in needs if name != "f16c"]
        return CpuCheck((), f"__builtin_cpu_init();\n    return {_all(tests)};")
    if "apple" in target.triple:
        tests = [f'!sysctlbyname("{feature.apple}", &has, &size, NULL, 0) && has' for feature in arm]
        return CpuCheck(("sys/sysctl.h",), f"int has = 0;\n    size_t size = sizeof has;\n    return {_all(tests)};")
    bits = [(AT_HWCAP, _ARM32_BITS[name]) for name in needs] if cpu == "arm" else [feature[:2] for feature in arm]
    return CpuCheck(("sys/auxv.h",), f"return {_all([f'(getauxval({word}) >> {bit} & 1)' for word, bit in bits])};")


def _windows(needs: list[str], saved: int) -> CpuCheck:
    places = [_CPUID[name] for name in needs]
    state = f"(__cpuidex(words, 1, 0), words[2] >> {_OSXSAVE} & 1) && (_xgetbv(0) & {saved:#x}) == {saved:#x}"
    tests = [
        *([state] if saved else []),
        f"(__cpuidex(words, 0, 0), words[0] >= {max(leaf for leaf, *_ in places)})",
        *(f"(__cpuidex(words, {leaf}, {part}), words[{word}] >> {bit} & 1)" for leaf, part, word, bit in places),
    ]
    body = f"""\
static volatile int found; /* cpuid is slow in a virtual machine */
    int words[4];
    if (!found) found = {_all(tests)};
    return found;"""
    attribute = '#if defined __GNUC__ || defined __clang__\n__attribute__((target("xsave")))\n#endif\n'
    return CpuCheck(("intrin.h",), body, attribute)


def _all(tests: list[str]) -> str:
    return "\n        && ".join(tests)
