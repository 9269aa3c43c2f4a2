"""A session: one caller's variables, and its workspaces for the shapes that it used last."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from litejit.delegate import aligned
from litejit.graph import Shape, Tensor, initial_value
from litejit.runtime.engine import Engine
from litejit.runtime.lru import Recent
from litejit.runtime.workspace import Workspace, new_workspace

# The graph, the tensor's index and the row of the batch. A resource variable is for all graphs, and goes by its name.
_Key = tuple[int | None, int | str, int]
Variables = dict[_Key, np.ndarray]

_WORKSPACES_KEPT = 4  # for each graph


class Session:
    """For one thread at a time. It is also the context in which IF and WHILE run other graphs."""

    def __init__(self, engine: Engine, variables: Variables | None = None) -> None:
        self.variables = {key: aligned.copy(value) for key, value in (variables or {}).items()}
        self._tensors: dict[_Key, Tensor] = {}  # of the variables that workspaces have asked for
        self.use(engine)

    def use(self, engine: Engine) -> None:
        self.engine = engine
        self._workspaces: dict[int, Recent[Workspace]] = {}

    def workspace(self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None = None) -> Workspace:
        if graph not in self._workspaces:
            self._workspaces[graph] = Recent(_WORKSPACES_KEPT)
        recent, key = self._workspaces[graph], (tuple(shapes), outputs)
        return recent.get(key) or recent.put(
            key, self._in_pieces(graph, shapes, outputs) or self.whole(graph, shapes, outputs)
        )

    def whole(self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None) -> Workspace:
        """A new workspace for the plan of just these shapes."""
        plan, rows = self.engine.plan(graph, shapes, outputs)
        # A proxy, so that no cycle keeps the buffers waiting for the garbage collector.
        return new_workspace(plan, rows, partial(self.variable, graph), weakref.proxy(self))

    def _in_pieces(self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None) -> Workspace | None:
        sliding = self.engine.sliding(graph, shapes, outputs)
        if sliding is None or (pieces := sliding.pieces(shapes[0])) is None:
            return None

        from litejit.runtime.pieces import Headed, Pieces

        shape, starts = pieces
        if sliding.head is None:
            return Pieces(self.whole(graph, [shape], outputs), sliding, starts)
        features = tuple(tensor.index for tensor in sliding.head.main.inputs)
        return Headed(Pieces(self.whole(graph, [shape], features), sliding, starts), sliding.head)

    def call(self, graph_index: int, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.workspace(graph_index, [array.shape for array in arrays]).call(arrays)

    def variable(self, graph: int, tensor: Tensor, row: int = 0) -> np.ndarray:
        key = (graph, tensor.index, row) if tensor.index >= 0 else (None, tensor.name, row)
        self._tensors[key] = tensor
        if key not in self.variables:
            self.variables[key] = aligned.copy(initial_value(tensor))
        return self.variables[key]

    def reset_variable_tensors(self, graph: int) -> None:
        """As in TFLite, resource variables keep their values."""
        for key, tensor in self._tensors.items():
            if key[0] == graph:
                self.variables[key][...] = initial_value(tensor)

    def snapshot(self) -> Variables:
        return {key: value.copy() for key, value in self.variables.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.engine, self.variables)
