"""One pass over the data on the delegate, in memory that does not grow with the data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
import xxhash

from litejit import ops
from litejit.graph import Graph, Module, Tensor
from litejit.media.progress import Progress
from litejit.ops.dtypes import FLOAT32
from litejit.quant.data import CalibrationData, Inputs
from litejit.quant.histogram import Histogram
from litejit.quant.observed import Observed
from litejit.quant.prepare import float_graph, prepare, sized_by_values
from litejit.quant.rules import reals, whole_numbers
from litejit.quant.running import Tracer, compile_nodes
from litejit.quant.schemes import Scheme
from litejit.quant.sensitivity import sensitivities

_HOLD_EVERY, _MOST_HELD = 6, 48
_MOST_SAMPLED = 32
_SAMPLE_BYTES = 2**28  # of the largest tensor, over the sample
_GRADIENTS = 8


@dataclass(frozen=True)
class Sample:
    inputs: Inputs
    results: list[np.ndarray]  # of the float model


@dataclass(frozen=True)
class Calibration:
    observed: Observed
    count: int  # of all the inputs
    sample: list[Sample]  # drawn from those observed, for fitting the weights
    held_out: list[Sample]  # never observed, for judging the result
    synthetic: bool  # the inputs are not real data
    classifier: bool  # the one result is a score for each class


def calibrate(
    module: Module, stream: CalibrationData, scheme: Scheme, progress: Progress, rescaled: Module | None = None
) -> Calibration:
    """`rescaled` is the same model with other weights. Its values count too, which widens the ranges on synthetic data.

    Every random choice follows from the inputs' hashes, so the order of the data does not change the result.
    """
    progress("Calibrating", 0, stream.total)
    items = iter(stream)
    if (first := next(items, None)) is None:
        raise ValueError("the calibration data is empty, or holds less than one batch")
    shapes = [x.shape for x in first]
    graph = prepare(module, shapes, scheme)
    late = sized_by_values(module, shapes)  # these stay float
    results = tuple(dict.fromkeys(result for output in graph.outputs for result in _results(graph, output, late)))
    computed = [tensor for tensor in reals(graph.producers) if tensor.size and tensor.index not in late]
    if not computed:
        where = " before its shapes come to depend on values" if late else ""
        raise ValueError(f"the model computes nothing in float{where}, so there is nothing to quantize")
    trace = Tracer(module, graph)
    traces = [trace, Tracer(rescaled, prepare(rescaled, shapes, scheme))] if rescaled else [trace]
    histograms = {tensor: Histogram(tensor) for tensor in reals((*graph.inputs, *computed)) if tensor.size}
    room = max(2, _SAMPLE_BYTES // max(tensor.nbytes for tensor in histograms))
    most_held, most_sampled = min(room, _MOST_HELD), min(room, _MOST_SAMPLED)
    pool: dict[int, Inputs] = {}  # the inputs with the least hashes, which are an even draw; none is observed yet

    def observe(key: int, inputs: Inputs, waiting: int) -> None:
        rng = np.random.default_rng(key)
        for run in traces:
            values = {tensor.index: x for tensor, x in run(inputs).items()}
            for tensor, histogram in histograms.items():
                histogram.add(values[tensor.index], rng)
        progress("Calibrating", max(0, stream.done - waiting), stream.total)

    count = distinct = 0
    for inputs in chain([first], items):
        key = xxhash.xxh3_64_intdigest(b"".join(x.tobytes() for x in inputs))
        count, distinct, pool[key] = count + 1, distinct + (key not in pool), inputs
        if len(pool) > most_held + most_sampled:
            observe(key := max(pool), pool.pop(key), len(pool))
    keys, held = sorted(pool), min(distinct // _HOLD_EVERY, most_held)
    held_out, sample = [pool.pop(key) for key in keys[:held]], [pool[key] for key in keys[held:][:most_sampled]]
    for done, (key, inputs) in enumerate(pool.items(), 1):
        observe(key, inputs, len(pool) - done)

    seen = {tensor: histogram.distribution() for tensor, histogram in histograms.items() if histogram.finite}
    if not results or not seen.keys() >= set(results):
        raise ValueError("the float model's outputs are not finite numbers on the calibration data")
    for tensor in whole_numbers(graph).difference(results):  # with no range it stays float; a scale would change it
        seen.pop(tensor, None)
    found = sensitivities(graph, results, map(trace, spread_over(sample, _GRADIENTS)), seen)

    # The file's own graph is the judge, so that what rewriting may have cost counts too.
    source = float_graph(module, shapes)
    originals = {tensor.index: tensor for tensor in (*source.inputs, *source.producers)}
    exact = compile_nodes(module, source.nodes, source.inputs, [originals[tensor.index] for tensor in results])

    def with_results(chosen: list[Inputs]) -> list[Sample]:
        exact.reset()  # a model with state is judged from its start, on the same inputs in the same order
        return [Sample(inputs, list(exact.run(inputs))) for inputs in chosen]

    observed = Observed(graph, results, seen, *found)
    return Calibration(
        observed, count, with_results(sample), with_results(held_out), rescaled is not None, _classifies(graph, results)
    )


def _classifies(graph: Graph, results: tuple[Tensor, ...]) -> bool:
    """Whether the one result is a row of scores: a softmax or a choice follows it, or a layer's bare sums make it.

    Features come from a pool, a norm or an activation, and a reconstruction has the size of its input.
    """
    y, batch = results[0], (graph.inputs[0].shape or (1,))[0]
    if len(results) > 1 or y.size not in (y.shape[-1:] or (0,))[0] * np.array([1, batch]) or y.shape[-1] < 2:
        return False
    if y not in graph.outputs:
        return True
    node = graph.producers.get(y)
    while node and isinstance(node.op, ops.Reshaping | ops.Logistic | ops.LogSoftmax):
        node = graph.producers.get(node.input())
    bare = node is not None and isinstance(node.op, ops.Weighted) and not node.op.fused_activation_function
    return bare and all(x.size != y.size for x in graph.inputs)


def spread_over(items: list[Inputs], count: int) -> list[Inputs]:
    """So many of the items, evenly spaced; some come twice if there are too few."""
    return [items[at * len(items) // count] for at in range(count)]


def _results(graph: Graph, output: Tensor, late: set[int]) -> Iterator[Tensor]:
    """The float tensors by which an output is judged."""
    pending, met = [output], {output}
    for tensor in pending:
        node = graph.producers.get(tensor)
        updates = node is not None and isinstance(node.op, ops.DynamicUpdateSlice) and not node.input(1).constant
        if node and (tensor.dtype != FLOAT32 or node.op.decides or updates or tensor.index in late):
            sources = [node.input(1)] if updates else node.operands  # the rest of a cache is only passed on
            pending += [x for x in sources if x not in met]
            met.update(sources)
        elif tensor.dtype == FLOAT32 and tensor.size and (node or tensor in graph.inputs):
            yield tensor
