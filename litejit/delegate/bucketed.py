"""An executable that runs shorter lengths on a bucket's plan: it pads the inputs and crops the outputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from litejit.delegate.backend import StepInfo


class Buffers(Protocol):
    """A plan with memory to run in."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None: ...

    def release(self) -> None: ...

    def execute(self, timings: Any = None) -> None: ...


class Caller(Protocol):
    def inner_workspace(self, request: Any) -> Buffers:
        """One that all of the caller's frames share."""

    def new_workspace(self, request: Any) -> Buffers: ...


def unclipped(steps: Sequence[StepInfo]) -> float:
    """The share of a bucket's time that does not follow the true length."""
    return 1 - sum(step.cycles * step.clipped for step in steps) / max(sum(step.cycles for step in steps), 1)


@dataclass
class BucketedExecutable:
    request: Hashable  # for the shapes' own plan
    bucket: Hashable  # and for the bucket's
    extras: list[np.ndarray]  # the bucket's inputs after the caller's
    steps: tuple[StepInfo, ...]
    is_steady: Callable[[], bool]  # asked once for each run: whether the shapes deserve their own plan by now
    arena_size: int = 0
    max_rows: int = 1
    in_place: tuple[tuple[int, int], ...] = ()

    def allocate(self, runner: Any = None) -> _Frame:
        return _Frame(self, runner)


class _Frame:
    """It moves to the shapes' own plan once they are in steady use, or if the bucket fails, as its padding may."""

    def __init__(self, executable: BucketedExecutable, caller: Caller) -> None:
        self._executable, self._caller = executable, caller
        self._bucket = caller.inner_workspace(executable.bucket)
        self._own: Buffers | None = None
        self.unbind()

    def bind(self, arrays: Sequence[np.ndarray], rows: int = 1) -> None:
        count = len(arrays) - len(self._bucket.outputs)
        self._inputs, self._outputs = arrays[:count], arrays[count:]
        if self._own:
            self._own.bind(self._inputs, self._outputs)

    def unbind(self) -> None:
        self._inputs = self._outputs = ()
        if self._own:
            self._own.release()

    def run(self) -> int:
        if self._own is None:
            try:
                if not self._executable.is_steady():
                    self._run_bucket(None)
                    return 0
            except ValueError:
                for buffer in self._bucket.inputs:  # a bad index must not stay in the padding
                    buffer[...] = 0
            self._own = self._caller.new_workspace(self._executable.request)
            self._own.bind(self._inputs, self._outputs)
        self._own.execute()
        return 0

    def profile(self) -> Sequence[tuple[float, int]]:
        timings: list[tuple[StepInfo, float, int]] = []
        self._run_bucket(timings)
        return [(seconds, runs) for _, seconds, runs in timings]

    def _run_bucket(self, timings: Any) -> None:
        for buffer, array in zip(self._bucket.inputs, (*self._inputs, *self._executable.extras), strict=True):
            buffer[tuple(map(slice, array.shape))] = array
        self._bucket.execute(timings)
        for buffer, array in zip(self._bucket.outputs, self._outputs, strict=True):
            array[...] = buffer[tuple(map(slice, array.shape))]
