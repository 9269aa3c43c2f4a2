"""The one-operator cases of the tests, at other sizes.

Some of the sizes that occur in a case are replaced, each by one new size wherever it stands, and the values are drawn
again from those that the case has. A choice that the operator refuses is dropped, so no operator needs a rule here.
"""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Blocks, Graph, Node, Quantization, Tensor, initial_value
from tests.cases import CASES

FAMILIES = defaultdict(list)
for _name, _case in CASES.items():
    FAMILIES[_name.partition("/")[0]].append(_case)

_VALUES = 1e2, 1e6  # the range of the largest tensor's size, in which it is drawn evenly on a log scale
_WORK = 3e8
_TRIES = 40


def draw(rng: np.random.Generator, turn: int) -> tuple[str, Graph, list[np.ndarray]]:
    """A name, a graph and its inputs. Successive turns go through the operators."""
    cases = list(FAMILIES.values())[turn % len(FAMILIES)]
    case, target = cases[rng.integers(len(cases))], math.exp(rng.uniform(*np.log(_VALUES)))
    graph, inputs = case.graph, case.inputs
    for _ in range(_TRIES * (len(graph.nodes) == 1)):
        try:
            graph, inputs = _Stretch(rng, graph, target).apply(inputs)
            break
        except (ValueError, IndexError):
            continue
    shapes = " ".join("x".join(map(str, x.shape)) for x in graph.inputs[:3])
    return f"{case.name}, {shapes}", graph, inputs


class _Stretch:
    def __init__(self, rng: np.random.Generator, graph: Graph, target: float) -> None:
        self._rng, self._graph, self._target = rng, graph, target
        (self._node,) = graph.nodes
        self._parameters = {self._node.optional(at) for at in self._node.op.parameters}
        tensors = [x for x in (*filter(None, self._node.inputs), *graph.outputs) if x not in self._parameters]
        largest = max(tensors, key=lambda x: x.size)
        chosen = [
            size for size in sorted({size for x in tensors for size in x.shape}) if size > 1 and rng.random() < 0.7
        ]
        axes = sum(size in chosen for size in largest.shape)
        growth = math.log(target / max(largest.size, 1)) / max(axes, 1)
        self._sizes = {size: max(1, round(size * math.exp(growth + rng.normal(0, 0.5)))) for size in chosen}
        if rng.random() < 0.3:
            self._sizes = {size: 1 << round(math.log2(new)) for size, new in self._sizes.items()}
        self._in_parameters = rng.random() < 0.5  # which may hold sizes, or axes

    def apply(self, inputs: list[np.ndarray]) -> tuple[Graph, list[np.ndarray]]:
        old = self._node
        new = {x: self._tensor(x) for x in dict.fromkeys(old.inputs) if x}
        arrays = [self._values(array, new[x].shape) for x, array in zip(self._graph.inputs, inputs, strict=True)]
        given = {new[x]: array for x, array in zip(self._graph.inputs, arrays, strict=True)}
        node = replace(old, inputs=tuple(x and new[x] for x in old.inputs))
        shapes = old.op.infer(replace(node, inputs=tuple(x and _known(x, given) for x in node.inputs)))
        for y, shape in zip(old.outputs, shapes, strict=True):
            new[y] = replace(y, shape=shape, quantization=self._quantization(y, shape))
        node = replace(node, outputs=tuple(new[y] for y in old.outputs))
        self._try(node, given)
        return Graph((node,), tuple(given), tuple(new[y] for y in self._graph.outputs)), arrays

    def _try(self, node: Node, given: dict[Tensor, np.ndarray]) -> None:
        self._afford(max(y.size for y in node.outputs))
        if node.op.work(node) > _WORK:
            raise ValueError("too slow")
        if node.op.pure:  # an index may now be out of range
            ops.evaluate(node, [x and (given[x] if x in given else initial_value(x)) for x in node.inputs], None)

    def _afford(self, size: int) -> None:
        if size > 4 * self._target + 1000:
            raise ValueError("too large")

    def _tensor(self, x: Tensor) -> Tensor:
        if x in self._parameters and x.constant and x.dtype.kind == "i":
            sizes = self._sizes if self._in_parameters else {}
            return replace(x, data=np.vectorize(lambda size: sizes.get(size, size), [x.dtype])(x.value))
        shape = tuple(self._sizes.get(size, size) for size in x.shape)
        self._afford(math.prod(shape))
        data = None if x.data is None else self._values(x.data, shape)
        new = replace(x, shape=shape, data=data, quantization=self._quantization(x, shape))
        recurrent = x.constant and len(shape) == 2 and any(other.variable for other in self._node.operands)
        return _damped(new, min(1, x.shape[1] / shape[1]) ** 0.5) if recurrent else new

    def _values(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if shape == values.shape:
            return values
        drawn = np.asarray(self._rng.choice(values.ravel(), shape))
        ascending = values.ndim == 1 and values.dtype == np.int32 and (np.diff(values) >= 0).all()
        return np.sort(drawn) if ascending else drawn

    def _quantization(self, x: Tensor, shape: tuple[int, ...]) -> Quantization | None:
        quant = x.quantization
        if quant is None or not quant.per_channel:
            return quant
        if blocks := quant.blocks:
            lengths = blocks.layout(x.shape)[0]
            counts = tuple(-(-size // length) for size, length in zip(shape, lengths, strict=True))
            grids = (replace(t, shape=counts, data=self._values(t.value, counts)) for t in blocks.tensors)
            return Quantization.in_blocks(Blocks(*grids, size=blocks.size, shape=blocks.shape))
        # Tensors with the same channels get the same ones, so a bias's scales still follow from the weights'.
        picks = np.random.default_rng(0).integers(len(quant.scales), size=shape[quant.axis])
        return Quantization.of(quant.scales[picks], quant.zero_points[picks], quant.axis)


def _damped(weights: Tensor, factor: float) -> Tensor:
    """A wider recurrent layer needs smaller weights, or a last bit grows from step to step."""
    if weights.quantization is None:
        return replace(weights, data=weights.value * weights.dtype.type(factor))
    return replace(weights, quantization=replace(weights.quant, scales=weights.quant.scales * np.float32(factor)))


def _known(x: Tensor, given: dict[Tensor, np.ndarray]) -> Tensor:
    return replace(x, data=given[x]) if x in given else x
