"""Time 100 calls of each model, each at a length not seen before, beside LiteRT.

Each model is loaded and called once beforehand, at its declared length, in a process of its own with an empty cache.
"Kernels" are those compiled during the 100 calls, and "last" is the last call that compiled one or made a plan.
"""

import time
from collections import Counter
from functools import partial
from unittest import mock

import click
import numpy as np
from harness import arguments, layers, measure, process, report, sequences

import litejit
from litejit.delegate.cpu import compiler, objects

# Each model, and the range of its lengths.
MODELS = {
    "local fp32": (partial(layers.audio_model, "fp32"), range(1001, 4001)),
    "local qs8": (partial(layers.audio_model, "qs8"), range(1001, 4001)),
    "pooled head fp32": (partial(sequences.pooled_head, "fp32"), range(1001, 4001)),
    "pooled head qs8": (partial(sequences.pooled_head, "qs8"), range(1001, 4001)),
    "front end, Fourier": (partial(sequences.front_end, "fourier"), range(16_001, 160_001)),
    "front end, convolved": (partial(sequences.front_end, "conv"), range(16_001, 160_001)),
    "transformer fp32": (partial(sequences.transformer, "fp32"), range(16, 257)),
    "transformer dynamic8": (partial(sequences.transformer, "dynamic8"), range(16, 257)),
}


def resizing(interpreter):
    return lambda inputs: measure.interpreter_call(interpreter, inputs)()


def at_length(sample: np.ndarray, length: int) -> np.ndarray:
    axis = next(axis for axis, size in enumerate(sample.shape) if size > 1)
    return sample.take(range(length), axis, mode="wrap")


def totals(name: str, api: str, calls: int, threads: int, clock_name: str) -> Counter:
    make, lengths = MODELS[name]
    content, clock, found = make(), getattr(time, clock_name), Counter()
    samples = [np.minimum(x, 1) if at else x for at, x in enumerate(measure.random_inputs(content))]  # then a mask
    if api == "load":
        ours = litejit.load(content, threads=threads).run
    else:
        ours = resizing(litejit.Interpreter(model_content=content, num_threads=threads))
    runtimes = {"ours": ours, "LiteRT": resizing(measure.litert(content, threads))}
    for run in runtimes.values():
        run(samples)
    with (
        mock.patch.object(objects, "generate", wraps=objects.generate) as kernels,
        mock.patch.object(compiler, "compile_graph", wraps=compiler.compile_graph) as plans,
    ):
        for call, length in enumerate(np.random.default_rng(0).choice(lengths, calls, replace=False), 1):
            inputs = [at_length(sample, length) for sample in samples]
            for runtime, run in runtimes.items():
                start = clock()
                run(inputs)
                found[runtime] += clock() - start
            for what, counter in ("kernels", kernels), ("plans", plans):
                if counter.call_count > found[what]:
                    found[what], found[f"last {what}"] = counter.call_count, call
    return found


@click.command(help=__doc__)
@click.argument("words", nargs=-1)
@click.option("--api", type=click.Choice(["load", "Interpreter"]), default="load", show_default=True)
@click.option("--cpu-time", is_flag=True, help="Count the process's CPU time, for a machine that is busy.")
@arguments.threads
@arguments.quick
def main(words, api, cpu_time, threads, quick):
    calls, clock = 10 if quick else 100, "process_time" if cpu_time else "perf_counter"
    report.header(f"{calls} fresh lengths", "LiteRT", "litejit", "/ LiteRT", "kernels", "last", "plans", "last")
    for name in (name for name in MODELS if all(word in name for word in words)):
        found = process.call_fresh(totals, name, api, calls, threads, clock)
        times = report.duration(found["LiteRT"]), report.duration(found["ours"])
        counts = (str(found[what]) for what in ("kernels", "last kernels", "plans", "last plans"))
        report.row(name, *times, report.times(found["ours"] / found["LiteRT"]), *counts)


if __name__ == "__main__":
    main()
