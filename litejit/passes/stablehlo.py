"""Rewriting StableHLO's operators as TFLite's own, which the back ends compile, and reading their small graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Graph, Module, Node, Tensor, limits
from litejit.ops.base import blame
from litejit.ops.checks import check_type, require
from litejit.ops.dtypes import BOOL, FLOAT32, INT32
from litejit.ops.stablehlo import elementwise
from litejit.ops.stablehlo.calls import Case
from litejit.ops.stablehlo.combining import Combiner
from litejit.ops.stablehlo.indexing import BoundScatter, Scatter
from litejit.ops.stablehlo.padding import Pad, Spread
from litejit.ops.stablehlo.windows import BoundReduceWindow, StablehloReduceWindow, Sweep
from litejit.ops.windows import MAX_SPAN
from litejit.passes.nodes import constant

MAX_BRANCHES = 20  # of a STABLEHLO_CASE, as in LiteRT

# What a graph of one node does to its two inputs.
_COMBINERS: dict[type, Combiner] = {
    **dict.fromkeys((elementwise.Add, ops.Add), Combiner.ADD),
    **dict.fromkeys((elementwise.Multiply, ops.Mul), Combiner.MUL),
    **dict.fromkeys((elementwise.Minimum, ops.Minimum), Combiner.MINIMUM),
    **dict.fromkeys((elementwise.Maximum, ops.Maximum), Combiner.MAXIMUM),
    **dict.fromkeys((elementwise.And, ops.LogicalAnd), Combiner.ALL),
    ops.LogicalOr: Combiner.ANY,
}


def lower_stablehlo(module: Module) -> Module:
    """The graphs keep their order, and any new ones follow them. A module with nothing to change is returned as is."""
    lowering = _Lowering(module.graphs)
    graphs = [lowering.graph(graph) for graph in module.graphs]
    graphs += [make(graphs) for make in lowering.added]
    return module if tuple(graphs) == module.graphs else replace(module, graphs=tuple(graphs))


class _Lowering:
    def __init__(self, graphs: Sequence[Graph]) -> None:
        self.graphs = graphs
        self.added: list[Callable[[Sequence[Graph]], Graph]] = []  # each makes a graph, given the lowered ones
        self.branches: dict[int, int] = {}

    def graph(self, graph: Graph) -> Graph:
        nodes: list[Node] = []
        for node in graph.nodes:
            with blame(node):
                nodes += self._lower(node)
        return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))

    def _lower(self, node: Node) -> list[Node]:
        match op := node.op:
            case elementwise.Pairwise() if _unscaled(node):
                return [replace(node, op=op.equivalents.get(node.input().dtype, op))]
            case Pad() if len(node.inputs) == 2 and _unscaled(node):
                return _pad(node, op.axes(node), node.outputs) or [node]
            case Scatter():
                index = op.update_computation_subgraph_index
                computation = self._combiner(index) if self._called(index).nodes else None
                return [replace(node, op=BoundScatter(**vars(op), computation=computation))]
            case StablehloReduceWindow():
                bound = replace(node, op=BoundReduceWindow(**vars(op), body=self._combiner(op.body_subgraph_index)))
                return _max_pool(bound) or [bound]
            case Case():
                require(0 < len(op.branch_subgraph_indices) <= MAX_BRANCHES, f"it needs 1 to {MAX_BRANCHES} branches")
                check_type(node.input(), [INT32])
                return self._choose(node, [self._branch(index) for index in op.branch_subgraph_indices], 0)
        return [node]

    def _called(self, index: int) -> Graph:
        require(0 <= index < len(self.graphs), f"the model has no graph {index}")
        return self.graphs[index]

    def _combiner(self, index: int) -> Combiner:
        kinds = [type(node.op) for node in self._called(index).nodes]
        require(
            len(kinds) == 1 and kinds[0] in _COMBINERS,
            f"graph {index} must be one addition, multiplication, minimum, maximum, and, or or",
        )
        return _COMBINERS[kinds[0]]

    def _add(self, make: Callable[[Sequence[Graph]], Graph]) -> int:
        self.added.append(make)
        count = len(self.graphs) + len(self.added)
        require(count <= limits.MAX_GRAPHS, f"its branches pass the limit of {limits.MAX_GRAPHS:,} graphs")
        return count - 1

    def _branch(self, index: int) -> int:
        """A branch that also takes the index, since IF gives both of its graphs the same inputs."""
        if index not in self.branches:
            inputs = (Tensor("index", INT32, ()), *self._called(index).inputs)
            self.branches[index] = self._add(lambda lowered: replace(lowered[index], inputs=inputs))
        return self.branches[index]

    def _choose(self, case: Node, branches: Sequence[int], first: int) -> list[Node]:
        """If the index is `first`, that branch; otherwise the same for the next, and so on to the last."""
        otherwise = branches[-1]
        if first + 2 < len(branches):
            inputs, outputs = (
                tuple(Tensor(x.name, x.dtype, x.shape, x.quantization) for x in tensors)
                for tensors in (map(case.input, range(len(case.inputs))), case.outputs)
            )
            nodes = self._choose(replace(case, inputs=inputs, outputs=outputs), branches, first + 1)
            otherwise = self._add(lambda _: Graph(tuple(nodes), inputs, outputs))
        chosen = Tensor(f"is branch {first}", BOOL, case.input().shape)
        return [
            replace(case, op=ops.Equal(), inputs=(case.input(), constant(first)), outputs=(chosen,)),
            replace(case, op=ops.If(branches[first], otherwise), inputs=(chosen, *case.inputs)),
        ]


def _unscaled(node: Node) -> bool:
    """Whether TFLite's operators take its values as they are stored."""
    tensors = (*map(node.input, range(len(node.inputs))), *node.outputs)
    return all(x.dtype == node.input().dtype and not x.quantization for x in tensors)


def _pad(node: Node, axes: Sequence[Spread], outputs: tuple[Tensor, ...]) -> list[Node]:
    """A PADV2 of input 0 with input 1, if that is all that the axes ask for."""
    plain = all(axis.step == 1 and 0 <= min(axis[:2]) <= max(axis[:2]) <= MAX_SPAN for axis in axes)
    if not plain or not axes or node.input().dtype not in (FLOAT32, INT32):
        return []
    inputs = node.input(0), constant([axis[:2] for axis in axes]), node.input(1)
    return [replace(node, op=ops.PadV2(), inputs=inputs, outputs=outputs)]


def _max_pool(node: Node) -> list[Node]:
    """The MAX_POOL_2D that JAX writes as a maximum over NHWC windows, starting from minus infinity."""
    x, initial, sweeps = node.input(0), node.input(1), node.op.sweeps(node)
    if node.op.body != Combiner.MAXIMUM or x.dtype != FLOAT32 or len(node.inputs) != 2 or not _unscaled(node):
        return []
    if not initial.constant or initial.value.ravel().tolist() != [-np.inf] or sweeps[::3] != [Sweep()] * 2:
        return []
    if len(sweeps) != 4 or any(sweep.dilation != 1 for sweep in sweeps):
        return []
    rows, columns = sweeps[1:3]
    pool = ops.MaxPool2D(ops.Padding.VALID, rows.stride, columns.stride, rows.taps, columns.taps)
    if rows.spread == columns.spread == Spread():
        return [replace(node, op=pool, inputs=(x,))]
    padded = (Tensor(f"{x.name}/padded", FLOAT32, node.op.padded_shape(node)),)
    padding = _pad(node, [sweep.spread for sweep in sweeps], padded)
    return padding and [*padding, replace(node, op=pool, inputs=padded)]
