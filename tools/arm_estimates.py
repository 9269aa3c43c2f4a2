"""Judge the Arm convolutions without an Arm CPU: count spills in their inner loops, and ask llvm-mca for their speed.

A loop's figure is its rate of multiplying instructions, as a share of that of a loop of nothing else. It leaves out
caches and the work around the loop. The exit status is 1 if a loop spills, or if the pointwise loops of a dot
instruction are under 85% together.
"""

import re
import shutil
import subprocess
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import click
from harness import arguments, report

from litejit.codegen import isa
from litejit.delegate.cpu import compiler, lowering
from litejit.format import read
from litejit.graph import Graph
from litejit.passes.specialize import specialize

CORES = {
    "neon": ["cortex-a72"],
    "neon-dotprod": ["cortex-a55", "neoverse-n1", "neoverse-v1"],
    "neon-i8mm": ["neoverse-n2", "neoverse-v1", "neoverse-v2"],
}
KINDS = {"1x1 gemm": "pointwise", "depthwise": "depthwise"}  # by the words in a step's label
SHALLOW = "shallow pointwise, with its output stage"  # these have no loop over the depth, only one over tiles
JUDGED = {"neoverse-n1", "neoverse-n2"}  # the Cortex-A76's and the Cortex-A710's server twins
LEAST_SHARE = 0.85

_BLOCK_THAT_REPEATS = re.compile(r"^(\.LBB\w+):.*\n((?:\t.*\n)*?\t(?:b\.\w+|cbn?z)\t.*\1\n)", re.MULTILINE)
_MULTIPLY = re.compile(r"^\t(?:sdot|smmla|smull2?|fmla)\tv.*\n", re.MULTILINE)
_STORE = re.compile(r"^\tst\w+\t(?!.*\[sp)", re.MULTILINE)


class Loop(NamedTuple):
    text: str
    macs: int  # of its layer

    @property
    def spills(self) -> int:
        return len(re.findall(r"\[sp\b", self.text))


def inner_loops(graph: Graph, target: isa.Isa) -> dict[str, list[Loop]]:
    """The loop with the most multiplies in each layer's main kernel."""
    loops = defaultdict(list)
    for part in (part for part in compiler.split(graph) if not lowering.refusal(part.nodes[0])):
        steps, schedule = compiler.plan(part, target, 1, "float32")
        kernels = list(schedule.kernels)
        for step in steps:
            for kind in (kind for words, kind in KINDS.items() if words in step.label):
                texts = [text for number in schedule.used[step] for text in _loops(kernels[number], target)]
                if text := max(filter(_MULTIPLY.search, texts), key=lambda t: len(_MULTIPLY.findall(t)), default=None):
                    whole_tile = kind == "pointwise" and _STORE.search(text)
                    loops[SHALLOW if whole_tile else kind].append(Loop(text, step.macs))
    return loops


@cache
def _loops(kernel, target: isa.Isa) -> list[str]:
    assembly = target.machine("aarch64-linux-gnu").assembly([compiler.generate(kernel, target)])
    return [body for _, body in _BLOCK_THAT_REPEATS.findall(assembly)]


@cache
def cycles(text: str, core: str) -> float:
    program = shutil.which("llvm-mca-19") or shutil.which("llvm-mca")
    if program is None:
        raise click.ClickException("llvm-mca is not installed; it is in Debian's llvm-19")
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=200", "-instruction-info=0"]
    answer = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", answer)[1]) / 200


def share_of_peak(loop: Loop, core: str) -> float:
    multiplies = _MULTIPLY.findall(loop.text)
    independent = "".join(re.sub(r"\tv\d+", f"\tv{n}", re.sub(r" v\d+", " v31", multiplies[0])) for n in range(24))
    return cycles(independent, core) / 24 * len(multiplies) / cycles(loop.text, core)


@click.command(help=__doc__)
@click.argument("model", type=arguments.Model(), default="mobilenet_v2_qs8")
@click.option("--quick", is_flag=True, help="Only neon-dotprod, on the Neoverse N1.")
def main(model, quick):
    graph, failed = specialize(read(arguments.content(model))), False
    report.header("ISA", "core", "loops", "layers", "spills", "share of peak", "worst layer")
    for name, cores in ({"neon-dotprod": ["neoverse-n1"]} if quick else CORES).items():
        for kind, loops in sorted(inner_loops(graph, isa.named(name)).items()):
            spills = sum(loop.spills for loop in loops)
            for core in cores:
                shares = [share_of_peak(loop, core) for loop in loops]
                time = sum(loop.macs / share for loop, share in zip(loops, shares, strict=True))
                overall = sum(loop.macs for loop in loops) / time
                report.row(name, core, kind, len(loops), spills, f"{overall:.0%}", f"{min(shares):.0%}")
                failed |= spills > 0 or (kind == "pointwise" and core in JUDGED and overall < LEAST_SHARE)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
