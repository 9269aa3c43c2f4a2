"""How much faster threads make each of MODELS: by the scheduler's own cost model, and as measured on this machine.

An estimate needs no cores, so it can be had for any number of threads. The measured columns show how far to trust it.
"""

from functools import partial

import click
from harness import arguments, measure, report

import litejit
from litejit.codegen import isa
from litejit.delegate.cpu import batches, compiler, pool
from litejit.format import read
from litejit.passes.specialize import specialize


def estimates(content: bytes, threads: int, batch: int) -> tuple[float, float]:
    """For one row, and for a batch."""
    (part,) = compiler.split(specialize(read(content), 0, None))
    schedule = compiler.plan(part, isa.select(), threads, "float32")[1]
    fastest = min(batch * schedule.cycles, batches.dealt_cycles(schedule.cycles_alone, batch, threads))
    return schedule.cycles_alone / schedule.cycles, batch * schedule.cycles_alone / fastest


def measured(content: bytes, threads: int, batch: int, pace: measure.Pace) -> float:
    inputs = measure.random_inputs(content, batch)
    times = measure.time_calls({n: partial(litejit.load(content, threads=n), *inputs) for n in (1, threads)}, pace)
    return times[1] / times[threads]


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=arguments.Model())
@click.option("--threads", "counts", type=click.IntRange(2), multiple=True, default=[2, 4, 8, 16], show_default=True)
@click.option("--batch", type=click.IntRange(2), default=64, show_default=True)
@arguments.quick
def main(models, counts, batch, quick):
    report.header("model", "threads", "estimated", "measured", f"batch {batch}, estimated", "measured")
    for model in models or ("mobilenet_v2_qs8", "mobilenet_v3_small_qs8"):
        content = arguments.content(model)
        for threads in counts:
            pace, cells = measure.Setup(threads, quick=quick).pace, []
            for rows, estimate in zip((1, batch), estimates(content, threads, batch), strict=True):
                cells += (
                    estimate,
                    measured(content, threads, rows, pace) if threads <= pool.available_threads() else None,
                )
            report.row(report.text(arguments.title(model)), threads, *map(report.times, cells))


if __name__ == "__main__":
    main()
