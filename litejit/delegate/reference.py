"""The back end of last resort: it claims every node, and runs it on its NumPy reference."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litejit.delegate.backend import StepInfo
from litejit.graph import Graph, Node
from litejit.ops import Runner, run_graph


def describe(node: Node, reason: str | None) -> StepInfo:
    traffic = sum(tensor.nbytes for tensor in (*node.operands, *node.outputs))
    return StepInfo((node.index,), (node.op.name,), f"reference: {reason}", traffic)


class ReferenceExecutable:
    arena_size = 0
    max_rows = 1
    in_place: tuple[tuple[int, int], ...] = ()

    def __init__(self, partition: Graph, reason: Callable[[Node], str | None]) -> None:
        """`reason` says why a node runs here."""
        self.steps = tuple(describe(node, reason(node)) for node in partition.nodes)
        # The runner plans the graphs of an IF or a WHILE for itself, so their weights need not be held here.
        self.graph = replace(partition, nodes=tuple(replace(node, subgraphs=()) for node in partition.nodes))

    def allocate(self, runner: Runner | None = None) -> _Frame:
        return _Frame(self.graph, runner)


class _Frame:
    def __init__(self, graph: Graph, runner: Runner | None) -> None:
        self._graph, self._runner = graph, runner
        self._arrays: Sequence[np.ndarray] = ()

    def bind(self, arrays: Sequence[np.ndarray], rows: int = 1) -> None:
        self._arrays = arrays

    def unbind(self) -> None:
        self._arrays = ()

    def run(self, after_each: Callable[[], None] | None = None) -> int:
        count = len(self._graph.inputs)
        results = run_graph(self._graph, self._arrays[:count], self._runner, after_each)
        for output, result in zip(self._arrays[count:], results, strict=True):
            output[...] = result
        return 0

    def profile(self) -> Sequence[tuple[float, int]]:
        times = [time.perf_counter()]
        self.run(lambda: times.append(time.perf_counter()))
        return [(seconds, 1) for seconds in np.diff(times).tolist()]
