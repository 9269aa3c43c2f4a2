"""The reference executor: a whole graph on the operators' NumPy references."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from litejit.graph import Graph, Tensor
from litejit.ops.base import Runner, evaluate


def run_graph(
    graph: Graph,
    arrays: Sequence[np.ndarray],
    runner: Runner | None = None,
    after_each: Callable[[], None] | None = None,
) -> list[np.ndarray]:
    """The graph's outputs. Its variables are among its inputs, and are updated in place.

    Each intermediate is freed after its last use. An output that no node makes is not copied.
    """
    values = dict(zip(graph.inputs, arrays, strict=True))
    kept = set(graph.outputs)

    def value(tensor: Tensor) -> np.ndarray:
        return tensor.value if tensor.constant else values[tensor]

    for node in graph.nodes:
        results = evaluate(node, [tensor and value(tensor) for tensor in node.inputs], runner)
        values.update(zip(node.outputs, results, strict=True))
        for tensor in node.operands:
            if graph.consumers[tensor][-1] is node and tensor not in kept:
                values.pop(tensor, None)
        if after_each:
            after_each()
    return [value(tensor) for tensor in graph.outputs]
