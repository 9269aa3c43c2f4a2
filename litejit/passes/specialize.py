"""From a file's graph to one with concrete shapes, folded constants and plain variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from litejit.graph import Graph, Module, Node, Shape, Tensor, initial_value, limits
from litejit.ops.base import blame, evaluate, with_shapes
from litejit.ops.checks import check_same_type, require
from litejit.ops.control import CallOnce, ControlFlow, Declaration, While, is_resource
from litejit.ops.creation import OfShape
from litejit.ops.custom import resolve
from litejit.ops.execution import run_graph
from litejit.passes.assignments import assign_written_variables
from litejit.passes.checks import check_calls, check_ends, check_known
from litejit.passes.composites import inline_composites
from litejit.passes.cutting import Deferred, final_outputs
from litejit.passes.dequantizing import dequantize_weights
from litejit.passes.indices import Producers, find_counters
from litejit.passes.loops import as_moving_slice, splice_updates
from litejit.passes.resources import name_handles_where_used, serialize_resizable_variables
from litejit.passes.stablehlo import lower_stablehlo
from litejit.passes.tables import freeze_tables
from litejit.passes.variables import Variables, add_counters, find_variables, handles

# Applied in order, once, before any shape is known.
MODULE_PASSES: tuple[Callable[[Module], Module], ...] = (
    inline_composites,
    lower_stablehlo,
    name_handles_where_used,
    serialize_resizable_variables,
    freeze_tables,
    add_counters,
    assign_written_variables,
    dequantize_weights,
)

# What folding may spend, and what each byte of the file's constants adds to that. A node that does not fit is left to
# run time, where it is compiled and its memory is reused.
FOLDING_BYTES, FOLDING_BYTES_GROWTH = 2**24, 16
FOLDING_WORK, FOLDING_WORK_GROWTH = 2**26, 256  # in the units of `Operator.work`
# The nodes of subgraphs that may be specialized, and how many more for each node of the file. Past that, a branch or a
# loop is planned when it runs: nested ones could otherwise take time that doubles with each level.
NESTED_NODES, NESTED_NODES_GROWTH = 2000, 4
# The same allowance, up to `MOST_INLINED`, bounds the nodes that one graph's `subgraphs` hold, counted at each use. An
# IF or a WHILE counts for more than one, since a back end's work grows with the number of jumps.
MOST_INLINED, JUMP_WEIGHT = 20_000, 20


@dataclass
class _Shared:
    """What every specialization of one module has in common."""

    graphs: tuple[Graph, ...]  # after `MODULE_PASSES`
    variables: Variables
    spliced: dict[int, Graph] = field(default_factory=dict)  # the graphs after `splice_updates`, once they are needed
    folded: dict[Node, tuple[Tensor, ...]] = field(default_factory=dict)  # those that no shape bears on


class _Input(NamedTuple):
    """What is known of an input of a graph."""

    shape: Shape
    constant: Tensor | None = None  # which it always equals
    values: range | None = None  # which it keeps to


_SHARED: WeakKeyDictionary[Module, _Shared] = WeakKeyDictionary()


def specialize(
    module: Module,
    graph: int | Graph = 0,
    input_shapes: Sequence[Shape] | None = None,
    outputs: Sequence[int] | None = None,
) -> Graph:
    """One graph of the module, or the rest after a cut, validated, for inputs of the given shapes or else the file's.

    `outputs` are the indices of tensors to give in place of the graph's outputs. Tensors keep their `index`. Constants
    and variables also keep their identity from call to call, and a resource variable is one tensor in all graphs, with
    the value that CALL_ONCE gives it as its `data`.
    """
    if module not in _SHARED:
        prepared = reduce(lambda so_far, apply: apply(so_far), MODULE_PASSES, module)
        check_known(prepared)
        check_calls(prepared)
        _SHARED.setdefault(module, _Shared(prepared.graphs, _initialized_variables(prepared)))
    specializer = _Specializer(_SHARED[module])
    source = graph if isinstance(graph, Graph) else specializer.source(graph)
    if outputs is not None:
        whole = source if isinstance(graph, Graph) else specializer.shared.graphs[graph]  # a splice drops tensors
        source = splice_updates(replace(whole, outputs=tuple(whole.tensors[index] for index in outputs)))
    check_ends(source)
    shapes = [x.shape for x in source.inputs] if input_shapes is None else input_shapes
    return specializer.graph(source, [_Input(shape) for shape in shapes])


def _initialized_variables(module: Module) -> Variables:
    variables = find_variables(module)
    specializer = _Specializer(_Shared(module.graphs, variables))
    calls = {node.op: node for graph in module.graphs for node in graph.nodes if isinstance(node.op, CallOnce)}
    state: dict[Tensor, np.ndarray] = {}
    for op, node in calls.items():
        with blame(node):
            graph = specializer.graph(specializer.source(op.init_subgraph_index), [])
            require(graph.cut is None, "the shapes in its graph depend on values")
            work = sum(inner.op.work(inner) for inner in graph.nodes)
            require(specializer.spend(work, 0), f"its graph takes {work:,} operations, which passes the limit")
            used = tuple(tensor for tensor in graph.consumers if tensor.variable)
            state = {tensor: initial_value(tensor) for tensor in used if tensor not in state} | state
            run_graph(replace(graph, inputs=used), [state[tensor] for tensor in used])
    return {
        handle: _with_data(tensor, state[tensor]) if tensor in state else tensor for handle, tensor in variables.items()
    }


def _with_data(tensor: Tensor, data: np.ndarray) -> Tensor:
    data.flags.writeable = False
    return replace(tensor, data=data)


class _Specializer:
    """One call of `specialize`, with the subgraphs that it reaches."""

    def __init__(self, shared: _Shared) -> None:
        self.shared = shared
        self.subgraphs: dict[tuple[int, tuple[_Input, ...]], Graph] = {}
        self.sizes: dict[Graph, int] = {}  # of each, with all its `subgraphs` inlined
        self.from_shapes: set[Tensor] = set()  # constants that hold only for these inputs
        self.constants: set[Tensor] = set()  # those of the file that have added to the allowances
        self.bytes_left, self.work_left = FOLDING_BYTES, FOLDING_WORK
        self.nodes_left = NESTED_NODES + NESTED_NODES_GROWTH * sum(len(graph.nodes) for graph in shared.graphs)
        self.most_inlined = min(self.nodes_left, MOST_INLINED)

    def source(self, index: int) -> Graph:
        require(0 <= index < len(self.shared.graphs), f"the model has no graph {index}")
        spliced = self.shared.spliced
        return spliced.get(index) or spliced.setdefault(index, splice_updates(self.shared.graphs[index]))

    def spend(self, work: int, size: int) -> bool:
        if affordable := work <= self.work_left and size <= self.bytes_left:
            self.work_left, self.bytes_left = self.work_left - work, self.bytes_left - size
        return affordable

    def graph(self, source: Graph, inputs: Sequence[_Input]) -> Graph:
        require(len(inputs) == len(source.inputs), f"the graph has {len(source.inputs)} inputs, not {len(inputs)}")
        variables = self.shared.variables
        known = {tensor: variables[handle] for tensor, handle in handles(source).items() if handle in variables}
        ranges = {}
        for tensor, (shape, constant, values) in zip(source.inputs, inputs, strict=True):
            limits.check_shape(shape, tensor.dtype, f"tensor {tensor.name!r}")
            data = constant.data if constant and constant.dtype == tensor.dtype else None
            known[tensor] = replace(tensor, shape=tuple(map(int, shape)), data=data, variable=False)
            if data is not None:
                self.from_shapes.add(known[tensor])
            if values:
                ranges[known[tensor]] = values
        nodes, trace, deferred, producers = [], [], Deferred(), dict[Tensor, Node]()
        for node in source.nodes:
            if isinstance(node.op, Declaration):
                node.op.infer(node)
                continue
            with blame(node):
                operands = tuple(tensor and self._lookup(tensor, known) for tensor in node.inputs)
            bound = replace(node, op=resolve(node.op), inputs=operands)
            if deferred.holds_up(bound):
                results = deferred.add(bound, sizing=False)
            elif (sized := self._infer(bound, producers, ranges)) is None:
                results = deferred.add(bound, sizing=True)
            elif (folded := self._fold(node, sized)) is None:
                nodes.append(sized)
                trace.append(sized)
                results = sized.outputs
                producers.update(dict.fromkeys(results, sized))
            else:
                results = folded
                trace += [replace(sized, outputs=folded)] if folded[0] in self.from_shapes else []
            known.update(zip(node.outputs, results, strict=True))
        table = (known.get(tensor, tensor) for tensor in source.tensors)
        inlined = self._bound_inlining(nodes)
        graph = Graph(
            tuple(nodes),
            tuple(known[tensor] for tensor in source.inputs),
            tuple(self._lookup(tensor, known) for tensor in source.outputs),
            tuple(old if is_resource(new) else new for old, new in zip(source.tensors, table, strict=True)),
            source.name,
            trace=tuple(trace),
        )
        graph = deferred.attach(graph, variables.values())
        self.sizes[graph] = len(nodes) + len(graph.inputs) + inlined
        return graph

    def _bound_inlining(self, nodes: list[Node]) -> int:
        """Take away the `subgraphs` that pass the allowance, and give the size of the others."""
        total = 0
        for position, node in enumerate(nodes):
            if node.subgraphs:
                size = JUMP_WEIGHT + sum(self.sizes[graph] for graph in node.subgraphs)
                if total + size <= self.most_inlined:
                    total += size
                else:
                    nodes[position] = replace(node, subgraphs=())
        return total

    def _lookup(self, tensor: Tensor, known: dict[Tensor | None, Tensor]) -> Tensor:
        if tensor not in known:
            if not tensor.size and tensor.data is None:  # a file cannot tell an empty constant from none
                known[tensor] = _with_data(tensor, np.empty(tensor.shape, tensor.dtype))
            else:
                require(tensor.constant or tensor.variable, f"tensor {tensor.name!r} is read before it is written")
                known[tensor] = tensor
            if tensor.constant and tensor not in self.constants:
                self.constants.add(tensor)
                self.bytes_left += FOLDING_BYTES_GROWTH * tensor.nbytes
                self.work_left += FOLDING_WORK_GROWTH * tensor.nbytes
        return known[tensor]

    def _infer(self, node: Node, producers: Producers, ranges: Mapping[Tensor, range]) -> Node | None:
        """The node with new outputs of the right shapes, or None if those depend on values."""
        shapes = node.op.infer(node)
        if isinstance(node.op, ControlFlow):
            with blame(node):
                return self._enter(node)
        if node.op.late(node):
            return as_moving_slice(node, producers, ranges)
        return None if node.op.sizes_itself else with_shapes(node, shapes)

    def _enter(self, node: Node[ControlFlow]) -> Node | None:
        """Specialize a node's subgraphs, which decide its output shapes and the variables that it depends on."""
        require(not any(map(is_resource, node.inputs)), "variables cannot be passed to a subgraph")
        arguments = node.op.arguments(node)
        first, second = map(self._subgraph, node.op.subgraphs(), self._inner_inputs(node))
        if first is None or second is None:
            return None
        results = node.op.results(node, *(replace(graph, outputs=final_outputs(graph)) for graph in (first, second)))
        for ours, theirs in (
            (arguments, first.inputs),
            (arguments, second.inputs),
            *((node.outputs, y) for y in results),
        ):
            require(len(ours) == len(theirs), f"it has {len(ours)} outputs, not {len(theirs)}")
            for pair in zip(ours, theirs, strict=True):
                check_same_type(*pair)
        shapes, other_shapes = ([tensor.shape for tensor in tensors] for tensors in results)
        if first.cut or second.cut or shapes != other_shapes:
            return None
        used = dict.fromkeys(tensor for graph in (first, second) for tensor in graph.consumers if is_resource(tensor))
        return with_shapes(replace(node, inputs=(*node.inputs, *used), subgraphs=(first, second)), shapes)

    def _inner_inputs(self, node: Node[ControlFlow]) -> tuple[tuple[_Input, ...], tuple[_Input, ...]]:
        """Those of each of its graphs. A constant that a graph always gets unchanged is a constant in there too."""
        first, second = map(self.source, node.op.subgraphs())
        invariants = node.op.invariants(node, first, second)
        ranges = find_counters(cast("Node[While]", node), first, second).ranges if isinstance(node.op, While) else {}
        arguments = enumerate(node.op.arguments(node))
        inputs = tuple(_Input(x.shape, x if x.constant and at in invariants else None) for at, x in arguments)
        return inputs, tuple(x._replace(values=ranges.get(at)) for at, x in enumerate(inputs))

    def _subgraph(self, index: int, inputs: tuple[_Input, ...]) -> Graph | None:
        if (index, inputs) not in self.subgraphs:
            self.nodes_left -= len(self.source(index).nodes)
            if self.nodes_left < 0:
                return None
            try:
                self.subgraphs[index, inputs] = self.graph(self.source(index), inputs)
            except ValueError:
                if not any(x.constant for x in inputs):
                    raise
                # The condition may be there to keep the graph from running on just these constants.
                return self._subgraph(index, tuple(x._replace(constant=None) for x in inputs))
        return self.subgraphs[index, inputs]

    def _fold(self, original: Node, node: Node) -> tuple[Tensor, ...] | None:
        """The node's outputs as constants, if they can be computed now."""
        of_shape = isinstance(node.op, OfShape)
        if not node.op.pure or (node.operands and not of_shape):
            return None
        if not self.spend(node.op.work(node), sum(tensor.nbytes for tensor in node.outputs)):
            return None
        if original in self.shared.folded:
            return self.shared.folded[original]
        arrays = evaluate(node, [tensor and tensor.data for tensor in node.inputs])
        outputs = tuple(map(_with_data, node.outputs, arrays))
        if of_shape or not self.from_shapes.isdisjoint(node.inputs):
            self.from_shapes.update(outputs)
            return outputs
        return self.shared.folded.setdefault(original, outputs)
