"""Plans as entries of the disk cache.

A native plan is stored whole, so that it runs with the model unparsed. Any other has reference nodes, constants or
variables to find again; its entry points into the specialized graph, which still spares it the kernels and the compile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from litejit.delegate.cache import Entry
from litejit.delegate.executable import Executable
from litejit.graph import Graph, Quantization, Tensor
from litejit.runtime.plan import Compiled, Plan, Reference, Stage


def to_entry(plan: Plan, graph: Graph) -> Entry:
    numbers = {tensor: number for number, tensor in enumerate(_tensors(graph))}
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def describe(stage: Stage) -> dict[str, Any]:
        if isinstance(stage, Reference):
            return {"node": positions[stage.node], "reason": stage.reason}
        return {"inputs": [numbers[x] for x in stage.inputs], "outputs": [numbers[y] for y in stage.outputs]}

    layout = {
        "declared": _describe_ends(plan.declared),
        "ends": _describe_ends(graph) if plan.native else None,
        "stages": [describe(stage) for stage in plan.stages],
    }
    return Entry(layout, [stage.program for stage in plan.stages if isinstance(stage, Compiled)])


def from_entry(entry: Entry, specialize: Callable[[], Graph]) -> Plan:
    graph = _restore_ends(entry.layout["ends"]) if entry.layout["ends"] else specialize()
    tensors, programs = _tensors(graph), iter(entry.programs)

    def restore(stage: dict[str, Any]) -> Stage:
        if "node" in stage:
            return Reference(graph.nodes[stage["node"]], stage["reason"])
        inputs, outputs = (tuple(tensors[number] for number in stage[end]) for end in ("inputs", "outputs"))
        return Compiled(Executable(next(programs)), inputs, outputs)

    stages = tuple(restore(stage) for stage in entry.layout["stages"])
    return Plan(graph.inputs, graph.outputs, stages, _restore_ends(entry.layout["declared"]))


def _tensors(graph: Graph) -> list[Tensor]:
    """The tensors in an order that every process agrees on. The inputs and outputs come first."""
    inner = (tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs) if tensor is not None)
    return list(dict.fromkeys((*graph.inputs, *graph.outputs, *inner)))


def _describe_ends(graph: Graph) -> list[list[Any]]:
    return [[_describe_tensor(tensor) for tensor in tensors] for tensors in (graph.inputs, graph.outputs)]


def _restore_ends(ends: list[list[Any]]) -> Graph:
    inputs, outputs = (tuple(_restore_tensor(*fields) for fields in tensors) for tensors in ends)
    return Graph((), inputs, outputs)


def _describe_tensor(tensor: Tensor) -> list[Any]:
    quant = tensor.quantization
    quantization = [quant.scales.tolist(), quant.zero_points.tolist(), quant.axis] if quant else None
    return [tensor.name, tensor.dtype.str, tensor.shape, quantization, tensor.index, tensor.signature]


def _restore_tensor(
    name: str, dtype: str, shape: list[int], quantization: list[Any] | None, index: int, signature: list[int] | None
) -> Tensor:
    return Tensor(
        name,
        np.dtype(dtype),
        tuple(shape),
        Quantization.of(*quantization) if quantization else None,
        index=index,
        signature=None if signature is None else tuple(signature),
    )
