"""Which instructions a 64-bit Arm program executes, by a plugin for qemu 7.2.

The program divides its run into spans, and ends each with the system call `MARK`, whose argument is the span's tag.
"""

import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from litejit.codegen import isa
from litejit.codegen.dsl import Function, Ptr, i32, i64

MARK = 173  # getppid, which ignores its arguments
_MOST_BLOCKS = 2**22
_NEW_BLOCK, _END_OF_SPAN = 0, 1  # a record is its kind, a number, a size, and so many bytes


class Block(NamedTuple):
    """Instructions that always run together."""

    address: int
    code: bytes


Counts = Counter[Block]  # how often each ran


def instructions(counts: Counts) -> int:
    return sum(len(block.code) // 4 * runs for block, runs in counts.items())


def trace(command: Sequence[str | Path], core: str, root: Path, environment: dict[str, str]) -> dict[int, Counts]:
    """What the spans of each tag execute. Files under `root` stand in for the system's. It must print nothing."""
    with tempfile.TemporaryDirectory() as folder:
        qemu = ["qemu-aarch64", "-L", root, "-cpu", core, "-plugin", _plugin(Path(folder))]
        done = subprocess.run([*qemu, *command], capture_output=True, env=environment)
    if done.returncode:
        raise RuntimeError(f"the emulated program ended with status {done.returncode}: {done.stderr.decode()}")
    records, blocks, at = memoryview(done.stdout), [], 0
    runs: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(_MOST_BLOCKS, np.int64))
    while at < len(records):
        kind, number, size = records[at : at + 24].cast("q")
        content, at = records[at + 24 : at + 24 + size], at + 24 + size
        if kind == _NEW_BLOCK:
            blocks.append(Block(number, bytes(content)))
        else:
            runs[number][: size // 8] += np.frombuffer(content, np.int64)
    spans: dict[int, Counts] = {tag: Counter() for tag in runs}
    for tag, counts in runs.items():
        for number in np.flatnonzero(counts[: len(blocks)]):
            spans[tag][blocks[number]] += int(counts[number])
    return spans


def call(k: Function, name: str, *arguments: int | Ptr):
    """A C function of integers and pointers."""
    return k.intrinsic(name, i64, None, *(k.index(x) if isinstance(x, int) else x for x in arguments))


def _plugin(folder: Path) -> Path:
    """It has a counter for each block that qemu translates, and writes records to the standard output."""

    def counters(k: Function) -> tuple[Ptr, Ptr]:
        """How many are in use, and the first."""
        return Ptr(k, "@counters"), Ptr(k, "@counters") + 8

    def record(k: Function, kind: int, number, size, content: Ptr) -> None:
        head = k.stack(24)
        for place, word in enumerate([k.index(kind), number, size]):
            (head + 8 * place).store(word)
        call(k, "write", 1, head, k.index(24))
        call(k, "write", 1, content, size)

    translated = k = Function("translated", 2)
    block, (used, first) = k.parameters[1], counters(k)
    start = call(k, "qemu_plugin_insn_haddr", Ptr.at(call(k, "qemu_plugin_tb_get_insn", block, 0)))
    size = call(k, "qemu_plugin_tb_n_insns", block) * 4
    record(k, _NEW_BLOCK, call(k, "qemu_plugin_tb_vaddr", block), size, Ptr.at(start))
    call(k, "qemu_plugin_register_vcpu_tb_exec_inline", block, 0, first + used.fetch_add(1) * 8, 1)

    system_call = k = Function("system_call", 4)
    (_, _, number, tag), (used, first) = k.parameters, counters(k)
    with k.when(number.address.equals(MARK)):
        record(k, _END_OF_SPAN, tag.address.to(i32).to(i64), used.load(i64) * 8, first)
        call(k, "memset", first, 0, used.load(i64) * 8)

    install = k = Function("qemu_plugin_install")
    call(k, "qemu_plugin_register_vcpu_tb_trans_cb", k.parameters[0], Ptr(k, "@translated"))
    call(k, "qemu_plugin_register_vcpu_syscall_cb", k.parameters[0], Ptr(k, "@system_call"))
    k.declarations["counters"] = f"@counters = internal global [{1 + _MOST_BLOCKS} x i64] zeroinitializer"
    k.declarations["version"] = "@qemu_plugin_version = constant i32 1"

    (folder / "plugin.o").write_bytes(isa.PORTABLE.machine().object([install], [translated, system_call]))
    subprocess.run(["gcc", "-shared", "plugin.o", "-o", "plugin.so"], cwd=folder, check=True)
    return folder / "plugin.so"
