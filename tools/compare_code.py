"""Show whether two commits generate the same machine code, schedules and packed weights for some models.

Each commit exports every model in a process of its own, so the two may be laid out in any way. Symbol names are left
out of the comparison: a renamed kernel is the same kernel. Without AFTER, the working tree is compared with BEFORE.

    python tools/compare_code.py HEAD~3 --model mobilenet_v2_qs8 --model other.tflite --isa avx2 --isa neon
"""

import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import click
from elftools.elf.elffile import ELFFile
from harness import arguments, report

ROOT = Path(__file__).parents[1]
MODELS = ("mobilenet_v1_0.35_96_qu8", "mobilenet_v2_0.35_96_fp16", "mobilenet_v3_small_0.75_128_qs8")

# Uses only the documented API, which every commit has.
EXPORT = """
import json, pathlib, sys
import litejit
for model, output, isa, threads in json.load(sys.stdin):
    target = "aarch64-linux-gnu" if isa.startswith("neon") else "x86_64-linux-gnu"
    try:
        litejit.export(model, output, target=target, isa=isa, threads=threads, name="model")
    except ValueError as error:
        pathlib.Path(output + ".refused").write_text(str(error))
"""


def checkout(commit: str | None, folder: Path) -> Path:
    if commit is None:
        return ROOT
    archive = subprocess.run(["git", "archive", commit, "litejit"], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def start_export(commit: str | None, folder: Path, jobs: list[tuple[Path, str, int]]) -> subprocess.Popen:
    folder.mkdir()
    environment = os.environ | {"PYTHONPATH": str(checkout(commit, folder))}
    process = subprocess.Popen([sys.executable, "-c", EXPORT], stdin=subprocess.PIPE, cwd=folder, env=environment)
    with process.stdin as pipe:
        pipe.write(json.dumps([(str(model), str(n), *rest) for n, (model, *rest) in enumerate(jobs)]).encode())
    return process


def contents(path: Path) -> dict[str, Counter] | None:
    """The bytes of an object's functions and data, by kind; None if the model could not be exported."""
    if not path.exists():
        return None
    elf = ELFFile(io.BytesIO(path.read_bytes()))
    sections = [section.data() for section in elf.iter_sections()]
    found = {"code": Counter(), "schedule": Counter(), "weights": Counter()}
    for symbol in elf.get_section_by_name(".symtab").iter_symbols():
        kind = "code" if symbol["st_info"]["type"] == "STT_FUNC" else symbol.name.removeprefix("litejit_")
        if kind in found:
            found[kind][sections[symbol["st_shndx"]][symbol["st_value"] :][: symbol["st_size"]]] += 1
    found["code"].update(part.data() for part in elf.iter_sections() if part.name.startswith(".rodata.cst"))
    return found


def verdicts(before: dict[str, Counter] | None, after: dict[str, Counter] | None) -> list[str]:
    if before is None or after is None:
        return ["same" if before is after else "refused by one"] * 3
    return [
        "same" if before[kind] == new else f"{(new - before[kind]).total()} of {new.total()} differ"
        for kind, new in after.items()
    ]


@click.command(help=__doc__)
@click.argument("before")
@click.argument("after", required=False)
@click.option("--model", "models", type=arguments.Model(), multiple=True, default=MODELS)
@click.option("--isa", "isas", multiple=True, default=("avx2", "avx512-vnni", "neon-dotprod"), show_default=True)
@click.option("--threads", type=click.IntRange(min=1), multiple=True, default=(2,), show_default=True)
def main(before, after, models, isas, threads):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = {model: folder / f"{number}.tflite" for number, model in enumerate(models)}
        for model, path in files.items():
            path.write_bytes(arguments.content(model))
        cases = list(itertools.product(models, isas, threads))
        jobs = [(files[model], isa, count) for model, isa, count in cases]
        sides = {folder / "before": before, folder / "after": after}
        if any(process.wait() for process in [start_export(commit, side, jobs) for side, commit in sides.items()]):
            sys.exit("an export failed")
        report.header("model", "isa", "threads", "code", "schedule", "weights")
        changed = False
        for number, (model, isa, count) in enumerate(cases):
            found = [contents(side / f"{number}.o") for side in sides]
            cells = verdicts(*found)
            changed |= set(cells) != {"same"}
            report.row(arguments.title(model), isa, str(count), *(cells if any(found) else ["refused by both"] * 3))
    sys.exit(changed)


if __name__ == "__main__":
    main()
