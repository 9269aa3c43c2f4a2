"""A whole module on the NumPy references, with nothing compiled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import Graph, Module, Shape
from litejit.ops.execution import State, run_graph
from litejit.passes.specialize import specialize


class Reference:
    """Runs the graphs of a module, and keeps its variables from call to call."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._graphs: dict[tuple[int, tuple[Shape, ...]], Graph] = {}
        self._state: State = {}

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return self.call(0, arrays)

    def call(self, graph_index: int, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        key = graph_index, tuple(x.shape for x in arrays)
        if key not in self._graphs:
            self._graphs[key] = specialize(self._module, *key)
        return run_graph(self._graphs[key], arrays, self._state, self)
