"""Running parts of a graph on the delegate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.api.model import Model, load
from litejit.format.writer import place_tensors
from litejit.graph import Graph, Module, Node, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.editing import substitute

Values = dict[Tensor, np.ndarray]


def compile_nodes(module: Module, nodes: Iterable[Node], inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Model:
    """A model from `inputs` to `outputs`. The nodes may call the module's other graphs."""
    graph = Graph(tuple(nodes), tuple(inputs), tuple(outputs))
    numbered = {tensor: replace(tensor, index=index, signature=None) for tensor, index in place_tensors(graph).items()}
    graph = replace(substitute(graph, numbered), tensors=tuple(numbered.values()))
    return load(Module((graph, *module.graphs[1:])))


def stored(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Values of the float graph as `tensor` holds them."""
    return np.asarray(ops.quantize(values, tensor)) if tensor.quantization and values.dtype.kind == "f" else values


def real(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """The inverse of `stored`."""
    return ops.dequantize(values, tensor) if tensor.quantization else values


class Tracer:
    """Gives all the values that a graph computes from its inputs."""

    def __init__(self, module: Module, graph: Graph) -> None:
        made = [y for node in graph.nodes if not isinstance(node.op, ops.VarHandle) for y in node.outputs]
        self._tensors = [*graph.inputs, *made]
        self.model = compile_nodes(module, graph.nodes, graph.inputs, made)

    def __call__(self, inputs: Sequence[np.ndarray]) -> Values:
        return dict(zip(self._tensors, [*inputs, *self.model.run(inputs)], strict=True))


class IncrementalRunner:
    """Takes a sample of inputs through a graph a few nodes at a time, while the rest is still being made."""

    def __init__(self, module: Module, sample: list[Values], needed: Callable[[Tensor], bool]) -> None:
        self._module, self._sample, self._needed = module, sample, needed
        self._done = 0

    def reach(self, tensor: Tensor, nodes: Sequence[Node]) -> list[np.ndarray]:
        """The tensor's value for each input. `nodes` begins with those of the last call, and makes the tensor."""
        pending, self._done = nodes[self._done :], len(nodes)
        inputs = list(dict.fromkeys(x for node in pending for x in node.operands if x in self._sample[0]))
        outputs = [y for node in pending for y in node.outputs if self._needed(y)]
        forms = [form for form in (pending, _rounding_once(pending)) if form and outputs]
        models = [compile_nodes(self._module, form, inputs, outputs) for form in forms]
        for at, values in enumerate(self._sample):
            if models:
                values.update(zip(outputs, models[at % len(models)].run([values[x] for x in inputs]), strict=True))
            for spent in [x for x in values if not self._needed(x)]:
                del values[spent]
        return [values[tensor] for values in self._sample]


def _rounding_once(nodes: Sequence[Node]) -> list[Node]:
    """The nodes as XNNPACK runs them, or none if that is as the reference does.

    The reference rounds a MEAN twice, which over a small map adds an eighth of a step or so to every channel. A layer
    that is fitted to one of the two loses several dB on the other, so half of a sample goes each way.
    """
    found = []
    for node in nodes:
        if isinstance(node.op, ops.Mean) and node.output.quantization:
            x, y = (replace(tensor, dtype=FLOAT32, quantization=None) for tensor in (node.input(), node.output))
            found += [Node(ops.Dequantize(), node.inputs[:1], (x,)), Node(node.op, (x, node.input(1)), (y,))]
            node = Node(ops.Quantize(), (y,), node.outputs)
        found.append(node)
    return found if len(found) > len(nodes) else []
