"""How far two right computations of a tensor may differ. docs/exactness.md gives the reasons at more length."""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from litejit.graph import STRING, Graph, Module, Node, Tensor
from litejit.ops.conversion import Dequantize
from litejit.ops.creation import OfShape
from litejit.ops.dtypes import SHORT_FLOATS

# Each is a share of the tensor's largest finite value.
EXACT = 0.0
FLOAT = 1e-3  # sums in another order
ROUNDED = 5e-2  # 16-bit floats, or floats that were quantized, where a last bit can move a value by a whole step
# Of a whole model's outputs, beside TFLite's.
DRIFTED = 2e-2  # only LiteRT runs the model, and it rounds some integer layers differently from tflite-runtime
DYNAMIC_RANGE = 0.1  # each layer quantizes its inputs afresh


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or dtype in SHORT_FLOATS


def is_real(tensor: Tensor) -> bool:
    """Whether it holds measures, as opposed to indices, counts, flags or strings."""
    return is_float(tensor.dtype) or tensor.quantization is not None


def is_hybrid(node: Node) -> bool:
    """Whether it has float inputs and integer weights, and so may quantize the inputs itself."""
    weights = any(x and x.constant and x.dtype.itemsize == 1 and x.quantization for x in node.inputs)
    return weights and any(is_float(x.dtype) for x in node.operands)


def tolerances(module: Module, graph: Graph, equal: Container[Tensor] = (), half: bool = False) -> dict[Tensor, float]:
    """Of each tensor that a node writes, if the nodes read the same values of the `equal` tensors on both sides."""
    of_graph: dict[int, float] = {}

    def of_nodes(graph: Graph) -> dict[Tensor, float]:
        found: dict[Tensor, float] = {}
        for node in graph.nodes:
            inherited = [found.get(x, EXACT) for x in node.operands if x not in equal]
            for index in _called(node):
                if index not in of_graph:
                    of_graph[index] = max(of_nodes(module.graphs[index]).values(), default=EXACT)
                inherited.append(of_graph[index])
            found.update({y: _tolerance(node, y, max(inherited, default=EXACT), half) for y in node.outputs})
        return found

    return of_nodes(graph)


def _called(node: Node) -> Iterator[int]:
    for option, value in vars(node.op).items():
        if option.endswith(("_subgraph_index", "_subgraph_indices")):
            yield from np.atleast_1d(value).tolist()


def _tolerance(node: Node, output: Tensor, inherited: float, half: bool) -> float:
    if isinstance(node.op, OfShape):
        return EXACT
    if not is_float(output.dtype):
        return ROUNDED if inherited else EXACT
    if node.op.only_copies or isinstance(node.op, Dequantize):
        return inherited
    return max(inherited, ROUNDED if half or is_hybrid(node) or output.dtype in SHORT_FLOATS else FLOAT)


def allowance(tensor: Tensor, wanted: np.ndarray, tolerance: float) -> float:
    """The tolerance as a difference. An index, a count or a flag has none, since being near is not being right."""
    if not tolerance or not is_real(tensor):
        return 0.0
    sizes = np.abs(wanted.astype(np.complex128 if tensor.dtype.kind == "c" else np.float64))
    least = float(np.finfo(np.float32).tiny) if is_float(tensor.dtype) else 1.0  # denormals may be flushed to zero
    return max(tolerance * float(sizes[np.isfinite(sizes)].max(initial=0)), least)


def errors(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The absolute differences of arrays of one shape: 0 between NaNs, and infinite where there is no measure."""
    same = (found == wanted) | ((found != found) & (wanted != wanted))
    if wanted.dtype == STRING or same.all():
        return np.where(same, 0, np.inf)
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    with np.errstate(invalid="ignore"):
        differences = np.nan_to_num(np.abs(found.astype(wide) - wanted.astype(wide)), nan=np.inf, posinf=np.inf)
    # float64 cannot tell all 64-bit integers apart.
    return np.where(same, 0, differences if is_float(wanted.dtype) else np.maximum(differences, 1))
