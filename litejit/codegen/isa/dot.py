"""The multiply-add of a matrix product's inner loop, and how a tile of sums is best fed to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

import numpy as np

from litejit.codegen.dsl import Ptr, Type, Var, Vec, concat, i8, i64, u8
from litejit.graph.frozen import frozen

Sums = Sequence[Sequence[Var]]  # by pixel, then by vector of channels


@frozen
class Dot:
    """A multiply-add that sums `depth` adjacent products into each lane of an accumulator.

    Weights of a narrower type than the inputs are widened to it as they are loaded. With `nibbles` they have 4 bits,
    and 8 is added to each. So many registers of them, one or two, share their bytes: the first half of those weights
    takes the low bits.
    """

    inputs: Type
    weights: Type
    accumulator: Type
    depth: int
    accumulate: Callable[[Vec, Vec, Vec], Vec]  # (accumulator, inputs, weights)
    cycles: float = 0.5  # for each accumulator, back to back
    latency: float = 4.5  # cycles before a sum can take its next step
    temporaries: int = 0  # registers that `accumulate` needs for itself
    span: int = 1  # steps that are best taken in one round of a loop
    # For one that is exact only on some weights: the nearest such ones to an array's, whose last axis is whole lanes.
    limit: Callable[[np.ndarray], np.ndarray] | None = None
    nibbles: int = 0
    overreads: bool = False  # `multiply` may read the inputs of one step more than it takes
    header: int = 0  # bytes before each pixel's inputs, with a word for each group that is to be added to all its sums

    pixels: ClassVar[int] = 1  # that one instruction serves; with more than one, only `multiply` may be used
    most_steps: ClassVar[int] = 0  # that may be taken inside one `arranged`, if there is a limit
    # What `multiply` adds to each channel whatever the inputs, from weights as [runs, steps, channels, depth].
    surplus: ClassVar[Callable[..., np.ndarray] | None] = None

    @property
    def group_size(self) -> int:
        """Bytes of input that go into one lane."""
        return self.depth * self.inputs.size

    @property
    def together(self) -> int:
        """How many of a lane's inputs lie side by side. If not all, `accumulate` can also take the first such alone."""
        return self.depth

    @property
    def widens(self) -> bool:
        return self.nibbles > 0 or self.weights.size < self.inputs.size

    @property
    def widened(self) -> Dot:
        """The same dot on weights that are stored as it takes them."""
        return replace(self, weights=self.inputs if self.inputs.size > 1 else self.weights, nibbles=0)

    @property
    def for_extras(self) -> Dot:
        """The dot of the extra steps, which take what `fit` leaves. Its depth divides this one's."""
        return self

    @property
    def by_vector(self) -> bool:
        """Whether `multiply` can take any one vector of a tile alone, at that vector's share of the cost."""
        return type(self) is Dot and not self.nibbles

    def step_size(self, lanes: int) -> int:
        """Bytes of weights for one step of so many channels."""
        return lanes * self.depth * self.weights.size // (2 if self.nibbles else 1)

    def encode(self, steps: np.ndarray, lanes: int) -> np.ndarray:
        """Weights as they are stored. The last axis is whole steps of a tile."""
        if not self.nibbles:
            return steps
        shared = self.nibbles * self.step_size(lanes // self.pixels)
        pairs = (steps + 8).view(np.uint8).reshape(*steps.shape[:-1], -1, 2, shared)
        return (pairs[..., 0, :] | pairs[..., 1, :] * 16).reshape(*steps.shape[:-1], -1)

    def fit(self, weights: np.ndarray) -> np.ndarray:
        """As much of each integer weight as one step can take."""
        limits = np.iinfo(self.weights.dtype)
        weights = weights.clip(limits.min, limits.max)
        return self.limit(weights) if self.limit else weights

    def broadcast(self, source: Ptr, lanes: int) -> Vec:
        """The `depth` inputs at `source`, for every lane."""
        return source.load(self.accumulator).splat(lanes).view(self.inputs)

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        """How many `multiply` needs for a tile of so many steps."""
        held = pixels if pixels == 1 or self._holds_inputs(pixels, vectors) else vectors
        return pixels * vectors + held + 1 + self.temporaries

    def _holds_inputs(self, pixels: int, vectors: int) -> bool:
        """Whether a step keeps its inputs in registers, and not its weights, to leave room for a wider tile."""
        return pixels == 2 < vectors and self.depth == 1

    def step_cycles(self, pixels: int, vectors: int) -> float:
        """Of the arithmetic for one step of a tile."""
        return pixels * vectors * self.cycles

    def step_loads(self, pixels: int, vectors: int) -> float:
        """What one step of a tile spends on fetching its operands, in plain loads."""
        return pixels + vectors

    @contextmanager
    def arranged(self, sums: Sums) -> Iterator[Sums]:
        """Yields a tile's sums as `multiply` takes them."""
        yield sums

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        """Add some steps, at most `span` or a very few, to a tile. They follow one another at each pixel's `inputs`."""
        lanes, across = sums[0][0].lanes, len(sums[0])
        for step in range(steps):
            if self._holds_inputs(len(sums), across):
                pair = [self.broadcast(source + step * self.group_size, lanes) for source in inputs]
                for vector, column in enumerate(zip(*sums, strict=True)):
                    w = self.load_weights(weights, step * across + vector, lanes)
                    for sum_, x in zip(column, pair, strict=True):
                        sum_.value = self.accumulate(sum_.value, x, w)
                continue
            vectors = [self.load_weights(weights, step * across + vector, lanes) for vector in range(across)]
            for source, row in zip(inputs, sums, strict=True):
                x = self.broadcast(source + step * self.group_size, lanes)
                for sum_, w in zip(row, vectors, strict=True):
                    sum_.value = self.accumulate(sum_.value, x, w)

    def load_weights(self, weights: Ptr, vector: int, lanes: int) -> Vec:
        if self.nibbles:
            size = self.step_size(lanes)
            both = (weights + (vector & -self.nibbles) * size).load(u8, self.nibbles * size)
            halves = both & 15, both >> 4
            loaded = (concat(halves) if self.nibbles == 1 else halves[vector % 2]).view(i8) - 8
        else:
            loaded = (weights + vector * self.step_size(lanes)).load(self.weights, lanes * self.depth)
        return loaded.to(self.widened.weights)

    def __repr__(self) -> str:
        """Short, and with no address of a function."""
        fields: tuple = self.accumulate.__name__, self.inputs, self.weights, self.depth, self.span, self.nibbles
        fields += ("overreads",) * self.overreads + ("header",) * bool(self.header)
        return f"{type(self).__name__}({', '.join(map(str, fields))})"


def _spare(steps: int) -> int:
    """A shallow tile has no loop, so LLVM mixes its steps with the epilogue, whose values need registers too."""
    return 8 if steps < 8 else 0


class LaneDot(Dot):
    """An instruction that can take its inputs from any one lane of a register, so that one load serves `span` steps."""

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        return pixels * vectors + pixels + 2 + _spare(steps)

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        lanes, across = sums[0][0].lanes, len(sums[0])
        if steps == 3 and not self.overreads:  # two loads are better left apart than joined
            self.multiply(sums, inputs, weights, 2)
            weights.k.keep_order(sums[-1][-1].value)
            rest = [source + 2 * self.group_size for source in inputs]
            self.multiply(sums, rest, weights + 2 * across * self.step_size(lanes), 1)
            return
        group = self.accumulator if self.depth > 1 else self.inputs
        loaded = [source.load(group, lanes, None if self.overreads and steps == 3 else steps) for source in inputs]
        for number, w in enumerate(self.weights_in_order(sums, weights, steps)):
            step, vector = divmod(number, across)
            for x, row in zip(loaded, sums, strict=True):
                row[vector].value = self.accumulate(row[vector].value, w, x.shuffle([step] * lanes).view(self.inputs))

    def weights_in_order(self, sums: Sums, weights: Ptr, steps: int) -> Iterator[Vec]:
        """Each is multiplied into the sums before the next is asked for."""
        return (self.load_weights(weights, vector, sums[0][0].lanes) for vector in range(steps * len(sums[0])))


class MatrixDot(Dot):
    """An instruction that multiplies two pixels by two channels: its four lanes hold each pixel's two sums in turn."""

    pixels = 2

    def registers(self, pixels: int, vectors: int, steps: int) -> int:
        pairs = (pixels + 1) // 2
        return 2 * pairs * vectors + 3 * pairs + 3 + _spare(steps)

    def step_cycles(self, pixels: int, vectors: int) -> float:
        return (pixels + 1) // 2 * (2 * vectors + 1) * self.cycles  # joining a pair's inputs takes an instruction too

    @contextmanager
    def arranged(self, sums: Sums) -> Iterator[Sums]:
        if len(sums) % 2:
            sums = [*sums, [Var(sum_.value) for sum_ in sums[-1]]]
        self._transpose(sums)
        yield sums
        self._transpose(sums)

    def multiply(self, sums: Sums, inputs: Sequence[Ptr], weights: Ptr, steps: int) -> None:
        across = len(sums[0])
        for step in range(steps):
            if step % 2 == 0:
                loaded = [(source + step * self.group_size).load(i64, 2, steps - step) for source in inputs]
                loaded += loaded[-1:] * (len(loaded) % 2)
            picks = step % 2, step % 2 + 2
            pairs = [a.shuffle(picks, b).view(self.inputs) for a, b in zip(loaded[::2], loaded[1::2], strict=True)]
            for half in range(2 * across):
                w = self.load_weights(weights, 2 * step * across + half, 2)
                for x, row in zip(pairs, sums[half % 2 :: 2], strict=True):
                    row[half // 2].value = self.accumulate(row[half // 2].value, x, w)

    @staticmethod
    def _transpose(sums: Sums) -> None:
        """Between two pixels' four channels, and both pixels' first two channels and their last two; either way."""
        for upper, lower in zip(sums[::2], sums[1::2], strict=True):
            for first, second in zip(upper, lower, strict=True):
                a, b = first.value, second.value
                first.value, second.value = a.shuffle([0, 1, 4, 5], b), a.shuffle([2, 3, 6, 7], b)
