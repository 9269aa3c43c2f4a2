"""Bringing resource variables to the plain form that `specialize` takes: named where they are used, of one shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litejit.graph import RESOURCE, STRING, Graph, Module, Node, Shape, Tensor, limits
from litejit.graph.frozen import frozen
from litejit.ops.base import Arrays, OnePass, blame
from litejit.ops.checks import require
from litejit.ops.control import AssignVariable, ControlFlow, ReadVariable, While
from litejit.ops.dtypes import FIXED_SIZE, STRINGS
from litejit.passes.variables import handles

_Makers = tuple[tuple[int, Node], ...]  # the position of each handle among a graph's inputs, and its maker


def name_handles_where_used(module: Module) -> Module:
    """A handle that is passed to an IF or a WHILE is made again inside a copy of its graphs instead."""
    if not any(x.dtype == RESOURCE for graph in module.graphs[1:] for x in graph.inputs):
        return module
    graphs = list(module.graphs)
    copies: dict[tuple[object, ...], int] = {}

    def copy(index: int, makers: _Makers, gives_back: bool) -> int:
        key = index, gives_back, *((position, maker.op) for position, maker in makers)
        if key not in copies:
            require(0 <= index < len(module.graphs), f"the model has no graph {index}")
            require(len(graphs) < limits.MAX_GRAPHS, "its graphs are called with too many different handles")
            graphs.append(_making_handles(module.graphs[index], makers, gives_back))
            copies[key] = len(graphs) - 1
        return copies[key]

    def converted(graph: Graph) -> Iterator[Node]:
        made: dict[Tensor, Node] = {}
        for node in graph.nodes:
            if not node.inputs and node.outputs and node.output.dtype == RESOURCE:
                made[node.output] = node
            arguments = node.op.arguments(node) if isinstance(node.op, ControlFlow) and None not in node.inputs else []
            if not (makers := tuple((at, made[x]) for at, x in enumerate(arguments) if x in made)):
                yield node
                continue
            loop = isinstance(node.op, While)
            with blame(node):
                indices = [copy(index, makers, loop and n == 1) for n, index in enumerate(node.op.subgraphs())]
            returned = {y: maker for at, maker in makers for y in node.outputs[at : at + loop]}
            made |= {y: replace(maker, outputs=(y,)) for y, maker in returned.items()}
            yield from map(made.__getitem__, returned)
            yield replace(
                node,
                op=type(node.op)(*indices),
                inputs=tuple(x for x in node.inputs if x not in made),
                outputs=tuple(y for y in node.outputs if y not in returned),
            )

    for index, graph in enumerate(graphs):  # which grows as copies are made
        is_replaced = index and any(x.dtype == RESOURCE for x in graph.inputs)
        graphs[index] = replace(graph, nodes=() if is_replaced else tuple(converted(graph)))
    return replace(module, graphs=tuple(graphs))


def _making_handles(graph: Graph, makers: _Makers, gives_back: bool) -> Graph:
    require(makers[-1][0] < len(graph.inputs), f"graph {graph.name!r} has too few inputs")
    made = {graph.inputs[position]: maker for position, maker in makers}
    kept = not gives_back or all(graph.outputs[at : at + 1] == graph.inputs[at : at + 1] for at, _ in makers)
    require(kept, "its body must give back the handles that it takes")
    return replace(
        graph,
        nodes=(*(replace(maker, outputs=(x,)) for x, maker in made.items()), *graph.nodes),
        inputs=tuple(x for x in graph.inputs if x not in made),
        outputs=tuple(y for y in graph.outputs if not gives_back or y not in made),
    )


@frozen
class Serialize(OnePass):
    """A tensor as one string: its rank and sizes as int64, then its bytes."""

    name = "SERIALIZE"
    types = FIXED_SIZE

    def shapes(self, node: Node) -> list[Shape]:
        return [()]

    def run(self, node: Node, arrays: Arrays, runner: object) -> list[np.ndarray]:
        (x,) = arrays
        return [np.array(np.array([x.ndim, *x.shape], np.int64).tobytes() + x.tobytes(), STRING)]


@frozen
class Deserialize(OnePass):
    """The inverse of `Serialize`. A variable that has never been written gives zeros of the file's shape."""

    name = "DESERIALIZE"
    types = STRINGS
    sizes_itself = True

    def shapes(self, node: Node) -> list[Shape]:
        return [node.output.shape]

    def run(self, node: Node, arrays: Arrays, runner: object) -> list[np.ndarray]:
        if not (content := arrays[0].item()):
            return [np.zeros(node.output.shape, node.output.dtype)]
        rank, *shape = np.frombuffer(content, np.int64, 1 + int(np.frombuffer(content, np.int64, 1)[0]))
        return [np.frombuffer(content, node.output.dtype, offset=8 * (1 + rank)).reshape(shape)]


def serialize_resizable_variables(module: Module) -> Module:
    """A variable whose shape may change holds its value as a single string, and each read of it cuts the plan.

    That is one which the file reads with an open dimension, or starts out empty, or gives constants of two shapes.
    """
    values: dict[object, list[tuple[Tensor, bool]]] = {}
    for graph in module.graphs:
        named = handles(graph)
        for node in graph.nodes:
            if (value := _value(node)) and node.inputs[0] in named:
                values.setdefault(named[node.inputs[0]], []).append((value, isinstance(node.op, ReadVariable)))
    resizable = {handle for handle, uses in values.items() if _may_change_shape(uses)}

    def converted(graph: Graph) -> Iterator[Node]:
        named = handles(graph)
        for node in graph.nodes:
            if not (value := _value(node)) or named.get(node.inputs[0]) not in resizable:
                yield node
            elif isinstance(node.op, ReadVariable):
                yield replace(node, outputs=(held := Tensor(value.name, STRING, ()),))
                yield Node(Deserialize(), (held,), (value,), node.index)
            else:
                yield Node(Serialize(), (value,), (held := Tensor(value.name, STRING, ()),), node.index)
                yield replace(node, inputs=(node.inputs[0], held))

    if not resizable:
        return module
    return replace(module, graphs=tuple(replace(graph, nodes=tuple(converted(graph))) for graph in module.graphs))


def _value(node: Node) -> Tensor | None:
    """What a well-formed node reads from a variable or writes to it."""
    if isinstance(node.op, ReadVariable) and len(node.inputs) == 1 == len(node.outputs):
        return node.output
    return node.inputs[1] if isinstance(node.op, AssignVariable) and len(node.inputs) == 2 else None


def _may_change_shape(uses: list[tuple[Tensor, bool]]) -> bool:
    constants = {value.shape for value, _ in uses if value.constant}
    is_open = any((-1 in (value.signature or ()) and read) or not value.size for value, read in uses)
    one_type = {value.dtype for value, _ in uses}
    return (is_open or len(constants) > 1) and len(one_type) == 1 and one_type <= set(FIXED_SIZE)
