"""Partitions that run one after another: their frames, and the arrays that pass between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from litejit.delegate import aligned
from litejit.delegate.backend import Executable, StepInfo
from litejit.graph import Tensor

if TYPE_CHECKING:
    from litejit.ops import Runner

Timings = list[tuple[StepInfo, float, int]]  # a step, the seconds that it took, and how many times it ran


class Partition(NamedTuple):
    executable: Executable
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    compiled: bool  # false if it runs on the reference


class Frames:
    """One caller's memory for the partitions of a graph with these inputs and outputs.

    `variable` gives the caller's array for a variable tensor. Unless it `copies`, an output that no partition writes
    is not written at all, and is found among the `results`.
    """

    def __init__(
        self,
        partitions: Sequence[Partition],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        variable: Callable[[Tensor], np.ndarray],
        runner: Runner,
        copies: bool = True,
    ) -> None:
        def allocate(tensor: Tensor) -> np.ndarray:
            if tensor.variable:
                return variable(tensor)
            return tensor.value if tensor.constant else aligned.zeros(tensor.shape, tensor.dtype)

        self._partitions, self._inputs, self._outputs = partitions, inputs, outputs
        ends = (*inputs, *outputs)
        places = {x: place for place, x in reversed(list(enumerate(ends))) if not x.constant and not x.variable}
        used = dict.fromkeys((*(x for part in partitions for x in (*part.inputs, *part.outputs)), *outputs))
        inner = [x for x in used if x not in places]
        places |= {x: len(ends) + number for number, x in enumerate(inner)}
        self._inner = list(map(allocate, inner))
        self._arrays: list[np.ndarray] = []  # the ends' and then the inner ones, while they are bound
        self._frames = [
            (part.executable.allocate(runner), part.executable.steps, [places[x] for x in part.inputs + part.outputs])
            for part in partitions
        ]
        # An output that no partition writes is an input, a constant, a variable or an earlier output, and is copied.
        self._copies = [(place, places[y]) for place, y in enumerate(outputs, len(inputs)) if places[y] != place]
        self._copies, self._results = (self._copies, []) if copies else ([], [places[y] for y in outputs])
        # The one function that is a whole run, if there is one. It gives a status for `failure`.
        self.native = self._frames[0][0].run if len(partitions) == 1 and not self._copies else None

    @cached_property
    def in_place(self) -> set[tuple[int, int]]:
        """The positions of an input and an output that may be bound to one array, which saves copying it.

        The output is the input itself, or the input with a part replaced. No position is in two pairs.
        """
        inputs, outputs = ({x: place for place, x in enumerate(ends)} for ends in (self._inputs, self._outputs))
        uses = Counter((*self._inputs, *self._outputs))
        last_reader = {x: part for part in self._partitions for x in part.inputs}
        pairs = [(x, x) for x in self._inputs if x in outputs and not x.constant and not x.variable]
        for part in self._partitions:
            updates = ((part.inputs[source], part.outputs[target]) for source, target in part.executable.in_place)
            pairs += [(x, y) for x, y in updates if last_reader[x] is part and uses[x] == 1 == uses[y]]
        return {(inputs[x], outputs[y]) for x, y in pairs if x in inputs and y in outputs and x.shape == y.shape}

    def bind(self, ends: list[np.ndarray], rows: int) -> None:
        """To the arrays of the inputs and then the outputs. Only a `native` run takes more than one row."""
        self._arrays = arrays = ends + self._inner
        self.results = list(map(arrays.__getitem__, self._results))
        for frame, _, places in self._frames:
            frame.bind(list(map(arrays.__getitem__, places)), rows)

    def unbind(self) -> None:
        self._arrays = self.results = []
        for frame, _, _ in self._frames:
            frame.unbind()

    def run(self, timings: Timings | None = None) -> None:
        for frame, steps, _ in self._frames:
            if timings is not None:
                timings += ((step, *cost) for step, cost in zip(steps, frame.profile(), strict=True))
            elif status := frame.run():
                raise failure(steps, status)
        for target, source in self._copies:
            self._arrays[target][...] = self._arrays[source]


def failure(steps: Sequence[StepInfo], status: int) -> ValueError:
    """The error that a frame's status stands for."""
    step = steps[status - 1]
    nodes = ", ".join(f"node {index} ({name})" for index, name in zip(step.nodes, step.operators, strict=True))
    return ValueError(f"{nodes}: {step.failure}")
