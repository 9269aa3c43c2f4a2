"""The engine: a compiled model. It finds or makes the plan for each set of input shapes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from litejit.codegen import isa
from litejit.delegate.cpu import pool
from litejit.delegate.cpu.backend import CpuBackend
from litejit.graph import Graph, Shape
from litejit.graph.sizes import with_size
from litejit.runtime import cache
from litejit.runtime.file import ModelFile
from litejit.runtime.lru import Lru
from litejit.runtime.options import Options
from litejit.runtime.plan import Plan, Request
from litejit.runtime.route import Route

_PLANS_KEPT = 16  # for each graph
_INNER_PLANS_KEPT = 256  # for each cut and each loop whose shapes change, which go through many in ordinary use
# Besides the file's own, only the first four shapes of each graph go to the disk cache: later ones seldom recur.
_PLANS_STORED = 4


class Engine:
    """A file, with one set of options, and its plans. It holds no buffers and no state, so threads share it."""

    def __init__(self, file: ModelFile, options: Options, backend: CpuBackend | None) -> None:
        self.file, self.options, self.backend = file, options, backend
        self._plans: dict[tuple[int, int, bool], Lru[Plan]] = {}
        self._plans_met: dict[tuple[int, int, bool], int] = defaultdict(int)
        self._decisions: Lru[Any] = Lru(1024)  # on batches and pieces
        self._on_disk = bool(file.digest and backend and options.cache)
        self.shareable = file.digest is not None
        with file.lock:
            if (found := self._load("outline")) is None:
                from litejit.runtime import planner

                # Plans that call the user's functions hold only until others are registered.
                if planner.has_custom_operators(file.module):
                    self._on_disk = self.shareable = False
                self._store("outline", found := planner.outline_of(file.module))
        # The signatures and the graphs' inputs and outputs, and whether any graph has state.
        self.outline, self.stateful = found

    def route(
        self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None = None, keep_rows: bool = False
    ) -> Route:
        """How a caller's inputs of these shapes are run. `passes.batching` explains `keep_rows`."""
        whole, declared = Request(graph, tuple(shapes), outputs), self.outline.graphs[graph]
        if whole.shapes == tuple(x.shape for x in declared.inputs):
            return Route(whole)
        if route := self._decisions.get((whole, keep_rows)):
            return route
        with self.file.lock:
            from litejit.passes.batching import Batching, choose_batching, rows_of

            if (rows := rows_of(declared, shapes)) == 1:
                return self._in_pieces(whole, declared) or Route(whole)
            batching = choose_batching(self.file.module, graph, shapes, outputs, keep_rows)
        row = tuple(with_size(shape, 0, 1) for shape in shapes)
        routes = {
            Batching.AS_WRITTEN: Route(whole),
            Batching.REPEAT: Route(Request(graph, row, outputs), rows),
            Batching.WIDEN: Route(Request(graph, row, outputs, widened=rows)),
        }
        return self._decisions.put((whole, keep_rows), routes[batching])

    def plan(self, request: Request) -> Plan:
        place = request.graph, request.depth, request.transient
        plans = self._plans.get(place) or self._plans.setdefault(
            place, Lru(_INNER_PLANS_KEPT if request.depth or request.transient else _PLANS_KEPT)
        )
        if (plan := plans.get(request)) is None:
            with self.file.lock:
                plan = plans.get(request) or plans.put(request, self._find_or_make(request, place))
        if self.options.strict and (left := plan.uncompiled):
            lines = (
                f"\n  node {step.nodes[0]} ({step.operators[0]}): {step.kernel.partition(': ')[2]}" for step in left
            )
            raise RuntimeError("strict mode: the delegate leaves these nodes to the reference:" + "".join(lines))
        return plan

    def graph(self, request: Request) -> Graph:
        """The specialized graph that the request's plan is made from."""
        with self.file.lock:
            from litejit.runtime.planner import graph_for

            return graph_for(self.file.module, request)

    def _find_or_make(self, request: Request, place: tuple[int, int, bool]) -> Plan:
        lasting = request.history is not None and not request.transient
        self._plans_met[place] += 1
        if lasting and (plan := self._load(request)):
            for part in plan.partitions if self.backend else ():
                self.backend.restored(part.executable)  # type: ignore[union-attr]
            return plan

        from litejit.runtime.planner import make_plan

        plan = make_plan(self.file.module, request, self.backend)
        self.file.page_out()
        declared = self.outline.graphs[request.graph : request.graph + 1]  # a graph that a pass added is not there
        own = [Request(request.graph, tuple(x.shape for x in graph.inputs)) for graph in declared]
        if lasting and (request in own or self._plans_met[place] <= _PLANS_STORED):
            self._store(request, plan)
        return plan

    def _in_pieces(self, whole: Request, declared: Graph) -> Route | None:
        """After a model's first few shapes, a new length of a 1-D input is covered by pieces, for the same result."""
        from litejit.passes.sliding import find_sliding, resized_length

        place = whole.graph, 0, False
        if self.backend is None or len(whole.shapes) != 1 or self._plans_met[place] < _PLANS_STORED:
            return None
        (shape,), plans = whole.shapes, self._plans.get(place)
        if (axis := resized_length(declared.inputs[0].shape, shape)) is None or (plans and plans.get(whole)):
            return None
        key = whole.graph, axis
        found = self._decisions.get(key) or self._decisions.put(key, find_sliding(self.file.module, *key, shape))
        sliding = found.for_outputs(whole.outputs or [y.index for y in declared.outputs], whole.outputs is None)
        if sliding is None or (pieces := sliding.pieces(shape)) is None:
            return None
        outputs = tuple(x.index for x in sliding.head.rest.inputs) if sliding.head else whole.outputs
        return Route(Request(whole.graph, (pieces[0],), outputs), 1, sliding, pieces[1])

    def _load(self, what: object) -> Any:
        return cache.load(f"{self.file.digest} {self.backend} {what}") if self._on_disk else None

    def _store(self, what: object, value: object) -> None:
        if self._on_disk:
            cache.store(f"{self.file.digest} {self.backend} {what}", value)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_engine, (self.file, self.options)


_open: weakref.WeakValueDictionary[tuple[object, ...], Engine] = weakref.WeakValueDictionary()


def open_engine(file: ModelFile, options: Options) -> Engine:
    """The process's one engine for these bytes and options."""
    backend = None
    if not options.reference:
        cores = pool.available_threads()
        threads = min(int(options.threads), cores) if options.threads > 0 else cores
        backend = CpuBackend(isa.select(options.isa).name, threads, options.precision, file.weights)
    key = file.digest, options, backend
    engine = _open.get(key) or Engine(file, options, backend)
    return _open.setdefault(key, engine) if engine.shareable else engine
