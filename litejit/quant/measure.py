"""Measuring an integer graph against the float one, on the kernels that will run it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Module, Node, Tensor
from litejit.ops.dtypes import BOOL, INDICES
from litejit.quant.calibrate import Calibration, Sample
from litejit.quant.convert import Converted
from litejit.quant.data import Inputs
from litejit.quant.observed import Observed
from litejit.quant.running import Tracer, compile_nodes, real, stored
from litejit.quant.sensitivity import gradients
from litejit.tasks.measures import energy, signal_to_noise


@dataclass(frozen=True)
class Accuracy:
    """How close a model's results are to the float model's."""

    inputs: int
    snr: float  # signal to noise in dB; several results count equally
    agreement: float | None  # the share of inputs with the same top class; None unless the model is a classifier


def compare(exact: Sequence[np.ndarray], found: Sequence[np.ndarray], classifier: bool = False) -> Accuracy:
    """Both have one array for each result, whose first axis runs over the inputs."""
    snr = signal_to_noise((energy(b - a), energy(a)) for a, b in zip(exact, found, strict=True))
    agreement = float((exact[0].argmax(-1) == found[0].argmax(-1)).mean()) if classifier else None
    return Accuracy(len(exact[0]), snr, agreement)


class Evaluator:
    """Compiles an integer graph, to compare it with the float one."""

    def __init__(self, module: Module, graph: Graph, calibration: Calibration) -> None:
        results, self._classifier = calibration.observed.results, calibration.classifier
        forms = {tensor.index: tensor for tensor in (*graph.inputs, *graph.producers, *graph.outputs)}
        self._inputs, self._results = graph.inputs, [forms[tensor.index] for tensor in results]
        self._model = compile_nodes(module, graph.nodes, graph.inputs, self._results)

    def accuracy(self, examples: Sequence[Sample]) -> Accuracy:
        self._model.reset()
        found = [self._model.run(list(map(stored, example.inputs, self._inputs))) for example in examples]
        return compare(
            [np.stack(column) for column in zip(*(example.results for example in examples), strict=True)],
            list(map(real, map(np.stack, zip(*found, strict=True)), self._results)),
            self._classifier,
        )


def layer_noise(
    module: Module, observed: Observed, converted: Converted, sample: Sequence[Inputs]
) -> dict[Node, float]:
    """For each integer node, the ratio of noise to signal that its own errors give the results.

    The integer kernel and the float reference get the same rounded operands. What they differ by is carried to the
    results by the float model's gradient, so errors that a later layer ignores do not count. A layer is the
    one in the file, and its reference the float layer that it was fitted to, which makes up for earlier errors too.
    """
    pairs = {old: _alone(new) for old, new in converted.nodes.items() if _rounds(new)}
    operands = {x: source for old, new in pairs.items() for x, source in _operands(new, old)}
    outputs = [y for node in pairs.values() for y in node.outputs]
    if not pairs:
        return {}
    run, trace = compile_nodes(module, pairs.values(), operands, outputs).run, Tracer(module, observed.graph)
    noise: dict[Node, float] = defaultdict(float)
    targets = {node: each.target.float_node() for node, each in converted.rounded.items()}
    rng = np.random.default_rng(0)
    for values in map(trace, sample):
        given = {x: stored(values[source], x) for x, source in operands.items()}
        found = dict(zip(outputs, run(list(given.values())), strict=True))
        for tensor, gradient in gradients(observed.graph, observed.results, values, rng):
            if (old := observed.graph.producers.get(tensor)) in pairs:
                new, at = pairs[old], old.outputs.index(tensor)
                rounded = {source: real(given[x], x) for x, source in _operands(new, old)}
                target = targets.get(old, old)
                exact = ops.evaluate(target, [x and rounded.get(x, x.data) for x in target.inputs])[at]
                errors = gradient * (real(found[new.outputs[at]], new.outputs[at]) - exact)
                noise[old] += energy(errors) / len(sample) / len(observed.results)
    return {node: noise[node] for node in pairs}


def _rounds(node: Node) -> bool:
    return any(x and x.quantization for x in node.outputs + node.inputs) and node.output.dtype not in (*INDICES, BOOL)


def _alone(node: Node) -> Node:
    """The node, cut off from those that make its operands."""
    return replace(node, inputs=tuple(x and (x if x.constant else replace(x)) for x in node.inputs))


def _operands(new: Node, old: Node) -> list[tuple[Tensor, Tensor]]:
    return list(zip(new.operands, old.operands, strict=True))
