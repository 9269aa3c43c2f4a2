"""Measure start-up time, memory and the cost of a call, beside LiteRT.

MODEL is a .tflite file or a built-in name. Each start is a new process: with an empty cache, with a warm one, and with
one that has only the kernels of another file of the same layers.
"""

import click
from harness import arguments, layers, measure, process, report

import litejit


def starts(content: bytes, threads: int, runs: int) -> None:
    cases = {
        "litejit, empty cache": (process.LITEJIT, content),
        "litejit, warm cache": (process.LITEJIT, content),
        "litejit, another model's kernels": (process.LITEJIT, content + b"\0"),
        "LiteRT": (process.LITERT, content),
    }
    found = {name: [] for name in cases}
    for _ in range(runs):
        with process.scratch_model(content) as path:
            for name, (module, file) in cases.items():
                path.write_bytes(file)
                found[name].append(process.first_result(module, path, threads))
    report.header("new process", "constructor to first result", "whole process", "peak memory")
    for name, results in found.items():
        start = process.median(results)
        report.row(name, report.duration(start.seconds), report.duration(start.wall), report.megabytes(start.peak))


def arena(content: bytes, threads: int) -> None:
    model = litejit.load(content, threads=threads)
    plan, _ = model.plan_for([tensor.shape for tensor in model.inputs])
    size = sum(part.executable.arena_size for part in plan.partitions)
    print(f"\nActivation arena: {report.megabytes(size)}")


def call_overhead(setup: measure.Setup) -> None:
    report.header("a call on a 16x16 layer", "LiteRT", "load", "over LiteRT", "Interpreter", "over LiteRT")
    for kind in ("qs8", "fp32"):
        content = layers.tiny_model(kind)
        inputs = measure.random_inputs(content)
        calls = {api: measure.litejit_call(content, inputs, measure.Setup(api=api)) for api in ("load", "Interpreter")}
        times = measure.time_calls({"LiteRT": measure.litert_call(content, inputs, setup), **calls}, setup.pace)
        cells = [report.duration(times["LiteRT"])]
        for api in calls:
            cells += [report.duration(times[api]), f"{(times[api] - times['LiteRT']) * 1e6:+.2f} µs"]
        report.row(kind, *cells)


@click.command(help=__doc__)
@click.argument("model", type=arguments.Model(), default="mobilenet_v2_qs8")
@arguments.threads
@arguments.quick
def main(model, threads, quick):
    content = arguments.content(model)
    starts(content, threads, runs=1 if quick else 5)
    arena(content, threads)
    call_overhead(measure.Setup(quick=quick))


if __name__ == "__main__":
    main()
