"""Plans as entries of the disk cache.

A plan that is all compiled is stored whole, so that it runs with the model unparsed. Any other has reference nodes or
constants to find again; its entry points into the specialized graph, which still spares it the kernels and the compile.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any

import numpy as np

from litejit.delegate.cpu.executable import Executable
from litejit.graph import Graph, Quantization, Tensor
from litejit.runtime.cache import Entry
from litejit.runtime.plan import Compiled, Plan, Reference, Stage


def to_entry(plan: Plan, graph: Graph) -> Entry:
    tensors = plan.tensors if plan.self_contained else _tensors(graph)
    numbers = {tensor: number for number, tensor in enumerate(tensors)}
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def ends(part: Plan | Compiled) -> list[list[int]]:
        return [[numbers[tensor] for tensor in end] for end in (part.inputs, part.outputs)]

    def describe(stage: Stage) -> dict[str, Any]:
        if isinstance(stage, Reference):
            return {"node": positions[stage.node], "reason": stage.reason}
        return {"ends": ends(stage)}

    layout = {
        "declared": [list(map(_describe_tensor, end)) for end in (plan.declared.inputs, plan.declared.outputs)],
        "tensors": list(map(_describe_tensor, tensors)) if plan.self_contained else None,
        "ends": ends(plan),
        "stages": [describe(stage) for stage in plan.stages],
    }
    return Entry(layout, [stage.program for stage in plan.compiled])


def from_entry(entry: Entry, specialize: Callable[[], Graph]) -> Plan:
    layout, programs = entry.layout, iter(entry.programs)
    graph = Graph((), (), ()) if layout["tensors"] else specialize()
    tensors = _restore_tensors(layout["tensors"]) if layout["tensors"] else _tensors(graph)

    def ends(part: dict[str, Any]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        inputs, outputs = (tuple(tensors[number] for number in end) for end in part["ends"])
        return inputs, outputs

    def restore(stage: dict[str, Any]) -> Stage:
        if "node" in stage:
            return Reference(graph.nodes[stage["node"]], stage["reason"])
        return Compiled(Executable(next(programs)), *ends(stage))

    inputs, outputs = map(_restore_tensors, layout["declared"])
    return Plan(*ends(layout), tuple(map(restore, layout["stages"])), Graph((), inputs, outputs))


def _tensors(graph: Graph) -> tuple[Tensor, ...]:
    """The tensors in an order that every process agrees on."""
    inner = (tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs) if tensor is not None)
    return tuple(dict.fromkeys((*graph.inputs, *graph.outputs, *inner)))


def _describe_tensor(tensor: Tensor) -> dict[str, Any]:
    quant = tensor.quantization
    return {
        "name": tensor.name,
        "dtype": tensor.dtype.str,
        "shape": tensor.shape,
        "quantization": quant and [quant.scales.tolist(), quant.zero_points.tolist(), quant.axis],
        "start": b64encode(tensor.data.tobytes()).decode() if tensor.variable and tensor.data is not None else None,
        "index": tensor.index,
        "signature": tensor.signature,
        "variable": tensor.variable,
    }


def _restore_tensors(descriptions: list[dict[str, Any]]) -> tuple[Tensor, ...]:
    return tuple(map(_restore_tensor, descriptions))


def _restore_tensor(fields: dict[str, Any]) -> Tensor:
    dtype, shape, start, signature = np.dtype(fields["dtype"]), fields["shape"], fields["start"], fields["signature"]
    return Tensor(
        fields["name"],
        dtype,
        tuple(shape),
        fields["quantization"] and Quantization.of(*fields["quantization"]),
        None if start is None else np.frombuffer(b64decode(start), dtype).reshape(shape),
        fields["index"],
        None if signature is None else tuple(signature),
        fields["variable"],
    )
