"""Fuzz the reader, the planner and the kernels with atheris, starting from our own generated models.

Each input is read, checked and, if it is valid and small, compiled and run against guard pages. Mutations work on
bytes, on one tensor or node, or on the whole model in ways that keep it valid. A fault or a slow input stops the run
and leaves its file in the folder; give such files as FILES to run them again.
"""

import pkgutil
import random
import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

import atheris
import click

sys.path.insert(0, str(Path(__file__).parents[1]))  # the seeds and mutations are those of the quick test

# The DSL is left out: it has few branches and runs most often, so counting them only slows the run.
with atheris.instrument_imports(include=["litejit"], exclude=["litejit.codegen.dsl"]):
    for package in "ops", "passes", "runtime", "delegate.cpu":  # which litejit would import later, uncounted
        for module in pkgutil.walk_packages(import_module(f"litejit.{package}").__path__, f"litejit.{package}."):
            import_module(module.name)
    from tests.format import exercise, mutations, seeds

_SLOW_SECONDS = 5  # of this process's CPU time, so that a busy machine is no fault
_HANG_SECONDS = 120
_MEMORY_MEGABYTES = 4096
_REPORT_EVERY = 2000  # inputs
_LONGEST = 2**16  # bytes
_MUTATIONS = (mutations.mutate_bytes, *[mutations.mutate_structure] * 3, *[mutations.mutate_soundly] * 3)


def mutate(content: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    if rng.random() < 0.125:
        return atheris.Mutate(content, max_size)
    return rng.choice(_MUTATIONS)(content, rng)[:max_size]


class Checker:
    def __init__(self) -> None:
        self.outcomes: Counter[exercise.Outcome] = Counter()
        self.slowest = 0.0

    def __call__(self, content: bytes) -> None:
        start = time.process_time()
        self.outcomes[exercise.exercise(content)] += 1
        self.slowest = max(self.slowest, time.process_time() - start)
        assert self.slowest < _SLOW_SECONDS, f"the input took {self.slowest:.1f} s"
        if (total := self.outcomes.total()) % _REPORT_EVERY == 0:
            shares = (f"{self.outcomes[outcome] / total:.0%} {outcome.name.lower()}" for outcome in exercise.Outcome)
            print(f"{total:,} inputs: {', '.join(shares)}; the slowest took {self.slowest:.1f} s", flush=True)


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
        "max_len": _LONGEST,
        "len_control": 0,
        "mutate_depth": 2,  # more changes at once leave hardly a model that gets past validation
        "artifact_prefix": f"{folder}/",
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], *(f"-{flag}={value}" for flag, value in flags.items()), *(files or [str(corpus)])]
    atheris.Setup(arguments, Checker(), custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
