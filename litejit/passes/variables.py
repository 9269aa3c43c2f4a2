"""Finding a module's resource variables."""

from __future__ import annotations

from collections.abc import Mapping

from litejit.graph import Graph, Module, Tensor
from litejit.ops.control import AssignVariable, ReadVariable, VarHandle

Variables = Mapping[VarHandle, Tensor]  # handles with equal options name one variable


def handles(graph: Graph) -> dict[Tensor | None, VarHandle]:
    return {tensor: node.op for node in graph.nodes if isinstance(node.op, VarHandle) for tensor in node.outputs}


def find_variables(module: Module) -> Variables:
    """A tensor for each variable, like the first value that the file assigns to it, or failing that reads from it."""
    assigned: dict[VarHandle, Tensor] = {}
    read: dict[VarHandle, Tensor] = {}
    for graph in module.graphs:
        named = handles(graph)
        for node in graph.nodes:
            if (handle := named.get(node.optional(0))) is None:
                continue
            if isinstance(node.op, AssignVariable) and (value := node.optional(1)):
                if value.constant or handle not in assigned:  # a constant's shape is never a mere placeholder
                    assigned[handle] = value
            elif isinstance(node.op, ReadVariable) and node.outputs:
                read.setdefault(handle, node.output)
    return {
        handle: Tensor(handle.path, like.dtype, like.shape, like.quantization, variable=True)
        for handle, like in (read | assigned).items()
    }
