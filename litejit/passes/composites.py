"""Replacing each STABLEHLO_COMPOSITE with the nodes of its decomposition."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Module, Node, Tensor, limits
from litejit.ops.base import blame
from litejit.ops.checks import check_same_type, require
from litejit.ops.dtypes import INT32
from litejit.ops.stablehlo.calls import Composite

MAX_NESTING = 32
# Decompositions that use each other twice over would double at each level. Inlining may add this much to a module's
# size (see `_size`), and this much more for each unit of the size that it has.
ALLOWANCE, GROWTH = 2**13, 64


def inline_composites(module: Module) -> Module:
    """The graphs keep their order, and the file's tensors their indices. New tensors follow those in each table."""
    if not any(map(_has_composites, module.graphs)):
        return module
    inliner = _Inliner(module)
    return replace(module, graphs=tuple(map(inliner.graph, range(len(module.graphs)))))


def _has_composites(graph: Graph) -> bool:
    return any(isinstance(node.op, Composite) for node in graph.nodes)


def _size(graph: Graph) -> int:
    """How many nodes and mentions of tensors it has."""
    nodes = sum(1 + len(node.inputs) + len(node.outputs) + len(node.intermediates) for node in graph.nodes)
    return nodes + len(graph.inputs) + len(graph.outputs)


class _Inliner:
    def __init__(self, module: Module) -> None:
        self.graphs = module.graphs
        self.done: dict[int, Graph] = {}
        self.open: list[int] = []
        self.limit = min(ALLOWANCE + GROWTH * sum(map(_size, module.graphs)), limits.MAX_TENSORS)
        self.added = 0

    def graph(self, index: int) -> Graph:
        require(0 <= index < len(self.graphs), f"the model has no graph {index}")
        require(index not in self.open, f"graph {index} is part of its own decomposition")
        require(len(self.open) <= MAX_NESTING, f"composites are nested more than {MAX_NESTING} deep")
        if index not in self.done:
            self.open.append(index)
            source = self.graphs[index]
            self.done[index] = self._inlined(source) if _has_composites(source) else source
            self.open.pop()
        return self.done[index]

    def _inlined(self, source: Graph) -> Graph:
        caller, nodes = _Caller(source), []
        for node in source.nodes:
            if not isinstance(node.op, Composite):
                nodes.append(node)
                continue
            with blame(node):
                body = self.graph(node.op.decomposition_subgraph_index)
                self.added += _size(body)
                require(self.added <= self.limit, f"composites expand past the limit of {self.limit:,} nodes and uses")
                made = caller.expand(node, body)
                nodes += [replace(inner, index=node.index, composites=(node, *inner.composites)) for inner in made]
        return replace(source, nodes=tuple(nodes), tensors=tuple(caller.table))


class _Caller:
    """The tensors of a graph that decompositions are copied into."""

    def __init__(self, graph: Graph) -> None:
        self.table = list(graph.tensors)
        self.shared: dict[Tensor, Tensor] = {}  # the decompositions' constants and variables, which all uses share

    def expand(self, composite: Node, body: Graph) -> Iterator[Node]:
        counts, expected = (len(composite.inputs), len(composite.outputs)), (len(body.inputs), len(body.outputs))
        require(counts == expected, f"it has {counts} inputs and outputs, but its decomposition has {expected}")
        renamed: dict[Tensor, Tensor] = {}

        def rename(tensor: Tensor) -> Tensor:
            known = self.shared if tensor.constant or tensor.variable else renamed
            if tensor not in renamed and tensor not in known:
                known[tensor] = self._append(tensor)
            return renamed.get(tensor) or known[tensor]

        for position, inner in enumerate(body.inputs):
            outer = composite.input(position)
            check_same_type(inner, outer)
            renamed[inner] = outer if _same_scales(inner, outer) else self._append(replace(inner, data=None))
            if renamed[inner] is not outer:
                yield from self._copy(outer, renamed[inner])
        for inner, outer in zip(body.outputs, composite.outputs, strict=True):
            check_same_type(inner, outer)
            if inner in body.producers and _same_scales(inner, outer):
                renamed.setdefault(inner, outer)
        for node in body.nodes:
            yield replace(
                node,
                inputs=tuple(tensor and rename(tensor) for tensor in node.inputs),
                outputs=tuple(map(rename, node.outputs)),
                intermediates=tuple(map(rename, node.intermediates)),
            )
        for inner, outer in zip(body.outputs, composite.outputs, strict=True):
            if rename(inner) is not outer:
                yield from self._copy(rename(inner), outer)

    def _copy(self, source: Tensor, destination: Tensor) -> list[Node]:
        """Nodes that hand over the stored values, whatever their shape and the two tensors' scales."""
        shape = self._append(Tensor(f"{source.name}/shape", INT32, (len(source.shape),)))
        return [Node(ops.ShapeOf(), (source,), (shape,)), Node(ops.Reshape(), (source, shape), (destination,))]

    def _append(self, tensor: Tensor) -> Tensor:
        self.table.append(replace(tensor, index=len(self.table)))
        return self.table[-1]


def _same_scales(first: Tensor, second: Tensor) -> bool:
    a, b = first.quantization, second.quantization
    if a is None or b is None:
        return a is b
    return a.axis == b.axis and np.array_equal(a.scales, b.scales) and np.array_equal(a.zero_points, b.zero_points)
