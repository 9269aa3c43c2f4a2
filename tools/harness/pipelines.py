"""Cycles for counted Arm code, estimated by llvm-mca, which models a core's pipelines but not its caches.

Each block is rated as if it were a loop, and weighted by how often it ran.
"""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable

from .counting import Block, Counts, instructions

_FEATURES = "-mattr=+dotprod,+fullfp16,+i8mm,+rdm,+lse,+rcpc,+bf16"
_ITERATIONS = 12
_RATED = 0.99  # the share of the instructions whose blocks are rated; the rest are taken to run at their mean rate
_UNMODELLED = re.compile(r"(blr?|br|ret|svc|mrs|msr|dc|isb|dmb|hint|bti|\w+asp)\b")  # llvm-mca gives a call 100 cycles


def _run(tool: str, options: list[str], text: str) -> str:
    program = shutil.which(f"{tool}-19") or shutil.which(tool)
    if program is None:
        raise RuntimeError(f"{tool} is not installed; it is in Debian's llvm-19")
    return subprocess.run([program, _FEATURES, *options], input=text, capture_output=True, text=True, check=True).stdout


def disassemble(codes: Iterable[bytes]) -> dict[bytes, list[str]]:
    codes = list(codes)
    text = _run("llvm-mc", ["-triple=aarch64", "--disassemble"], "\n".join(map(hex, b"".join(codes))))
    lines = iter(line.strip() for line in text.splitlines() if re.match(r"\s+[a-z]", line))
    return {code: [next(lines) for _ in range(len(code) // 4)] for code in codes}


def _joined(counts: Counts) -> Counts:
    """qemu cuts a long run of instructions into several blocks. This gives those that end on a branch."""
    left, starting, joined = Counter(counts), {block.address: block for block in counts}, Counter()
    for block in sorted(counts):
        runs, code = left[block], block.code
        while code[-1] & 0x1C != 0x14 and (following := starting.get(block.address + len(code))):  # bits 26 to 28
            left[following] -= runs
            code += following.code
        joined[Block(block.address, code)] = runs
    return +joined


class Pipeline:
    """One of llvm-mca's cores. It remembers the blocks that it has rated."""

    def __init__(self, core: str) -> None:
        self._core, self._cycles = core, {}

    def cycles(self, counts: Counts) -> float:
        counts = _joined(counts)
        total, covered, hot = instructions(counts), 0, []
        for block in sorted(counts, key=lambda block: -counts[block] * len(block.code)):
            if covered < _RATED * total:
                hot.append(block)
                covered += counts[block] * len(block.code) // 4
        self._rate({block.code for block in hot} - self._cycles.keys())
        return sum(counts[block] * self._cycles[block.code] for block in hot) * total / max(covered, 1)

    def _rate(self, codes: set[bytes]) -> None:
        if not codes:
            return
        texts = disassemble(codes)
        bodies = ("\n".join("nop" if _UNMODELLED.match(line) else line for line in lines) for lines in texts.values())
        regions = "".join(f"# LLVM-MCA-BEGIN\n{body}\n# LLVM-MCA-END\n" for body in bodies)
        options = ["-mtriple=aarch64", f"-mcpu={self._core}", f"-iterations={_ITERATIONS}", "-all-views=0"]
        totals = re.findall(r"Total Cycles:\s+(\d+)", _run("llvm-mca", [*options, "-summary-view"], regions))
        self._cycles |= {code: int(total) / _ITERATIONS for code, total in zip(texts, totals, strict=True)}
