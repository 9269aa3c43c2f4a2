"""Fuzz the reader and the planner with atheris, starting from our own generated models.

Each input is read, checked and, if it is valid and small, compiled and run. Half of the mutations work on bytes, and
half on tensors and nodes. A fault stops the run and leaves its input in the folder; give such files as FILES to run
them again.
"""

import random
import sys
from pathlib import Path

import atheris
import click

sys.path.insert(0, str(Path(__file__).parents[1]))  # the seeds and mutations are those of the quick test

# The kernels' generators are left out: their branches follow the shapes, and counting them only slows the run.
with atheris.instrument_imports(include=["litejit"], exclude=["litejit.codegen.dsl", "litejit.delegate.cpu.kernels"]):
    from tests.format import mutations, seeds

_HANG_SECONDS = 120
_MEMORY_MEGABYTES = 4096


def mutate(content: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    if rng.random() < 0.25:
        return atheris.Mutate(content, max_size)
    mutation = rng.choice((mutations.mutate_bytes, mutations.mutate_structure, mutations.mutate_structure))
    return mutation(content, rng)[:max_size]


def check(content: bytes) -> None:
    mutations.exercise(content)


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False))
@click.option("--minutes", type=click.IntRange(min=1), default=30, show_default=True)
@click.option("--folder", type=click.Path(file_okay=False, path_type=Path), default="build/fuzz", show_default=True)
def main(files, minutes, folder):
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for name, content in seeds.models().items():
        (corpus / name).write_bytes(content)
    flags = {
        "max_total_time": 60 * minutes,
        "timeout": _HANG_SECONDS,
        "rss_limit_mb": _MEMORY_MEGABYTES,
        "max_len": 2 * seeds.LONGEST,
        "len_control": 0,
        "mutate_depth": 2,  # more changes at once leave hardly a model that gets past validation
        "artifact_prefix": f"{folder}/",
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], *(f"-{flag}={value}" for flag, value in flags.items()), *(files or [str(corpus)])]
    atheris.Setup(arguments, check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
