"""Running a whole specialized graph on the references."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.graph import Graph, Tensor, initial_value
from litejit.ops.base import Runner, evaluate

State = dict[Tensor, np.ndarray]  # `specialize` keeps the identity of variable tensors, so they serve as keys


def run_graph(
    graph: Graph, arrays: Sequence[np.ndarray], state: State, runner: Runner | None = None
) -> list[np.ndarray]:
    """The graph's outputs. Each intermediate is freed after its last use."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    kept = set(graph.outputs)

    def value(tensor: Tensor) -> np.ndarray:
        if tensor.variable and tensor not in state:
            state[tensor] = initial_value(tensor)
        return state[tensor] if tensor.variable else tensor.value if tensor.constant else values[tensor]

    for node in graph.nodes:
        results = evaluate(node, [tensor and value(tensor) for tensor in node.inputs], runner)
        values.update(zip(node.outputs, results, strict=True))
        for tensor in node.operands:
            if graph.consumers[tensor][-1] is node and tensor not in kept:
                values.pop(tensor, None)
    return [value(tensor).copy() for tensor in graph.outputs]
