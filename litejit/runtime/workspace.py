"""A workspace: the buffers and frames with which one caller runs one plan. Bind buffers, then run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from litejit.delegate import aligned
from litejit.delegate.backend import Frame, StepInfo
from litejit.graph import Cut, Tensor
from litejit.graph.limits import MAX_ARENA_BYTES, TooLarge
from litejit.graph.sizes import batched
from litejit.runtime.plan import Plan, Request, Route

if TYPE_CHECKING:
    from litejit.ops import Runner

Timings = list[tuple[StepInfo, float, int]]  # a step, the seconds that it took, and how many times it ran

# Up to this many bytes of inputs and outputs, copying them is quicker than binding the caller's arrays.
_COPY_LIMIT = 1 << 17


class Owner(Protocol):
    """What a workspace needs from its instance."""

    def variable(self, graph: int, tensor: Tensor) -> np.ndarray: ...

    def select_stream(self, row: int, graph: int, updates: frozenset[str]) -> None: ...

    def finish(
        self, before: Workspace, cut: Cut, arrays: list[np.ndarray], timings: Timings | None
    ) -> list[np.ndarray]: ...


class Workspace:
    """`inputs` and `outputs` are the arrays that are bound: at first its own.

    If it is `dynamic`, each run makes new `outputs`, since their shapes depend on values.
    """

    def __init__(self, plan: Plan, route: Route, owner: Owner, runner: Runner) -> None:
        self.plan, self.route, self._owner = plan, route, owner
        self.request: Request = route.request
        self._ends = (*plan.inputs, *plan.outputs)
        inner = {x for part in plan.partitions for x in (*part.inputs, *part.outputs)}.union(plan.outputs)
        size = route.rows * sum(x.nbytes for x in (*self._ends, *(x for x in inner if x.variable)))
        if size > MAX_ARENA_BYTES:
            raise TooLarge(f"a batch of {route.rows:,} takes {size:,} bytes; the limit is {MAX_ARENA_BYTES:,}")

        # An output that no partition writes is an input, a constant, a variable or an earlier output, and is copied.
        places = {tensor: place for place, tensor in reversed(list(enumerate(self._ends)))}
        self._places = {x: place for x, place in places.items() if not x.constant and not x.variable}
        self._copied = [(x, place) for place, x in enumerate(self._ends) if self._places.get(x) != place]
        self._inner = {x: self._allocate(x) for x in inner if x not in self._places}
        self._frames: list[Frame] = [part.executable.allocate(runner) for part in plan.partitions]
        simple = len(plan.partitions) == 1 and not (self._copied or plan.cut)
        self._max_rows = plan.partitions[0].executable.max_rows if simple and not plan.stateful else 1
        self._one_turn = 0 < route.rows <= self._max_rows

        own = [aligned.zeros(batched(x.shape, route.rows), x.dtype) for x in self._ends]
        self.inputs, self._results = own[: len(plan.inputs)], own[len(plan.inputs) :]
        self.outputs, self.dynamic = self._results, bool(plan.cut)
        self.small = sum(array.nbytes for array in own) <= _COPY_LIMIT
        self._native: Callable[[], int] | None = None  # if this alone is a whole run
        self._bound, self._simple = False, simple
        self._values: dict[Tensor, np.ndarray] = {}
        if plan.cut:
            self.outputs = [aligned.zeros(batched(y.shape, route.rows), y.dtype) for y in plan.cut.rest.outputs]

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray] | None = None) -> None:
        """Use these contiguous arrays, of the shapes and types of those before. A dynamic one takes no outputs."""
        self.inputs = list(inputs)
        if outputs is not None and not self.dynamic:
            self.outputs = self._results = list(outputs)
        self._bound, self._native = False, None

    def run(self, timings: Timings | None = None) -> None:
        """An error at run time is a RuntimeError."""
        try:
            if self._native is None or timings is not None:
                self.execute(timings)
            elif status := self._native():
                raise _failure(self.plan.steps[status - 1])
        except ValueError as error:
            raise RuntimeError(str(error)) from error

    def call(self, arrays: Sequence[np.ndarray], run: Callable[[Workspace], None] = run) -> list[np.ndarray]:
        """Run on any arrays of the inputs' shapes and types, and give outputs that the caller owns."""
        if self.small:
            self.fill(arrays)
            run(self)
            return [output.copy() for output in self.outputs]
        inputs, outputs = self.inputs, self.outputs
        usable = [x if x.flags.c_contiguous and x.flags.aligned else aligned.copy(x) for x in arrays]
        self.bind(usable, [aligned.empty(y.shape, y.dtype) for y in outputs])
        try:
            run(self)
            return self.outputs
        finally:
            self.release(inputs, outputs)

    def release(self, inputs: Sequence[np.ndarray] = (), outputs: Sequence[np.ndarray] = ()) -> None:
        """Let go of the arrays that are bound, and bind these."""
        self.bind(inputs, outputs)
        self._values = {}
        for frame in self._frames:
            frame.unbind()

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for position, buffer in enumerate(self.inputs):
            buffer[...] = arrays[position]

    def execute(self, timings: Timings | None = None) -> None:
        """`run` from inside another run, where an error stays a ValueError."""
        results = self.until_cut(timings)
        if self.plan.cut and self.route.rows == 1:
            self.outputs = self._owner.finish(self, self.plan.cut, results, timings)

    def until_cut(self, timings: Timings | None) -> list[np.ndarray]:
        """Run the plan's own partitions, and give their outputs."""
        arrays = self.inputs + self._results
        if not self._one_turn:
            self._run_turns([array.reshape(-1) for array in arrays], timings)
            return self._results
        if not self._bound:
            self._bind_frames(arrays, self.route.rows)
            self._bound, self._native = True, self._frames[0].run if self._simple else None
        self._run_frames(arrays, timings)
        return self._results

    def _run_turns(self, flat: list[np.ndarray], timings: Timings | None) -> None:
        plan, streams, finished = self.plan, self.plan.stateful and self.route.rows > 1, []
        try:
            for row in range(0, self.route.rows, self._max_rows):
                rows = min(self._max_rows, self.route.rows - row)
                parts = [
                    whole[row * x.size : (row + rows) * x.size].reshape(batched(x.shape, rows))
                    for whole, x in zip(flat, self._ends, strict=True)
                ]
                if streams:
                    self._owner.select_stream(row, self.request.graph, plan.updates)
                self._bind_frames(parts, rows)
                self._run_frames(parts, timings)
                if plan.cut:
                    finished.append(self._owner.finish(self, plan.cut, parts[len(plan.inputs) :], timings))
        finally:
            if streams:
                self._owner.select_stream(0, self.request.graph, plan.updates)
        if finished:
            self.outputs = [_stack(rows) for rows in zip(*finished, strict=True)]

    def _bind_frames(self, arrays: list[np.ndarray], rows: int) -> None:
        self._values = values = self._inner | {x: arrays[place] for x, place in self._places.items()}
        for frame, part in zip(self._frames, self.plan.partitions, strict=True):
            frame.bind([values[x] for x in (*part.inputs, *part.outputs)], rows)

    def _run_frames(self, arrays: list[np.ndarray], timings: Timings | None) -> None:
        for frame, part in zip(self._frames, self.plan.partitions, strict=True):
            if timings is not None:
                timings += ((step, *cost) for step, cost in zip(part.executable.steps, frame.profile(), strict=True))
            elif status := frame.run():
                raise _failure(part.executable.steps[status - 1])
        for tensor, place in self._copied:
            arrays[place][...] = self._values[tensor]

    def _allocate(self, tensor: Tensor) -> np.ndarray:
        if tensor.variable:
            return self._owner.variable(self.request.graph, tensor)
        return tensor.value if tensor.constant else aligned.zeros(tensor.shape, tensor.dtype)


def _stack(rows: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {row.shape for row in rows}) > 1 or rows[0].shape[:1] != (1,):
        raise ValueError(f"the batch's rows give outputs of shapes {sorted(map(list, shapes))}, which do not stack")
    return np.concatenate(rows)


def _failure(step: StepInfo) -> ValueError:
    nodes = ", ".join(f"node {index} ({name})" for index, name in zip(step.nodes, step.operators, strict=True))
    return ValueError(f"{nodes}: {step.failure}")
