"""A session: one caller's variables, and its workspaces for the shapes that it used last."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from litejit.delegate import aligned
from litejit.graph import Shape, Tensor
from litejit.runtime.engine import Engine
from litejit.runtime.recent import Recent
from litejit.runtime.workspace import Workspace, new_workspace

_WORKSPACES_KEPT = 4  # for each graph


class Session:
    """For one thread at a time. It is also the context in which IF, WHILE and CALL_ONCE run other graphs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.variables: dict[Hashable, np.ndarray] = {}
        self._workspaces: dict[int, Recent[Workspace]] = {}

    def workspace(self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None = None) -> Workspace:
        recent, key = self._workspaces.setdefault(graph, Recent(_WORKSPACES_KEPT)), (tuple(shapes), outputs)
        # A proxy, so that no cycle keeps the buffers waiting for the garbage collector.
        return recent.get(key) or recent.put(
            key, new_workspace(*self.engine.plan(graph, shapes, outputs), weakref.proxy(self))
        )

    def call(self, graph_index: int, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.workspace(graph_index, [array.shape for array in arrays]).call(arrays)

    def variable(self, tensor: Tensor) -> np.ndarray:
        key = tensor.name, tensor.index
        if key not in self.variables:
            self.variables[key] = aligned.zeros(tensor.shape, tensor.dtype)
        return self.variables[key]
