"""The engine under `Model` and `Interpreter`: it finds or makes the plan for each set of input shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from litejit.codegen import isa
from litejit.delegate.cpu import pool
from litejit.graph import Graph, Shape
from litejit.graph.sizes import first_long_axis
from litejit.runtime import cache
from litejit.runtime.locks import PLANNING
from litejit.runtime.options import Options
from litejit.runtime.plan import Plan, Reference, Request, Target
from litejit.runtime.source import Source
from litejit.runtime.stored import from_entry, to_entry

if TYPE_CHECKING:
    from litejit.runtime.sliding import Sliding

# A program meets the shapes that it lives on first. Later ones are passing: not worth a file each, nor a plan
# where others can serve.
_LASTING_PLANS = 4


class Engine:
    """One model with one set of options. It holds no buffers and no state, so threads may share it."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source = source
        self.options = options
        self.target = _target(options)
        self._first = self._find(Request())
        # This parses the file, unless it has a plan and so is known to be sound. Plans that call the user's functions
        # hold only until others are registered, so they are neither shared nor stored.
        if self._first is None and source.has_custom_operators:
            self.source = source.private()

    def declared(self, graph: int = 0) -> Graph:
        """A graph's inputs and outputs as the file has them."""
        return self._first.declared if self._first and graph == 0 else self.source.module.graphs[graph]

    def stateful(self, graph: int) -> bool:
        if graph == 0 and self._first and self._first.self_contained:
            return any(tensor.variable for tensor in self._first.tensors)
        return self.source.has_variables

    def plan(self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None = None) -> tuple[Plan, int]:
        """The plan for inputs of these shapes, and how many times it must run to cover their rows."""
        request, rows = self.request(graph, tuple(shapes), outputs)
        plan = self.source.plans.get((self.target, request))
        if plan is None:
            with PLANNING:
                plan = self._find(request) or self._make(request)
        if self.options.strict:
            _refuse_reference(plan)
        return plan, rows

    def request(self, graph: int, shapes: tuple[Shape, ...], outputs: tuple[int, ...] | None) -> tuple[Request, int]:
        declared = tuple(tensor.shape for tensor in self.declared(graph).inputs)
        if shapes == declared:
            return Request(graph, None, outputs), 1
        whole, rows = Request(graph, shapes, outputs), _rows(declared, shapes)
        if rows == 1:
            return whole, 1

        from litejit.runtime.batching import Batching, choose_batching

        row_shapes = tuple((1, *shape[1:]) for shape in shapes)
        row = Request(graph, None if row_shapes == declared else row_shapes)
        batching = self.source.batching.get(row)
        if batching is None:
            with PLANNING:
                batching = self.source.batching.put(row, choose_batching(self.source.module, row, self.stateful(graph)))
        if batching is Batching.AS_WRITTEN or (batching is Batching.WHOLE and rows):
            return whole, 1
        if batching is Batching.WIDEN and rows:
            return row._replace(outputs=outputs, batch=rows), 1
        return row._replace(outputs=outputs), rows

    def sliding(self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None) -> Sliding | None:
        """For a passing length of a 1-D model, how to cut the input into pieces."""
        if self.target is None or self.source.plans_met < _LASTING_PLANS or len(shapes) != 1:
            return None
        (shape,), declared = shapes, self.declared(graph)
        axis = _resized_length(declared.inputs[0].shape, shape)
        if axis is None or self.source.plans.get((self.target, Request(graph, (shape,), outputs))):
            return None

        from litejit.runtime.sliding import find_sliding

        found = self.source.sliding.get((graph, axis))
        if found is None:
            with PLANNING:
                found = find_sliding(self.source.module, graph, shape, axis)
            if found is None:
                return None
            self.source.sliding.put((graph, axis), found)
        wanted = [tensor.index for tensor in declared.outputs] if outputs is None else outputs
        if all(index in found.timelines for index in wanted):
            return replace(found, head=None) if found.timelines else None
        return found if found.head and outputs is None and not self.options.strict else None

    def specialize(self, request: Request) -> Graph:
        from litejit.runtime.shapes import specialize

        with PLANNING:
            return specialize(self.source.module, request)

    def _find(self, request: Request) -> Plan | None:
        """A plan that is in memory or on the disk."""
        if plan := self.source.plans.get((self.target, request)):
            return plan
        key = self._disk_key(request)
        entry = cache.load(key) if key else None
        if entry is None:
            return None
        with PLANNING:
            self.source.plans_met += 1
            return self.source.plans.put((self.target, request), from_entry(entry, lambda: self.specialize(request)))

    def _make(self, request: Request) -> Plan:
        from litejit.runtime.planner import make_plan

        graph = self.specialize(request)
        plan = make_plan(graph, self.source.module.graphs[request.graph], self.target)
        key = self._disk_key(request)
        if key and (request == Request(request.graph) or self.source.plans_met < _LASTING_PLANS):
            cache.store(key, to_entry(plan, graph))
        self.source.plans_met += 1
        return self.source.plans.put((self.target, request), plan)

    def _disk_key(self, request: Request) -> str | None:
        digest = self.source.digest
        return f"{digest} {self.target} {request}" if digest and self.target and self.options.cache else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.source, self.options)


def _target(options: Options) -> Target | None:
    if options.reference:
        return None
    cores = pool.available_threads()
    threads = min(int(options.threads), cores) if options.threads > 0 else cores
    return Target(isa.select(options.isa).name, threads, options.precision)


def _rows(declared: Sequence[Shape], shapes: Sequence[Shape]) -> int:
    """The batch size, if every input was made for one row and is given the same number. Otherwise 1."""
    alike = all(old[:1] == (1,) and len(old) == len(new) for old, new in zip(declared, shapes, strict=True))
    return shapes[0][0] if alike and len({shape[0] for shape in shapes}) == 1 else 1


def _resized_length(declared: Shape, shape: Shape) -> int | None:
    """The axis of a 1-D input's length, if the shape is new and all after that axis is as the file has it."""
    axis = first_long_axis(shape)
    alike = len(shape) == len(declared) and shape[axis + 1 :] == declared[axis + 1 :]
    return axis if axis and alike and shape != declared else None


def _refuse_reference(plan: Plan) -> None:
    left = [f"{stage.node}: {stage.reason}" for stage in plan.stages if isinstance(stage, Reference)]
    if left:
        raise RuntimeError("strict mode: the delegate leaves these nodes to the reference:\n  " + "\n  ".join(left))
