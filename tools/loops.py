"""Time recurrent layers that are written as a WHILE on litejit and LiteRT, and print a Markdown table.

MODELS are .tflite files. The default is seeded LSTMs and GRUs in the form that TensorFlow's converter gives Keras's,
each returning its whole sequence or only its last output. The target is twice LiteRT's speed.
"""

import itertools
import statistics
from collections.abc import Iterator

import click
import numpy as np
from harness import arguments, measure, report
from harness.recurrent import recurrent_model

SIZES = (20, 16, 32), (50, 64, 128), (100, 128, 256)  # steps, features and units


def seeded(quick: bool) -> Iterator[tuple[str, bytes]]:
    for kind, size, sequence in itertools.product(("lstm", "gru"), SIZES[:1] if quick else SIZES, (True, False)):
        name = "{}, {} steps of {}, {} units, ".format(kind.upper(), *size) + ("sequence" if sequence else "last")
        yield name, recurrent_model(kind, *size, sequence)


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=arguments.Model())
@arguments.setup
def main(models, setup):
    files = [(arguments.title(model), arguments.content(model)) for model in models] or seeded(setup.quick)
    report.header("model", measure.OURS, "LiteRT", "LiteRT / litejit", "largest difference")
    ratios = []
    for name, content in files:
        inputs = measure.random_inputs(content, setup.batch)
        calls = {
            "ours": measure.litejit_call(content, inputs, setup),
            "theirs": measure.litert_call(content, inputs, setup),
        }
        pairs = zip(
            measure.litejit_call(content, inputs, measure.Setup(api="Interpreter"))(), calls["theirs"](), strict=True
        )
        difference = max(np.abs(a * 1.0 - b).max(initial=0) for a, b in pairs)
        ours, theirs = measure.time_calls(calls, setup.pace).values()
        ratios.append(theirs / ours)
        report.row(
            report.text(name), *map(report.duration, (ours, theirs)), report.times(ratios[-1]), f"{difference:.0e}"
        )
    mean, least = map(report.times, (statistics.geometric_mean(ratios), min(ratios)))
    print(f"\n{report.conditions(setup)}. Geometric mean {mean}, minimum {least}.")


if __name__ == "__main__":
    main()
