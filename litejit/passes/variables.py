"""Finding a module's resource variables, and adding those that random operators count in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from litejit.graph import Graph, Module, Node, Tensor
from litejit.ops.control import AssignVariable, ReadVariable, VarHandle
from litejit.ops.dtypes import INT64
from litejit.ops.sampling import Sampling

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


def add_counters(module: Module) -> Module:
    """Give each seeded random node a variable of its own, in which it keeps its place in its stream."""

    def lacks_counter(node: Node) -> bool:
        return isinstance(node.op, Sampling) and node.op.seeded and len(node.inputs) == node.op.arity[0]

    def counted(node: Node) -> Node:
        return replace(node, inputs=(*node.inputs, Tensor(f"counter of {node}", INT64, (1,), variable=True)))

    def convert(graph: Graph) -> Graph:
        if not any(map(lacks_counter, graph.nodes)):
            return graph
        return replace(graph, nodes=tuple(counted(node) if lacks_counter(node) else node for node in graph.nodes))

    return replace(module, graphs=tuple(map(convert, module.graphs)))
