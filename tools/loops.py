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
from harness.flows import Flow

from litejit import ops
from litejit.format import write
from litejit.graph import Tensor

SIZES = (20, 16, 32), (50, 64, 128), (100, 128, 256)  # steps, features and units


class Cells:
    """One step of each kind of layer. It takes the input and the state, and gives the new state, output first."""

    def __init__(self, units: int) -> None:
        self.units, self.rng = units, np.random.default_rng(0)

    def noise(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)

    def dense(self, f: Flow, x: Tensor, gates: int) -> Tensor:
        return f.apply(ops.FullyConnected(), x, self.noise(gates * self.units, x.shape[-1]), None)

    def gates(self, f: Flow, x: Tensor) -> tuple[Tensor, ...]:
        count = x.shape[-1] // self.units
        return f.node(ops.Split(count), [np.int32(1), x], [Tensor("", x.dtype, ())] * count)

    def lstm(self, f: Flow, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        total = f.add(f.add(self.dense(f, x, 4), self.dense(f, h, 4)), self.noise(4 * self.units))
        kinds = ops.Logistic(), ops.Logistic(), ops.Tanh(), ops.Logistic()
        admit, keep, fresh, emit = map(f.apply, kinds, self.gates(f, total))
        c = f.add(f.apply(ops.Mul(), keep, c), f.apply(ops.Mul(), admit, fresh))
        return [f.apply(ops.Mul(), emit, f.apply(ops.Tanh(), c)), c]

    def gru(self, f: Flow, x: Tensor, h: Tensor) -> list[Tensor]:
        new, old = (self.gates(f, f.add(self.dense(f, y, 3), self.noise(3 * self.units))) for y in (x, h))
        keep, reset = (f.apply(ops.Logistic(), f.add(new[gate], old[gate])) for gate in range(2))
        fresh = f.apply(ops.Tanh(), f.add(new[2], f.apply(ops.Mul(), reset, old[2])))
        rest = f.apply(ops.Sub(), np.float32(1), keep)
        return [f.add(f.apply(ops.Mul(), keep, h), f.apply(ops.Mul(), rest, fresh))]


def recurrent_model(kind: str, steps: int, features: int, units: int, sequence: bool) -> bytes:
    cell, f = getattr(Cells(units), kind), Flow()

    def body(f: Flow, i: Tensor, xs: Tensor, ys: Tensor, *state: Tensor) -> list[Tensor]:
        state = cell(f, f.apply(ops.Gather(), xs, i), *state)
        y = f.apply(ops.Reshape(), state[0], np.int32([1, 1, units]))
        return [xs, f.set_item(ys, i, y) if sequence else y, *state]

    xs = f.apply(ops.Reshape(), f.input((1, steps, features)), np.int32([steps, 1, features]))
    ys = np.zeros((steps if sequence else 1, 1, units), np.float32)
    ys = f.repeat(steps, body, xs, ys, *np.zeros((2 if kind == "lstm" else 1, 1, units), np.float32))[1]
    return write(f.module(f.apply(ops.Reshape(), ys, np.int32([1, -1, units]))))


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
