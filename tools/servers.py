"""Measure what a long-running service cares about: idle CPU, too many threads, a busy neighbour and memory growth.

To see the thread counts under a CPU quota, run this inside one, as with `systemd-run --scope -p CPUQuota=100%`.
Memory is read from /proc, so that part needs Linux.
"""

import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable

import click
from harness import arguments, layers, measure, report
from harness.first_result import memory

import litejit

CORES = os.cpu_count() or 1
_IDLE_SECONDS = 0.3
_CALLS_TOGETHER = 20  # a median of single calls would hide the few that stall


def _call(content: bytes, threads: int = 1, api: str = "load") -> measure.Call:
    return measure.litejit_call(content, measure.random_inputs(content), measure.Setup(threads, api=api))


def _repeat(call: measure.Call, count: int) -> None:
    for _ in range(count):
        call()


def idle(content: bytes, quick: bool) -> None:
    report.header("threads", f"most CPU used in {_IDLE_SECONDS} s after a call")
    for threads in (CORES, 4 * CORES):
        call, used = _call(content, threads), []
        for _ in range(2 if quick else 10):
            call()
            start = time.process_time()
            time.sleep(_IDLE_SECONDS)
            used.append(time.process_time() - start)
        report.row(threads, report.duration(max(used)))


def oversubscription(content: bytes, quick: bool, title: str = "threads") -> None:
    calls = {threads: _call(content, threads) for threads in sorted({1, max(CORES // 2, 1), CORES, 4 * CORES})}
    runs = {threads: lambda call=call: _repeat(call, _CALLS_TOGETHER) for threads, call in calls.items()}
    times = measure.time_calls(runs, measure.Setup(CORES, quick=quick).pace)
    report.header(title, "time", "/ best")
    for threads, seconds in times.items():
        report.row(threads, report.duration(seconds / _CALLS_TOGETHER), report.times(seconds / min(times.values())))


def neighbour(content: bytes, quick: bool) -> None:
    for count in sorted({max(CORES // 2, 1), CORES}):
        busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
        try:
            oversubscription(content, quick, f"threads, with {count} of {CORES} cores busy")
        finally:
            for process in busy:
                process.kill()
                process.wait()


def growth(content: bytes, quick: bool) -> None:
    calls, rounds = (10_000, 20) if quick else (100_000, 500)
    report.header("work", "growth of resident memory")
    for api in ("load", "Interpreter"):
        _report_growth(f"{calls:,} calls through {api}", _call(layers.tiny_model("qs8"), CORES, api), calls)
    inputs, setup = measure.random_inputs(content), measure.Setup(CORES, api="Interpreter")
    _report_growth(
        f"{rounds} rounds of create, call, delete", lambda: measure.litejit_call(content, inputs, setup)(), rounds
    )

    instances = []

    def add_instance() -> None:
        instances.append(litejit.load(content))
        instances[-1](*inputs)

    _report_growth(f"7 more instances of a file of {report.megabytes(len(content))}", add_instance, 7)


def _report_growth(title: str, action: Callable[[], object], count: int) -> None:
    _repeat(action, max(count // 10, 1))  # until the allocators have settled
    gc.collect()
    before = memory("VmRSS")
    _repeat(action, count)
    gc.collect()
    report.row(title, report.megabytes(memory("VmRSS") - before))


@click.command(help=__doc__)
@click.argument("model", type=arguments.Model(), default="mobilenet_v2_qs8")
@arguments.parts(idle, oversubscription, neighbour, growth)
@arguments.quick
def main(model, parts, quick):
    content = arguments.content(model)
    for part in parts:
        part(content, quick)


if __name__ == "__main__":
    main()
