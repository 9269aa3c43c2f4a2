"""How much faster threads make each of MODELS: by the scheduler's own cost model, and as measured on this machine.

An estimate needs no cores, so it can be had for any number of threads. Nor does the bound, for which each thread's own
calls are timed alone on one core. It leaves out only the waiting and the data that moves between cores.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import click
import numpy as np
from harness import arguments, measure, report

import litejit
from litejit.codegen import isa
from litejit.delegate import aligned
from litejit.delegate.cpu import batches, compiler, driver, pool
from litejit.delegate.cpu.driver import Block, Header
from litejit.delegate.cpu.executable import CpuExecutable
from litejit.delegate.cpu.program import Program
from litejit.format import read
from litejit.passes.specialize import specialize


def compiled(content: bytes, threads: int) -> Program:
    try:
        part = compiler.whole(specialize(read(content)), "estimate")
    except ValueError as error:
        raise click.ClickException(report.text(str(error))) from error
    return compiler.compile_graph(part, isa.select(), threads)


def estimates(alone: Program, shared: Program, threads: int, batch: int) -> tuple[float, float]:
    """For one row, and for a batch."""
    fastest = min(batch * shared.cycles, batches.dealt_cycles(alone.cycles, batch, threads))
    return alone.cycles / shared.cycles, batch * alone.cycles / fastest


def one_share(program: Program, thread: int) -> Program:
    """A program of one block, with only one thread's calls."""
    words, calls = program.schedule.copy(), []
    for begin, end in pairwise(words[words[Header.PHASES] : words[Header.TASKS]]):
        tasks = (begin + driver.first_task(end - begin, number, program.threads) for number in (thread, thread + 1))
        calls.append(words[slice(*(words[words[Header.TASKS] + task] for task in tasks))])
    fields = words[Header.BLOCKS] + np.array([Block.SHARED, Block.FIRST_CALL, Block.END_CALL])
    words[fields] = False, words.size, words.size + sum(map(len, calls))
    return replace(program, schedule=np.concatenate([words, *calls]), threads=1)


def bound(alone: Program, shared: Program, pace: measure.Pace) -> float | None:
    if shared.block_count > 1:
        return None
    calls = {}
    for number, program in enumerate([alone, *(one_share(shared, thread) for thread in range(shared.threads))]):
        frame = CpuExecutable(program).allocate()
        frame.bind([aligned.zeros((size,), np.dtype(np.uint8)) for size in program.io_sizes])
        calls[number] = frame.run
    whole, *shares = measure.time_calls(calls, replace(pace, burst=pace.burst / 4, pause=0)).values()
    return whole / max(shares)


def measured(content: bytes, threads: int, batch: int, pace: measure.Pace) -> float | None:
    if threads > pool.available_threads():
        return None
    inputs = measure.random_inputs(content, batch)
    times = measure.time_calls({n: partial(litejit.load(content, threads=n), *inputs) for n in (1, threads)}, pace)
    return times[1] / times[threads]


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=arguments.Model())
@click.option("--threads", "counts", type=click.IntRange(2), multiple=True, default=[2, 4, 8, 16], show_default=True)
@click.option("--batch", type=click.IntRange(2), default=64, show_default=True)
@arguments.quick
def main(models, counts, batch, quick):
    report.header("model", "threads", "estimated", "bound", "measured", f"batch {batch}, estimated", "measured")
    for model in models or ("mobilenet_v2_qs8", "mobilenet_v3_small_qs8"):
        content = arguments.content(model)
        alone = compiled(content, 1)
        for threads in counts:
            pace, shared = measure.Setup(threads, quick=quick).pace, compiled(content, threads)
            one_row, many_rows = estimates(alone, shared, threads, batch)
            cells = one_row, bound(alone, shared, pace), measured(content, threads, 1, pace)
            cells += many_rows, measured(content, threads, batch, pace)
            report.row(report.text(arguments.title(model)), threads, *map(report.times, cells))


if __name__ == "__main__":
    main()
