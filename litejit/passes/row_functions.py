"""Elementwise nodes and quantized sums along the last axis, as in a quantized norm, become one node.

Each of them rounds, so unlike a float norm they have no simpler form. They are kept as they are, in any spelling.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from enum import Enum

from litejit import ops
from litejit.graph import Graph, Node, Tensor, is_scalar
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import QUANTIZED
from litejit.passes.activations import in_epilogues
from litejit.passes.matching import Fusion, before_reshapes, is_formula, is_reshape, sole_reader, substitute
from litejit.passes.nodes import Refusal, constant
from litejit.passes.strides import Irregular, require

_MOST_NODES, _MOST_INPUTS = 32, 6
_LEAST_ROW = 16  # values


class Varies(Enum):
    """Along what a tensor has a value of its own."""

    BY_ROW = 1  # a statistic
    BY_COLUMN = 2
    BY_BOTH = 3


@frozen(eq=False, kw_only=True)
class RowFunction(Fusion):
    """Each row of its output is a function of the same row of its inputs."""

    name = "ROW_FUNCTION"
    sources: tuple[tuple[Tensor, Varies], ...]  # each input, as `nodes` know it
    nodes: tuple[Node, ...]  # in running order, on matrices
    statistics: frozenset[Tensor]  # those of their results that vary by row alone


def find_row_functions(graph: Graph, refusal: Refusal) -> Graph:
    if not any(map(_is_row_sum, graph.nodes)):
        return graph
    taken, distances = in_epilogues(graph), dict[Tensor, int]()  # in nodes, from the nearest sum that each depends on
    for node in graph.nodes:
        if _is_row_sum(node):
            distances[node.output] = 0
        elif (is_formula(node) or is_reshape(node)) and (
            near := [distances[x] for x in node.operands if x in distances]
        ):
            distances[node.output] = min(near) + 1

    def find(graph: Graph, node: Node) -> list[Node] | None:
        if not is_formula(node) or distances.get(node.output, _MOST_NODES) >= _MOST_NODES:
            return None
        try:
            return [_Matcher(graph, node.output, distances, taken).node()]
        except Irregular:
            return None

    return substitute(graph, find, refusal)


def _is_row_sum(node: Node) -> bool:
    if not isinstance(node.op, ops.Sum) or node.operands != [x := node.input()] or x.variable or not x.shape:
        return False
    by_rows = len(x.shape) - 1 in node.op.axes(node) and node.output.size * x.shape[-1] == x.size
    return by_rows and x.dtype in QUANTIZED and x.shape[-1] >= _LEAST_ROW


class _Matcher:
    """Goes back from `y`. `derived` are the tensors that depend on a sum."""

    def __init__(self, graph: Graph, y: Tensor, derived: Container[Tensor], taken: Container[Node]) -> None:
        require(y.shape and y.shape[-1] >= _LEAST_ROW)
        self._graph, self._y, self._derived, self._taken = graph, y, derived, taken
        self._twins: dict[Tensor, tuple[Tensor, Varies]] = {}
        self._nodes: dict[Node, Node] = {}  # those of the graph, each with its form on the twins
        self._sources: list[Tensor] = []

    def node(self) -> Node:
        self._visit(self._y, Varies.BY_BOTH)
        statistics = frozenset(x for x, varies in self._twins.values() if varies is Varies.BY_ROW)
        require(statistics and len(self._sources) <= _MOST_INPUTS)
        require(all(self._readers(node.output) <= self._nodes.keys() for node in list(self._nodes)[:-1]))
        sources = tuple(map(self._twins.__getitem__, self._sources))
        op = RowFunction(sources=sources, nodes=tuple(self._nodes.values()), statistics=statistics)
        return Node(op, tuple(self._sources), (self._y,))

    def _visit(self, x: Tensor, varies: Varies, summed: bool = False) -> Tensor:
        """The matrix that stands for `x` among the nodes."""
        x, columns = before_reshapes(self._graph, x), self._y.shape[-1]
        if x in self._twins:
            require(self._twins[x][1] is varies)
            return self._twins[x][0]
        shape = (x.size, 1) if varies is Varies.BY_ROW else (x.size // columns, columns)
        twin, node = replace(x, shape=shape, data=None, index=-1, signature=None), self._graph.producers.get(x)
        self._twins[x] = twin, varies
        require(len(self._twins) <= _MOST_NODES + _MOST_INPUTS and not x.variable)
        inputs: tuple[Tensor | None, ...]
        if node and varies is Varies.BY_ROW and _is_row_sum(node):
            require(node.input().shape[-1] == columns)
            inputs = self._visit(node.input(), Varies.BY_BOTH, summed=True), constant(1)
        elif node and is_formula(node) and (varies is Varies.BY_ROW or self._takes_in(node, varies, summed)):
            inputs = tuple(self._operand(operand, varies) for operand in node.inputs)
        else:
            require(varies is not Varies.BY_ROW)
            self._sources.append(x)
            return twin
        self._nodes[node] = replace(node, inputs=inputs, outputs=(twin,))
        return twin

    def _operand(self, x: Tensor | None, result: Varies) -> Tensor | None:
        if x is None or is_scalar(x):
            return x
        columns, width = self._y.shape[-1], (x.shape or (1,))[-1]
        if result is Varies.BY_ROW or width == 1:
            require(x.size * columns == self._y.size)
            return self._visit(x, Varies.BY_ROW)
        require(width == columns and x.size in (columns, self._y.size))
        return self._visit(x, Varies.BY_BOTH if x.size == self._y.size else Varies.BY_COLUMN)

    def _takes_in(self, node: Node, varies: Varies, summed: bool) -> bool:
        """A result with several readers is computed for each, so it must be one node from a statistic, as x - mean."""
        y = node.output
        if varies is Varies.BY_COLUMN or y.shape[-1:] != self._y.shape[-1:]:
            return False
        if y is self._y or len(self._readers(y)) == 1:
            return y in self._derived or summed or node not in self._taken
        near = any(x in self._derived and x.size < y.size for x in node.operands)
        inner = all(reader and (is_formula(reader) or _is_row_sum(reader)) for reader in self._readers(y))
        return (
            near
            and inner
            and not any(x in self._derived and sole_reader(self._graph, x) for x in node.operands if x.size == y.size)
        )

    def _readers(self, x: Tensor) -> set[Node | None]:
        """Through reshapes. None stands for whatever reads the graph's outputs."""
        found: set[Node | None] = {None} if x in self._graph.outputs else set()
        for node in self._graph.consumers[x]:
            found |= self._readers(node.output) if is_reshape(node) else {node}
        return found
