"""LSTMs and GRUs as a WHILE, in the form that TensorFlow's converter gives Keras's."""

import numpy as np

from litejit import ops
from litejit.format import write
from litejit.graph import Tensor

from .flows import Flow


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
