"""What must hold of a whole module or graph, beyond what each node checks of itself."""

from __future__ import annotations

from functools import cache

from litejit.graph import RESOURCE, Graph, Module, Tensor
from litejit.graph.limits import check_arena
from litejit.ops.base import Unknown, blame
from litejit.ops.checks import require
from litejit.ops.control import ControlFlow
from litejit.ops.custom import resolve

MAX_NESTING = 32


def check_known(module: Module) -> None:
    used = (resolve(node.op) for graph in module.graphs for node in graph.nodes)
    missing = sorted({op.name for op in used if type(op) is Unknown})
    if missing:
        raise ValueError(
            f"the model uses operators that litejit does not have: {', '.join(missing)}. "
            "An operator can be supplied as a Python function with litejit.register_operator"
        )


def check_calls(module: Module) -> None:
    """Each IF and WHILE names graphs that exist, and none leads back to itself or too deep."""
    path: list[int] = []

    @cache
    def depth(index: int) -> int:
        require(0 <= index < len(module.graphs), f"the model has no graph {index}")
        require(index not in path, f"graph {index} calls itself")
        path.append(index)
        deepest = 0
        for node in module.graphs[index].nodes:
            if isinstance(node.op, ControlFlow):
                with blame(node):
                    if len(path) < MAX_NESTING:
                        deepest = max(deepest, *map(depth, node.op.subgraphs()))
                    require(
                        len(path) + max(deepest, 1) <= MAX_NESTING,
                        f"control flow is nested more than {MAX_NESTING} deep",
                    )
        path.pop()
        return 1 + deepest

    for index in range(len(module.graphs)):
        depth(index)


def check_ends(graph: Graph) -> None:
    for tensor in graph.inputs + graph.outputs:
        if tensor.dtype == RESOURCE:
            raise ValueError(f"tensor {tensor.index} ({tensor.name!r}) is a variable's handle, which no array can hold")


def check_memory(graph: Graph) -> None:
    """The tensors of a specialized graph that are alive at one time must fit in an arena."""
    last_use: dict[Tensor, int] = {}
    for position, node in enumerate(graph.nodes):
        last_use.update(dict.fromkeys((*node.operands, *node.outputs), position))
    lasting = {*graph.inputs, *graph.outputs, *(tensor for tensor in last_use if tensor.variable)}
    peak = alive = sum(tensor.nbytes for tensor in lasting)
    for position, node in enumerate(graph.nodes):
        alive += sum(tensor.nbytes for tensor in node.outputs if tensor not in lasting)
        peak = max(peak, alive)
        passing = {*node.operands, *node.outputs} - lasting
        alive -= sum(tensor.nbytes for tensor in passing if last_use[tensor] == position)
    check_arena(peak)
