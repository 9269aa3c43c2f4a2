"""The reference executor: a whole graph on the operators' NumPy references."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from litejit.graph import Graph, Node
from litejit.ops.base import Prepared, Runner, evaluate


class Executor:
    """A graph that is ready for many calls. Its variables are among its inputs, and are updated in place.

    Each intermediate is freed after its last use. The outputs share no memory, with each other or with anything else.
    """

    def __init__(self, graph: Graph, runner: Runner | None = None) -> None:
        # A call keeps the value of every tensor in one list: the inputs, the constants, and each node's outputs.
        read = (*(x for node in graph.nodes for x in node.inputs), *graph.outputs)
        given = set(graph.inputs)
        constants = list(dict.fromkeys(x for x in read if x is None or (x.constant and x not in given)))
        places = {x: place for place, x in enumerate((*graph.inputs, *constants, *graph.producers))}
        self._constants = [x and x.value for x in constants]
        self._steps, kept = [], set(graph.outputs)
        for node in graph.nodes:
            freed = {places[x] for x in node.operands if graph.consumers[x][-1] is node and x not in kept}
            self._steps.append((_prepared(node, runner), _getter([places[x] for x in node.inputs]), freed))
        firsts = {y: at for at, y in reversed(list(enumerate(graph.outputs))) if y in graph.producers}
        self._outputs = [(places[y], firsts.get(y) == at) for at, y in enumerate(graph.outputs)]
        # The same as a call with no `after_each`. One node that takes and gives just what the graph does needs no list.
        self.run: Prepared = partial(_run, self._constants, self._steps, self._outputs)
        if [(node.inputs, node.outputs) for node in graph.nodes] == [(graph.inputs, graph.outputs)]:
            self.run = self._steps[0][0]

    def __call__(self, arrays: Sequence[np.ndarray], after_each: Callable[[], None] | None = None) -> list[np.ndarray]:
        return _run(self._constants, self._steps, self._outputs, arrays, after_each)


def _run(
    constants: list, steps: list, outputs: list, arrays: Sequence, after_each: Callable[[], None] | None = None
) -> list[np.ndarray]:
    values = [*arrays, *constants]
    for step, sources, freed in steps:
        values += step(sources(values))
        for place in freed:
            values[place] = None
        if after_each:
            after_each()
    return [values[place] if fresh else values[place].copy() for place, fresh in outputs]


def _getter(places: list[int]) -> Callable[[list], Sequence]:
    """`itemgetter` gives a sequence only for several places or for a slice."""
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(sum(places), sum(places) + len(places)))


def _prepared(node: Node, runner: Runner | None) -> Prepared:
    return node.op.prepare(node) or partial(evaluate, node, runner=runner)


def run_graph(graph: Graph, arrays: Sequence[np.ndarray], runner: Runner | None = None) -> list[np.ndarray]:
    return Executor(graph, runner)(arrays)
