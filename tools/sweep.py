"""Time seeded models that nobody tuned to, and rank them by the ratio to the faster peer, the worst first.

Half of them are single operators, of every kind and type, and the rest are blocks of networks and loops. Each is first
compared with its reference through every interface, on 1 to 16 threads. The exit status is 1 if any differs.

A model's number and the seed name it for good: --number runs it again, and --save keeps its file.
"""

import multiprocessing
import statistics
import sys
from collections import defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
from rich.console import Console
from rich.progress import track

sys.path.insert(0, str(Path(__file__).parents[1]))  # the operators' cases are those of the tests

from tools.harness import arguments, checking, measure, report, untuned

_FLOOR = 0.9
_NEGLIGIBLE = 5e-6  # seconds


def behind(result: measure.Comparison) -> bool:
    return result.ratio < _FLOOR and result.times[measure.OURS] - result.rival > _NEGLIGIBLE


def by_kind(results: dict[int, measure.Comparison]) -> None:
    groups = defaultdict(list)
    for number, result in results.items():
        if result.ratio:
            groups[untuned.kind_of(number)].append(result)
    report.header("kind", "models", "geometric mean", "minimum", f"under {_FLOOR}x by more than 5 µs")
    for kind, group in sorted(groups.items(), key=lambda item: min(result.ratio for result in item[1])):
        ratios = [result.ratio for result in group]
        mean, least = report.times(statistics.geometric_mean(ratios)), report.times(min(ratios))
        report.row(kind, len(group), mean, least, sum(map(behind, group)))


Outcome = tuple[measure.Comparison, list[str]]  # a model's times, and what was wrong with its results


def run(seed: int, number: int, setup: measure.Setup, save: Path | None, check: bool) -> Outcome:
    name, content, inputs = untuned.model(seed, number)
    if save:
        save.mkdir(parents=True, exist_ok=True)
        (save / f"sweep_{seed}_{number}.tflite").write_bytes(content)
    faults = [f"{name}, {fault}" for fault in checking.faults(content, inputs)] if check else []
    result = measure.compare(name, content, setup, inputs)
    return replace(result, failures=result.failures | dict.fromkeys(setup.without, "left out after a crash")), faults


class Worker:
    """A child process, since the peers crash on some of these files. They are then left out, one after the other."""

    _pool: ProcessPoolExecutor | None = None

    def run(self, seed: int, number: int, setup: measure.Setup, save: Path | None, check: bool) -> Outcome:
        for without in (), ("OpenVINO",), ("OpenVINO", "LiteRT"):
            self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            try:
                return self._pool.submit(run, seed, number, replace(setup, without=without), save, check).result()
            except BrokenProcessPool:
                self._pool = None
        return measure.Comparison(f"{number} {untuned.kind_of(number)}", {}, {measure.OURS: "it crashed"}), []

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()


@click.command(help=__doc__)
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--count", type=click.IntRange(min=1), default=300, show_default=True)
@click.option(
    "--kind", "kinds", type=click.Choice(list(untuned.KINDS)), multiple=True, help="Only models of this kind."
)
@click.option("--number", "numbers", type=click.IntRange(min=0), multiple=True, help="Only this model.")
@click.option("--save", type=click.Path(file_okay=False, path_type=Path), help="A folder to write the models to.")
@click.option("--check/--no-check", default=True, help="Whether to compare each with its reference.")
@arguments.setup
def main(seed, count, kinds, numbers, save, check, setup):
    chosen = [number for number in numbers or range(count) if not kinds or untuned.kind_of(number) in kinds]
    results, faults, worker = {}, [], Worker()
    # Without its own thread to refresh it, the bar takes nothing from the timings.
    for number in track(chosen, "Timing", auto_refresh=False, transient=True, console=Console(stderr=True)):
        results[number], found = worker.run(seed, number, setup, save, check)
        faults += found
    worker.close()
    ranked = report.table(sorted(results.values(), key=lambda result: result.ratio or 0), setup)
    by_kind(results)
    report.summary(ranked, setup)
    for fault in faults:
        print(f"- Wrong: {report.text(fault)}")
    sys.exit(bool(faults) or report.exit_status(ranked))


if __name__ == "__main__":
    main()
