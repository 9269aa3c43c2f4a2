"""One pass over the data on the delegate, in memory that does not grow with the data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from litejit.graph import Graph, Module, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.data import Inputs, Stream
from litejit.quant.histogram import Histogram
from litejit.quant.observed import Observed
from litejit.quant.prepare import float_graph
from litejit.quant.rules import reals, whole_numbers
from litejit.quant.running import Tracer
from litejit.quant.sensitivity import sensitivities

# Told the stage, how much of it is done, and how much there is, if that is known.
Progress = Callable[[str, int, int | None], None]

_HOLD_EVERY, _MOST_HELD = 6, 16
_MOST_SAMPLED = 32
_SAMPLE_BYTES = 2**28  # of the largest tensor, over the sample
_GRADIENTS = 8


def quietly(_stage: str, _done: int, _total: int | None) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class Example:
    inputs: Inputs
    results: list[np.ndarray]  # of the float model


@dataclass(frozen=True)
class Calibration:
    observed: Observed
    count: int  # of all the inputs
    sample: list[Example]  # drawn from those observed, for fitting the weights
    held_out: list[Example]  # never observed, for judging the result
    typical: bool  # false for made-up inputs, which need a twin


class _Reservoir:
    """An even random draw of a fixed size from a stream."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.items: list[Inputs] = []
        self._size, self._rng, self._offered = size, rng, 0

    def offer(self, item: Inputs) -> Inputs | None:
        """Returns the item that there is then no room for."""
        self._offered += 1
        if len(self.items) < self._size:
            self.items.append(item)
            return None
        if (at := self._rng.integers(self._offered)) < self._size:
            self.items[at], item = item, self.items[at]
        return item


def calibrate(module: Module, stream: Stream, progress: Progress, twin: Module | None = None) -> Calibration:
    """A `twin` is the same model with other weights. Its values count too, which widens ranges on made-up data."""
    progress("Calibrating", 0, stream.total)
    items = iter(stream)
    if (first := next(items, None)) is None:
        raise ValueError("the calibration data is empty, or holds less than one batch")
    graph = float_graph(module, [x.shape for x in first])
    results = tuple(dict.fromkeys(result for output in graph.outputs for result in _results(graph, output)))
    trace = Tracer(module, graph)
    traces = [trace, Tracer(twin, float_graph(twin, [x.shape for x in first]))] if twin else [trace]
    histograms = {tensor: Histogram(tensor) for tensor in reals((*graph.inputs, *graph.producers)) if tensor.size}
    rng = np.random.default_rng(0)
    room = max(2, _SAMPLE_BYTES // max(tensor.nbytes for tensor in histograms))
    sample, held_out = _Reservoir(min(room, _MOST_SAMPLED), rng), _Reservoir(min(room, _MOST_HELD), rng)
    for count, inputs in enumerate(chain([first], items), 1):
        if shown := inputs if count % _HOLD_EVERY else held_out.offer(inputs):
            sample.offer(shown)
            for run in traces:
                values = {tensor.index: x for tensor, x in run(shown).items()}
                for tensor, histogram in histograms.items():
                    histogram.add(values[tensor.index], rng)
        progress("Calibrating", stream.done, stream.total)

    seen = {tensor: histogram.distribution() for tensor, histogram in histograms.items() if histogram.finite}
    if not results or not seen.keys() >= set(results):
        raise ValueError("the float model's outputs are not finite numbers on the calibration data")
    for tensor in whole_numbers(graph).difference(results):  # with no range it stays float; a scale would change it
        seen.pop(tensor, None)
    found = sensitivities(graph, results, map(trace, spread_over(sample.items, _GRADIENTS)), seen)

    def examples(reservoir: _Reservoir) -> list[Example]:
        trace.model.reset()  # a model with state is judged from its start, on the same inputs in the same order
        return [Example(inputs, list(map(trace(inputs).__getitem__, results))) for inputs in reservoir.items]

    return Calibration(Observed(graph, results, seen, found), count, examples(sample), examples(held_out), not twin)


def spread_over(items: list[Inputs], count: int) -> list[Inputs]:
    """So many of the items, evenly spaced; some come twice if there are too few."""
    return [items[at * len(items) // count] for at in range(count)]


def _results(graph: Graph, output: Tensor) -> Iterator[Tensor]:
    """The float tensors by which an output is judged."""
    pending, met = [output], {output}
    for tensor in pending:
        node = graph.producers.get(tensor)
        if node and (tensor.dtype != FLOAT32 or node.op.decides):
            pending += [x for x in node.operands if x not in met]
            met.update(node.operands)
        elif tensor.dtype == FLOAT32 and tensor.size and (node or tensor in graph.inputs):
            yield tensor
