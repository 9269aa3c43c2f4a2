"""Time 100 calls of a 1-D convolutional model, each at a length not seen before, beside LiteRT.

The model is loaded and called once beforehand, at its declared length. The cache starts empty.
"""

import os
import tempfile

import click
import numpy as np
from harness import arguments, layers, measure, report

import litejit


def resizing(interpreter):
    return lambda x: measure.interpreter_call(interpreter, [x])()


def totals(kind: str, lengths: np.ndarray, threads: int) -> dict[str, float]:
    content = layers.audio_model(kind)
    (sample,) = measure.random_inputs(content)
    runtimes = {
        "load": litejit.load(content, threads=threads),
        "Interpreter": resizing(litejit.Interpreter(model_content=content, num_threads=threads)),
        "LiteRT": resizing(measure.litert(content, threads)),
    }
    found = dict.fromkeys(runtimes, 0.0)
    for run in runtimes.values():
        run(sample)
    for length in lengths:
        # Instances of a model share their plans, so `load` and `Interpreter` must not meet the same length.
        for extra, (name, run) in enumerate(runtimes.items()):
            x = np.resize(sample, (1, 1, length + extra, sample.shape[-1]))
            found[name] += measure.time_once(lambda run=run, x=x: run(x))
    return found


@click.command(help=__doc__)
@click.option("--shortest", type=click.IntRange(min=1), default=1001, show_default=True)
@arguments.threads
@arguments.quick
def main(shortest, threads, quick):
    lengths = shortest + 3 * np.random.default_rng(0).choice(1000, 10 if quick else 100, replace=False)
    report.header(f"{len(lengths)} fresh lengths", "LiteRT", "load", "/ LiteRT", "Interpreter", "/ LiteRT")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LITEJIT_CACHE_DIR"] = cache
        for kind in ("fp32", "qs8"):
            found = totals(kind, lengths, threads)
            cells = [report.duration(found["LiteRT"])]
            for api in ("load", "Interpreter"):
                cells += [report.duration(found[api]), report.times(found[api] / found["LiteRT"])]
            report.row(kind, *cells)


if __name__ == "__main__":
    main()
