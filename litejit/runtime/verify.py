"""Finding the first node at which the delegate parts from the reference, or from an installed TFLite."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from litejit.graph import RESOURCE, Graph, Node, Tensor
from litejit.runtime.engine import Engine, open_engine
from litejit.runtime.instance import Instance

Values = Mapping[int, np.ndarray]  # by tensor index

# Allowed differences, as shares of a tensor's largest value.
EXACT = 0.0
FLOAT = 1e-3  # sums in another order
ROUNDED = 5e-2  # 16-bit arithmetic, or floats quantized again, where one last bit can move a value by a whole step


@dataclass(frozen=True)
class Parting:
    node: Node
    tensor: Tensor
    differing: int  # how many of its values
    largest: float  # difference
    allowed: float
    fused: bool = False  # the node is right on its own, and wrong only together with those before it

    def __str__(self) -> str:
        return (
            f"{self.node}{', fused with the nodes before it' if self.fused else ''}: {self.differing:,} of the "
            f"{self.tensor.size:,} values of tensor {self.tensor.index} ({self.tensor!r}) differ, "
            f"by up to {self.largest:.6g} where {self.allowed:.3g} is allowed"
        )


class Verifier:
    """Runs a graph once from a fresh state, on inputs of the shapes given."""

    def __init__(self, engine: Engine, graph_index: int, inputs: Sequence[np.ndarray]) -> None:
        self._engine, self._index, self._inputs = engine, graph_index, inputs
        self._graph = engine.graph(engine.route(graph_index, [array.shape for array in inputs]).request)
        self.tensors = [y for y in self._graph.producers if y.index >= 0 and y.dtype != RESOURCE]
        self.tolerances = _tolerances(self._graph, ROUNDED if engine.options.precision == "half" else FLOAT)

    def reference(self) -> Values:
        engine = open_engine(self._engine.file, replace(self._engine.options, reference=True, strict=False))
        return self._run(engine, self.tensors)

    def first_parting(self, expected: Values) -> Parting | None:
        """First with every tensor an output, then as the model really runs, where fusion hides most of them."""
        alone = self._compare(self.tensors, expected)
        last = len(self._graph.nodes) - 1
        if alone or not (fused := self._compare(self._alive_after(last), expected)):
            return alone
        cut = bisect_left(range(last), True, key=lambda at: self._compare(self._alive_after(at), expected) is not None)
        return replace(self._compare(self._alive_after(cut), expected) or fused, fused=True)

    def _alive_after(self, position: int) -> list[Tensor]:
        done = {y for node in self._graph.nodes[: position + 1] for y in node.outputs}
        needed = {*self._graph.outputs, *(x for node in self._graph.nodes[position + 1 :] for x in node.operands)}
        return [tensor for tensor in self.tensors if tensor in done and tensor in needed]

    def _run(self, engine: Engine, tensors: Sequence[Tensor]) -> Values:
        indices, instance = tuple(tensor.index for tensor in tensors), Instance(engine)
        workspace = instance.workspace(self._index, [array.shape for array in self._inputs], indices)
        return dict(zip(indices, workspace.call(self._inputs), strict=True))

    def _compare(self, tensors: Sequence[Tensor], expected: Values) -> Parting | None:
        found = self._run(self._engine, tensors) if tensors else {}
        for tensor in tensors:
            wanted = expected[tensor.index]
            errors = _errors(found[tensor.index], wanted)
            allowed = self.tolerances[tensor] and self.tolerances[tensor] * _largest(wanted)
            if differing := np.count_nonzero(errors > allowed):
                return Parting(self._graph.producers[tensor], tensor, int(differing), errors.max(), allowed)
        return None


def _errors(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    if found.shape != wanted.shape:
        return np.full(max(found.size, 1), np.inf)
    same = (found == wanted) | ((found != found) & (wanted != wanted))
    with np.errstate(invalid="ignore"):
        errors = np.abs(found.astype(np.result_type(found, np.float64)) - wanted)
    return np.where(same, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def _largest(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)] * 1.0).max(initial=0))


def _tolerances(graph: Graph, float_tolerance: float) -> dict[Tensor, float]:
    found: dict[Tensor, float] = {}
    for node in graph.nodes:
        inherited = max((found.get(x, EXACT) for x in node.operands), default=EXACT)
        hybrid = any(x is not None and x.constant and x.dtype.itemsize == 1 and x.quantization for x in node.inputs)
        for tensor in node.outputs:
            if tensor.dtype.kind not in "fc":
                found[tensor] = inherited and ROUNDED
            elif node.op.name == "DEQUANTIZE":
                found[tensor] = inherited
            else:
                found[tensor] = max(inherited, ROUNDED if hybrid else float_tolerance)
    return found
