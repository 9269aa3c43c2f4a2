"""Run a benchmark suite beside LiteRT and OpenVINO, or with --device cuda beside PyTorch.

The whole convolution suite takes hours: narrow it, as with --filter 'resnet.*b16.*qs8', or take --quick.
"""

import re
import sys

import click
from harness import arguments, cases, measure, report

SUITES = {
    "end-to-end": (cases.end_to_end, "GFLOP/s"),
    "convolution": (cases.convolution, "GFLOP/s"),
    "loops": (cases.loops, "GFLOP/s"),
    "max-pool": (cases.max_pool, "GB/s"),
    "hard-swish": (cases.hard_swish, "GB/s"),
    "broadcast": (cases.broadcast, "GB/s"),
}


class Run:
    """Runs cases, and keeps what the table's last columns need."""

    def __init__(self, setup: measure.Setup) -> None:
        self.setup = setup
        self.work: dict[str, int] = {}
        self.slowdowns: dict[str, float] = {}

    def compare(self, case: cases.Case, baseline: cases.Case | None) -> measure.Comparison:
        content, work = case.build()
        self.work[case.name] = work * (self.setup.batch or 1)
        result = measure.compare(case.name, content, self.setup)
        if baseline and measure.OURS in result.times:
            # Timed side by side, since the baseline's own row is from another moment.
            pair = {"case": content, "baseline": baseline.build().content}
            calls = {
                key: measure.litejit_call(file, measure.random_inputs(file), self.setup) for key, file in pair.items()
            }
            times = measure.time_calls(calls, self.setup.pace)
            self.slowdowns[case.name] = times["case"] / times["baseline"]
        return result

    def rate(self, result: measure.Comparison, seconds: float | None) -> str:
        return f"{self.work[result.name] / seconds / 1e9:.1f}" if seconds else "-"


@click.command(help=__doc__)
@click.argument("suite", type=click.Choice(list(SUITES)))
@click.option("--filter", "pattern", type=re.compile, help="Run the cases whose names match, even with --quick.")
@click.option("--list", "only_list", is_flag=True, help="Print the cases' names and stop.")
@arguments.setup
def main(suite, pattern, only_list, setup):
    if setup.batch and suite != "end-to-end":
        raise click.UsageError("the cases have their own batch sizes")
    generate, unit = SUITES[suite]
    known = {case.name: case for case in generate()}
    chosen = [
        case for case in known.values() if (pattern.search(case.name) if pattern else case.quick or not setup.quick)
    ]
    if not chosen:
        raise click.UsageError("no case matches; --list prints their names")
    if only_list:
        print("\n".join(case.name for case in chosen))
        return

    run = Run(setup)
    columns = {
        f"litejit {unit}": lambda result: run.rate(result, result.times.get(measure.OURS)),
        f"faster peer {unit}": lambda result: run.rate(result, result.rival),
    }
    if any(case.baseline for case in chosen):
        columns["time / fused or unbroadcast"] = lambda result: report.times(run.slowdowns.get(result.name))
    results = report.table((run.compare(case, known.get(case.baseline)) for case in chosen), setup, columns)
    report.summary(results, setup)
    if run.slowdowns:
        worst = max(run.slowdowns, key=run.slowdowns.__getitem__)
        print(f"- Slowest beside its fused or unbroadcast form: {report.times(run.slowdowns[worst])} ({worst})")
    sys.exit(report.exit_status(results))


if __name__ == "__main__":
    main()
