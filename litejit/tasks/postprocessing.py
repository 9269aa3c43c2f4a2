"""Finding the outputs that hold scores, by their shapes and last nodes, and ranking the scores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.api.model import Model
from litejit.graph import Node, Tensor
from litejit.media import labels
from litejit.ops.tolerances import is_real


def real(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    return ops.dequantize(values, tensor) if tensor.quantization else values.astype(np.float32)


def holds_scores(tensor: Tensor) -> bool:
    """Whether it is rows of numbers, which may be one for each class."""
    return is_real(tensor) and len(tensor.shape) > 0 and tensor.size > 0 and set(tensor.shape[1:-1]) <= {1}


def score_outputs(model: Model, outputs: Sequence[Tensor], any_will_do: bool) -> list[int]:
    """The outputs with a score for each class: those that the model has labels for, or else the first that could be."""
    possible = [at for at, tensor in enumerate(outputs) if holds_scores(tensor)]
    return [at for at in possible if labels.packed(model.module, at)] or possible[:any_will_do]


def last_node(model: Model, output: Tensor) -> Node | None:
    """The node that computes an output, behind those that only change its type or shape."""
    graph = model.module.graphs[model.graph_index]
    node = graph.producers.get(graph.tensors[output.index])
    while node and isinstance(node.op, ops.Quantize | ops.Dequantize | ops.Reshape | ops.Squeeze):
        node = graph.producers.get(node.input())
    return node


def ends_in(model: Model, output: Tensor, kind: type[ops.Operator]) -> bool:
    node = last_node(model, output)
    return node is not None and isinstance(node.op, kind)


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The classes with the highest scores. Of equal ones the lowest comes first, as with `argmax`."""
    return np.argsort(-scores, kind="stable")[:count]
