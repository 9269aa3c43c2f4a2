"""A workspace: the buffers and frames with which one caller runs one plan. Bind buffers, then run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

import numpy as np

from litejit.delegate import aligned
from litejit.delegate.frames import Frames, Timings, failure
from litejit.graph import Tensor
from litejit.graph.limits import MAX_ARENA_BYTES, TooLarge
from litejit.graph.sizes import batched
from litejit.runtime.plan import Plan, Request, Route

if TYPE_CHECKING:
    from litejit.ops import Runner

COPY_LIMIT = 1 << 17  # bytes for each input and output, up to which copying them is quicker than binding them
_MOST_COPIED = 4 * COPY_LIMIT  # in all, which stay in the second-level cache


class Owner(Protocol):
    """What a workspace needs from its instance."""

    def variable(self, graph: int, tensor: Tensor) -> np.ndarray: ...

    def select_stream(self, row: int, graph: int, updates: frozenset[str]) -> None: ...

    def finish(self, before: Workspace, arrays: list[np.ndarray], timings: Timings | None) -> list[np.ndarray]: ...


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

        variable = partial(owner.variable, self.request.graph)
        self._frames = Frames(plan.partitions, plan.inputs, plan.outputs, variable, runner, copies=not plan.cut)
        self._whole_run = None if plan.cut else self._frames.native
        self._max_rows = plan.partitions[0].executable.max_rows if plan.repeats else 1
        self._one_turn = 0 < route.rows <= self._max_rows

        own = [aligned.zeros(batched(x.shape, route.rows), x.dtype) for x in self._ends]
        self.inputs, self._results = own[: len(plan.inputs)], own[len(plan.inputs) :]
        self.outputs, self.dynamic = self._results, bool(plan.cut)
        sizes = [array.nbytes for array in (self.inputs if plan.cut else own)]
        self.small = sum(sizes) <= min(COPY_LIMIT * len(sizes), _MOST_COPIED)
        self._bound = False
        self._native: Callable[[], int] | None = None  # `_whole_run`, while the frames are bound
        if plan.cut:
            from litejit.delegate.reference import CutRunner

            self.cut = CutRunner(plan.cut, plan.cut_steps, variable, runner)
            self.outputs = [aligned.zeros(batched(y.shape, route.rows), y.dtype) for y in plan.cut.rest.outputs]

    @property
    def in_place(self) -> set[tuple[int, int]]:
        """The positions of each input and output that may be bound to one array."""
        return set() if self.dynamic else self._frames.in_place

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
                raise failure(self.plan.steps, status)
        except ValueError as error:
            raise RuntimeError(str(error)) from error

    def call(
        self, arrays: Sequence[np.ndarray], run: Callable[[Workspace], None] = run, reused: Mapping[int, int] = {}
    ) -> list[np.ndarray]:
        """Run on any arrays of the inputs' shapes and types, and give outputs that the caller owns.

        `reused` has pairs from `in_place`, by their outputs, whose inputs' arrays may be written to.
        """
        if self.small:
            self.fill(arrays)
            run(self)
            return self.outputs if self.dynamic else [output.copy() for output in self.outputs]
        own = self.inputs, self.outputs
        self.bind(
            inputs := list(map(aligned.usable, arrays)), None if self.dynamic else self.new_outputs(inputs, reused)
        )
        try:
            run(self)
            return self.outputs
        finally:
            if not reused:  # which are likely to be the next call's too
                self.release(*own)

    def new_outputs(self, inputs: Sequence[np.ndarray], reused: Mapping[int, int]) -> list[np.ndarray]:
        pairs = enumerate(self.outputs)
        return [inputs[reused[at]] if at in reused else aligned.empty(y.shape, y.dtype) for at, y in pairs]

    def release(self, inputs: Sequence[np.ndarray] = (), outputs: Sequence[np.ndarray] = ()) -> None:
        """Let go of the arrays that are bound, and bind these."""
        self.bind(inputs, outputs)
        self._frames.unbind()

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        for position, buffer in enumerate(self.inputs):
            buffer[...] = arrays[position]

    def execute(self, timings: Timings | None = None) -> None:
        """`run` from inside another run, where an error stays a ValueError."""
        if not self._one_turn:
            self._run_turns([array.reshape(-1) for array in self.inputs + self._results], timings)
        else:
            results = self.through_cut(timings)
            self.outputs = self._owner.finish(self, results, timings) if self.dynamic else results

    def through_cut(self, timings: Timings | None) -> list[np.ndarray]:
        """Run the plan's own partitions and any cut, in one turn, and give the outputs of the last of them."""
        if not self._bound:
            self._frames.bind(self.inputs + self._results, self.route.rows)
            self._bound, self._native = True, self._whole_run
        self._frames.run(timings)
        return self.cut.run(self._frames.results, timings) if self.dynamic else self._results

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
                self._frames.bind(parts, rows)
                self._frames.run(timings)
                if plan.cut:
                    finished.append(self._owner.finish(self, self.cut.run(self._frames.results, timings), timings))
        finally:
            if streams:
                self._owner.select_stream(0, self.request.graph, plan.updates)
        if finished:
            self.outputs = [_stack(rows) for rows in zip(*finished, strict=True)]


def _stack(rows: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {row.shape for row in rows}) > 1 or rows[0].shape[:1] != (1,):
        raise ValueError(f"the batch's rows give outputs of shapes {sorted(map(list, shapes))}, which do not stack")
    return np.concatenate(rows)
