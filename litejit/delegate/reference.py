"""The back end of last resort: it claims every node, and runs it on its NumPy reference."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litejit.delegate.backend import StepInfo
from litejit.delegate.frames import Timings
from litejit.graph import Cut, Graph, Node, Tensor
from litejit.ops import Executor, Runner


def describe(node: Node, reason: str | None) -> StepInfo:
    traffic = sum(tensor.nbytes for tensor in (*node.operands, *node.outputs))
    return StepInfo((node.index,), (node.op.name,), f"reference: {reason}", traffic)


def timed(executor: Executor, arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[float]]:
    """The outputs, and the seconds that each node took."""
    times = [time.perf_counter()]
    return executor(arrays, lambda: times.append(time.perf_counter())), np.diff(times).tolist()


class CutRunner:
    """Runs the nodes of a cut whose output shapes depend on values. `variable` is as for `Frames`."""

    def __init__(
        self, cut: Cut, steps: Sequence[StepInfo], variable: Callable[[Tensor], np.ndarray], runner: Runner
    ) -> None:
        self._executor, self._steps = Executor(cut.sizing, runner), steps
        self._variables = [variable(tensor) for tensor in cut.sizing.inputs if tensor.variable]
        self.is_last = not cut.rest.nodes and cut.rest.inputs == cut.rest.outputs

    def run(self, arrays: list[np.ndarray], timings: Timings | None) -> list[np.ndarray]:
        """Arrays of the caller's own, for the inputs of the rest."""
        if timings is None:
            return list(self._executor.run(arrays + self._variables))
        results, seconds = timed(self._executor, arrays + self._variables)
        timings += ((*pair, 1) for pair in zip(self._steps, seconds, strict=False))
        return results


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
        self._executor, self._count = Executor(graph, runner), len(graph.inputs)
        self.unbind()

    def bind(self, arrays: Sequence[np.ndarray], rows: int = 1) -> None:
        self._inputs, self._outputs = arrays[: self._count], arrays[self._count :]

    def unbind(self) -> None:
        self.bind(())

    def run(self) -> int:
        self._store(self._executor.run(self._inputs))
        return 0

    def profile(self) -> Sequence[tuple[float, int]]:
        results, seconds = timed(self._executor, self._inputs)
        self._store(results)
        return [(each, 1) for each in seconds]

    def _store(self, results: Sequence[np.ndarray]) -> None:
        for position, output in enumerate(self._outputs):
            output[...] = results[position]
