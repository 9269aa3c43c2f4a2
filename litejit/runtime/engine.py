"""The engine: a compiled model. It finds or makes the plan for each set of input shapes."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from litejit.delegate.backend import Backend, Executable
from litejit.delegate.devices import open_backend
from litejit.graph import Graph, Shape
from litejit.graph.lru import Lru
from litejit.graph.sizes import rows_of, with_size
from litejit.runtime import cache
from litejit.runtime.collector import seldom_collecting
from litejit.runtime.file import ModelFile
from litejit.runtime.options import Options
from litejit.runtime.plan import Plan, Request, Route

if TYPE_CHECKING:
    from litejit.passes.buckets import Buckets

_PLANS_KEPT = 16  # for each graph
_INNER_PLANS_KEPT = 256  # for each cut and each loop whose shapes change, which go through many in ordinary use
# Besides the file's own, only the first four shapes of each graph go to the disk cache: later ones seldom recur.
_PLANS_STORED = 4


class Engine:
    """A file, with one set of options, and its plans. It holds no buffers and no state, so threads share it."""

    def __init__(self, file: ModelFile, options: Options, backend: Backend | None) -> None:
        self.file, self.options, self.backend = file, options, backend
        self._plans: dict[object, Lru[Plan]] = {}
        self._plans_met: dict[object, int] = defaultdict(int)
        self._decisions: Lru[Route] = Lru(1024)  # on batches
        self._buckets: Lru[Buckets | Request] = Lru(_PLANS_KEPT)  # at first, the shapes to compare the next with
        self._one_thread: Engine | None = None
        self._on_disk = bool(file.digest and backend and options.cache)
        self.shareable = file.digest is not None
        with file.lock, seldom_collecting():
            if (found := self._load("outline")) is None:
                from litejit.passes.outline import has_custom_operators, outline_of

                # Plans that call the user's functions hold only until others are registered.
                if has_custom_operators(file.module):
                    self._on_disk = self.shareable = False
                self._store("outline", found := outline_of(file.module))
        # The signatures and the graphs' inputs and outputs, and whether any graph has state.
        self.outline, self.stateful = found

    def route(
        self, graph: int, shapes: Sequence[Shape], outputs: tuple[int, ...] | None = None, keep_rows: bool = False
    ) -> Route:
        """How a caller's inputs of these shapes are run. `passes.batching` explains `keep_rows`."""
        whole, declared = Request(graph, tuple(shapes), outputs), self.outline.graphs[graph]
        if self._is_declared(whole) or (rows := rows_of(declared, shapes)) == 1:
            return Route(whole)
        if route := self._decisions.get((whole, keep_rows)):
            return route
        with self.file.lock:
            from litejit.passes.batching import Batching, choose_batching

            batching = choose_batching(self.file.module, graph, shapes, outputs, keep_rows)
        row = tuple(with_size(shape, 0, 1) for shape in shapes)
        routes = {
            Batching.AS_WRITTEN: Route(whole),
            Batching.REPEAT: Route(Request(graph, row, outputs), rows),
            Batching.WIDEN: Route(Request(graph, row, outputs, widened=rows)),
        }
        return self._decisions.put((whole, keep_rows), routes[batching])

    def plan_for_route(self, route: Route) -> Plan:
        """For a batch, one that gives whole rows to threads, where that is faster."""
        if not (self.backend and self.backend.is_cpu):
            return self.plan(route.request)
        plan, threads = self._plan_or_bucket(route.request, self.backend), self.backend.threads
        if route.rows < 2 or threads < 2 or not plan.repeats:
            return plan
        from litejit.delegate.cpu.batches import for_batch

        (part,) = plan.partitions
        executable = for_batch(part.executable, route.rows, threads, partial(self._alone, route.request))
        return replace(plan, partitions=(part._replace(executable=executable),))

    def _alone(self, request: Request) -> Executable:
        self._one_thread = self._one_thread or open_engine(self.file, replace(self.options, threads=1))
        return self._one_thread.plan(request).partitions[0].executable

    def _plan_or_bucket(self, request: Request, backend: Backend) -> Plan:
        """From a model's second new shape on, one that runs on a bucket, unless the shapes have their own at hand."""
        if request.widened != 1 or self._is_declared(request) or self._kept(request).get(request):
            return self.plan(request)
        key = request.graph, request.outputs, *(tuple([min(size, 2) for size in shape]) for shape in request.shapes)
        with self.file.lock:
            found = self._buckets.get(key)
            if found is None or (isinstance(found, Request) and self._load(request)):
                plan = self.plan(request)
                self._buckets.put(key, request)
                return plan
            from litejit.runtime import planner

            if isinstance(found, Request):
                self._buckets.put(key, found := planner.buckets_for(self.file.module, found, backend))
            return planner.on_bucket(request, found, self.plan) or self.plan(request)

    def plan(self, request: Request) -> Plan:
        """The plan for exactly these shapes."""
        plans = self._kept(request)
        if (plan := plans.get(request)) is None:
            with self.file.lock:
                plan = plans.get(request) or plans.put(request, self._restore(request) or self._make(request))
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

    def _kept(self, request: Request) -> Lru[Plan]:
        place = request.place
        capacity = _INNER_PLANS_KEPT if request.depth or request.transient else _PLANS_KEPT
        return self._plans.get(place) or self._plans.setdefault(place, Lru(capacity))

    def _is_declared(self, request: Request) -> bool:
        declared = self.outline.graphs[request.graph : request.graph + 1]  # a graph that a pass added is not there
        return any(request.shapes == tuple(x.shape for x in graph.inputs) for graph in declared)

    def _restore(self, request: Request) -> Plan | None:
        if plan := self._load(request) if request.lasting else None:
            self._plans_met[request.place] += 1
            for part in plan.partitions if self.backend else ():
                self.backend.restored(part.executable)  # type: ignore[union-attr]
        return plan

    @seldom_collecting()
    def _make(self, request: Request) -> Plan:
        from litejit.runtime.planner import make_plan

        self._plans_met[request.place] += 1
        plan = make_plan(self.file.module, request, self.backend)
        self.file.page_out()
        own = self._is_declared(request) and request == Request(request.graph, request.shapes)
        if request.lasting and (own or self._plans_met[request.place] <= _PLANS_STORED):
            self._store(request, plan)
        return plan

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
    settings = options.device, options.isa, options.threads, options.precision, file.weights
    backend = None if options.reference else open_backend(*settings, cache if options.cache else None)
    key = file.digest, options, backend
    engine = _open.get(key) or Engine(file, options, backend)
    return _open.setdefault(key, engine) if engine.shareable else engine
