"""From a file's graph to one with concrete shapes, folded constants and plain variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np

from litejit.graph import Graph, Module, Node, Shape, Tensor, limits
from litejit.ops.base import Unknown, blame, evaluate
from litejit.ops.checks import check_same_type, require
from litejit.ops.control import CallOnce, ControlFlow, Declaration, is_resource
from litejit.ops.creation import OfShape
from litejit.ops.custom import resolve
from litejit.ops.execution import State, run_graph
from litejit.passes.variables import Variables, find_variables, handles

MODULE_PASSES: tuple[Callable[[Module], Module], ...] = ()  # applied in order, once, before any shape is known

MAX_NESTING = 32
# Folding may make this many bytes, and this many more for each byte of the file's constants. Past that a node is left
# to run time, where its memory is planned and reused.
FOLDING_ALLOWANCE, FOLDING_GROWTH = 2**24, 16


@dataclass
class _Shared:
    """What every specialization of one module has in common."""

    graphs: tuple[Graph, ...]  # after `MODULE_PASSES`
    variables: Variables
    folded: dict[Node, tuple[Tensor, ...]] = field(default_factory=dict)  # those that no shape bears on


_SHARED: WeakKeyDictionary[Module, _Shared] = WeakKeyDictionary()


def specialize(module: Module, graph_index: int = 0, input_shapes: Sequence[Shape] | None = None) -> Graph:
    """One graph of the module, validated, for inputs of the given shapes or else the file's.

    Its tensors keep their `index`. Constants and variables also keep their identity from call to call, and a resource
    variable is one tensor in all graphs, with the value that CALL_ONCE gives it as its `data`.
    """
    if module not in _SHARED:
        prepared = reduce(lambda so_far, apply: apply(so_far), MODULE_PASSES, module)
        _check_known(prepared)
        _SHARED.setdefault(module, _Shared(prepared.graphs, _initialized_variables(prepared)))
    return _Specializer(_SHARED[module]).graph(graph_index, input_shapes)


def _check_known(module: Module) -> None:
    used = (resolve(node.op) for graph in module.graphs for node in graph.nodes)
    missing = sorted({op.name for op in used if type(op) is Unknown})
    if missing:
        raise ValueError(
            f"the model uses operators that litejit does not have: {', '.join(missing)}. "
            "An operator can be supplied as a Python function with litejit.register_operator"
        )


def _initialized_variables(module: Module) -> Variables:
    variables = find_variables(module)
    specializer = _Specializer(_Shared(module.graphs, variables))
    calls = {node.op: node for graph in module.graphs for node in graph.nodes if isinstance(node.op, CallOnce)}
    state: State = {}
    for op, node in calls.items():
        with blame(node):
            run_graph(specializer.graph(op.init_subgraph_index, []), [], state)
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
        self.done: dict[tuple[int, tuple[Shape, ...]], Graph] = {}
        self.open: list[int] = []
        self.from_shapes: set[Tensor] = set()  # constants that hold only for these input shapes
        self.constants: set[Tensor] = set()  # those of the file that have added to the allowance
        self.allowance = FOLDING_ALLOWANCE

    def graph(self, index: int, input_shapes: Sequence[Shape] | None) -> Graph:
        require(0 <= index < len(self.shared.graphs), f"the model has no graph {index}")
        require(index not in self.open, f"graph {index} calls itself")
        require(len(self.open) < MAX_NESTING, f"control flow is nested more than {MAX_NESTING} deep")
        source = self.shared.graphs[index]
        given = [tensor.shape for tensor in source.inputs] if input_shapes is None else input_shapes
        shapes = tuple(tuple(map(int, shape)) for shape in given)
        require(len(shapes) == len(source.inputs), f"graph {index} has {len(source.inputs)} inputs, not {len(shapes)}")
        if (index, shapes) not in self.done:
            self.open.append(index)
            self.done[index, shapes] = self._graph(source, shapes)
            self.open.pop()
        return self.done[index, shapes]

    def _graph(self, source: Graph, shapes: Sequence[Shape]) -> Graph:
        variables = self.shared.variables
        known = {tensor: variables[handle] for tensor, handle in handles(source).items() if handle in variables}
        for tensor, shape in zip(source.inputs, shapes, strict=True):
            limits.check_shape(shape, tensor.dtype, f"tensor {tensor.name!r}")
            known[tensor] = replace(tensor, shape=shape, data=None, variable=False)
        nodes = []
        for node in source.nodes:
            if isinstance(node.op, Declaration):
                node.op.infer(node)
                continue
            with blame(node):
                inputs = tuple(tensor and self._lookup(tensor, known) for tensor in node.inputs)
            bound = self._infer(replace(node, op=resolve(node.op), inputs=inputs))
            folded = self._fold(node, bound)
            if folded is None:
                nodes.append(bound)
            known.update(zip(node.outputs, folded or bound.outputs, strict=True))
        table = (known.get(tensor, tensor) for tensor in source.tensors)
        return Graph(
            tuple(nodes),
            tuple(known[tensor] for tensor in source.inputs),
            tuple(self._lookup(tensor, known) for tensor in source.outputs),
            tuple(old if is_resource(new) else new for old, new in zip(source.tensors, table, strict=True)),
            source.name,
        )

    def _lookup(self, tensor: Tensor, known: dict[Tensor | None, Tensor]) -> Tensor:
        if tensor not in known:
            if not tensor.size and tensor.data is None:  # a file cannot tell an empty constant from none
                known[tensor] = _with_data(tensor, np.empty(tensor.shape, tensor.dtype))
            else:
                require(tensor.constant or tensor.variable, f"tensor {tensor.name!r} is read before it is written")
                known[tensor] = tensor
            if tensor.constant and tensor not in self.constants:
                self.constants.add(tensor)
                self.allowance += FOLDING_GROWTH * tensor.nbytes
        return known[tensor]

    def _infer(self, node: Node) -> Node:
        """The node with new outputs of the right shapes."""
        shapes = node.op.infer(node)
        if isinstance(node.op, ControlFlow):
            with blame(node):
                node, shapes = self._enter(node)
        pairs = zip(node.outputs, shapes, strict=True)
        return replace(node, outputs=tuple(replace(y, shape=shape, data=None, variable=False) for y, shape in pairs))

    def _enter(self, node: Node[ControlFlow]) -> tuple[Node, list[Shape]]:
        """Specialize a node's subgraphs, which decide its output shapes and the variables that it depends on."""
        require(not any(map(is_resource, node.inputs)), "variables cannot be passed to a subgraph")
        arguments = node.op.arguments(node)
        graphs = [self.graph(index, [tensor.shape for tensor in arguments]) for index in node.op.subgraphs()]
        results = node.op.results(node, *graphs)
        require(len(results) == len(node.outputs), f"it has {len(node.outputs)} outputs, not {len(results)}")
        for ours, theirs in (arguments, graphs[0].inputs), (arguments, graphs[1].inputs), (node.outputs, results):
            for pair in zip(ours, theirs, strict=True):
                check_same_type(*pair)
        used = dict.fromkeys(tensor for graph in graphs for tensor in graph.consumers if is_resource(tensor))
        return replace(node, inputs=(*node.inputs, *used), subgraphs=tuple(graphs)), [
            tensor.shape for tensor in results
        ]

    def _fold(self, original: Node, node: Node) -> tuple[Tensor, ...] | None:
        """The node's outputs as constants, if they can be computed now."""
        of_shape = isinstance(node.op, OfShape)
        cost = sum(tensor.nbytes for tensor in node.outputs)
        if not node.op.pure or (node.operands and not of_shape) or cost > self.allowance:
            return None
        self.allowance -= cost
        if original in self.shared.folded:
            return self.shared.folded[original]
        arrays = evaluate(node, [tensor and tensor.data for tensor in node.inputs])
        outputs = tuple(map(_with_data, node.outputs, arrays))
        if of_shape or not self.from_shapes.isdisjoint(node.inputs):
            self.from_shapes.update(outputs)
            return outputs
        return self.shared.folded.setdefault(original, outputs)
