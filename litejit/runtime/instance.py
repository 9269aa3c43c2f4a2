"""An instance: one caller's variables, and its workspaces for the shapes that it used last."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from litejit.delegate import aligned
from litejit.delegate.frames import Timings
from litejit.graph import Shape, Tensor, initial_value
from litejit.graph.lru import Lru
from litejit.runtime.engine import Engine
from litejit.runtime.plan import Plan, Request, Route
from litejit.runtime.workspace import Workspace

# The graph and the tensor's index. A resource variable is for all graphs, and goes by its name.
_Key = tuple[int | None, int | str]
# Each variable's arrays. Workspaces are bound to number 0. Each row of a batch is a stream with values of its own, and
# those of stream n wait in number n + 1 while another stream runs.
State = dict[tuple[_Key, int], np.ndarray]

_WORKSPACES_KEPT = 4  # for each graph
_INNER_WORKSPACES_KEPT = 32  # for each cut and each subgraph


class Instance:
    """For one thread at a time. It is also the runner with which IF and WHILE call other graphs."""

    def __init__(self, engine: Engine, state: State | None = None) -> None:
        self.state = {key: aligned.copy(value) for key, value in (state or {}).items()}
        self._stream = 0
        self._tensors: dict[_Key, Tensor] = {}  # of the variables that workspaces have asked for
        self._writers: dict[str, set[int]] = defaultdict(set)  # the entry points that write to each resource variable
        self.shapes: dict[int, dict[int, Shape]] = defaultdict(dict)  # by graph, of the tensors after its last cuts
        self.use(engine)

    def use(self, engine: Engine) -> None:
        self.engine = engine
        self._workspaces: dict[object, Lru[Workspace]] = {}

    def workspace(
        self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None = None, keep_rows: bool = False
    ) -> Workspace:
        """For a caller's inputs, which may be a batch."""
        recent, key = self._recent(graph, _WORKSPACES_KEPT), (tuple(shapes), outputs, keep_rows)
        if (workspace := recent.get(key)) is None:
            route = self.engine.route(graph, shapes, outputs, keep_rows)
            workspace = recent.put(key, self.new_workspace(*route, self.engine.plan_for_route(route)))
            for name in workspace.plan.updates:
                self._writers[name].add(graph)
        return workspace

    def forget(self, graph: int) -> None:
        """Let no workspace that was made for the graph's callers be given out again."""
        self._workspaces.pop(graph, None)

    def call(self, graph_index: int, arrays: Sequence[np.ndarray], transient: bool = False) -> list[np.ndarray]:
        """Run a graph just as the file has it."""
        request = Request(graph_index, tuple(x.shape for x in arrays), transient=transient)
        return self.inner_workspace(request).call(arrays, Workspace.execute)

    def finish(self, before: Workspace, arrays: list[np.ndarray], timings: Timings | None) -> list[np.ndarray]:
        """Run the rest after a workspace's cut, given its inputs."""
        while (cut := before.plan.cut) and not before.cut.is_last:
            last, shapes = before.request, tuple([x.shape for x in arrays])
            history = None if last.history is None else last.digest
            request = Request(last.graph, shapes, None, 1, last.transient, cut, last.depth + 1, history)
            before = self.inner_workspace(request)
            self.shapes[last.graph] |= {x.index: x.shape for x in before.plan.inputs} | before.plan.shapes
            before.fill(arrays)
            arrays = before.through_cut(timings)
        return arrays if before.plan.cut else [array.copy() for array in arrays]

    def variable(self, graph: int, tensor: Tensor) -> np.ndarray:
        key = (graph, tensor.index) if tensor.index >= 0 else (None, tensor.name)
        self._tensors[key] = tensor
        if (key, 0) not in self.state:
            self.state[key, 0] = initial_value(tensor, aligned.zeros)
        return self.state[key, 0]

    def select_stream(self, row: int, graph: int, updates: frozenset[str]) -> None:
        """Give the variables the values of one row's stream. A resource that the graph only reads serves all rows."""
        if row == self._stream:
            if shared := sorted(name for name in updates if row == 0 and self._writers[name] - {graph}):
                raise ValueError(
                    f"the rows of a batch cannot each have their own variable {shared[0]!r}, which another signature "
                    "writes to as well; pass one row at a time"
                )
            return
        for key in self._tensors:
            if key[0] is not None or key[1] in updates:
                live = self.state[key, 0]
                self._parked(key, self._stream)[...] = live
                live[...] = self._parked(key, row)
        self._stream = row

    def reset(self, graph: int | None = None) -> None:
        """Give variables their first values, in place. With a graph, only its own: as in TFLite, resources stay."""
        self.state = {at: array for at, array in self.state.items() if graph is not None or at[0] in self._tensors}
        for (key, _), array in self.state.items():
            if graph in (None, key[0]) and key in self._tensors:
                array[...] = initial_value(self._tensors[key])

    def snapshot(self) -> State:
        return {key: value.copy() for key, value in self.state.items()}

    def _parked(self, key: _Key, stream: int) -> np.ndarray:
        """Where a stream's value waits while another stream runs."""
        if (key, stream + 1) not in self.state:
            self.state[key, stream + 1] = initial_value(self._tensors[key])
        return self.state[key, stream + 1]

    def _recent(self, key: object, capacity: int) -> Lru[Workspace]:
        return self._workspaces.get(key) or self._workspaces.setdefault(key, Lru(capacity))

    def inner_workspace(self, request: Request) -> Workspace:
        recent = self._recent((request.graph, request.depth), _INNER_WORKSPACES_KEPT)
        return recent.get(request) or recent.put(request, self.new_workspace(request))

    def new_workspace(self, request: Request, rows: int = 1, plan: Plan | None = None) -> Workspace:
        proxy = weakref.proxy(self)  # so that no cycle keeps the buffers waiting for the garbage collector
        return Workspace(plan or self.engine.plan(request), Route(request, rows), proxy, proxy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Instance, (self.engine, self.state), {"_writers": self._writers}
