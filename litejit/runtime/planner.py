"""Making a plan. This is the slow path, which imports the operators and the passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from litejit.delegate import partition
from litejit.delegate.backend import Backend
from litejit.delegate.bucketed import BucketedExecutable, unclipped
from litejit.delegate.frames import Partition
from litejit.delegate.reference import ReferenceExecutable, describe
from litejit.graph import Graph, Module
from litejit.graph.limits import check_arena
from litejit.passes.batching import widen
from litejit.passes.bounds import bound_sizes
from litejit.passes.buckets import Buckets
from litejit.passes.checks import check_memory
from litejit.passes.specialize import specialize
from litejit.runtime.plan import Plan, Request

_LIGHT = 1 << 18  # bytes of weights, under which one run on the reference takes less time than compiling does


def graph_for(module: Module, request: Request) -> Graph:
    if request.bucket:
        return request.bucket
    graph = specialize(module, request.cut.rest if request.cut else request.graph, request.shapes, request.outputs)
    graph = graph if request.widened == 1 else widen(module, graph, request.widened)
    check_memory(graph)
    return graph


def make_plan(module: Module, request: Request, backend: Backend | None) -> Plan:
    """With no back end, every node runs on its reference."""
    graph, partitions, arenas = graph_for(module, request), [], 0
    if request.transient and sum(tensor.nbytes for tensor in graph.consumers if tensor.constant) < _LIGHT:
        backend = None
    graph = bound_sizes(graph, backend.refusal) if backend else graph
    refusals = {node: backend.refusal(node) if backend else "on request" for node in graph.nodes}
    for part in backend.split(graph) if backend else partition.split(graph, refusals.get):
        claimant = None if refusals[part.nodes[0]] else backend
        executable = claimant.compile(part) if claimant else ReferenceExecutable(part, refusals.get)
        check_arena(arenas := arenas + executable.arena_size)
        partitions.append(Partition(executable, part.inputs, part.outputs, claimant is not None))

    sizing, rest = (graph.cut.sizing.nodes, graph.cut.rest.nodes) if graph.cut else ((), ())
    steps = [describe(node, "its output's shape depends on values") for node in sizing]
    steps += [replace(describe(node, None), kernel="planned once its shapes are known") for node in rest]
    updates = [*(x for node in graph.nodes for x in node.op.updates(node)), *(graph.cut.updates if graph.cut else ())]
    return Plan(
        graph.inputs,
        graph.outputs,
        tuple(partitions),
        graph.cut,
        tuple(steps),
        shapes={tensor.index: tensor.shape for tensor in graph.producers},
        stateful=any(node.op.stateful(node) for node in (*graph.nodes, *sizing, *rest)),
        updates=frozenset(tensor.name for tensor in updates if tensor.index < 0),
    )


def buckets_for(module: Module, first: Request, backend: Backend) -> Buckets:
    return Buckets(lambda shapes: graph_for(module, replace(first, shapes=shapes)), first.shapes, backend)


def on_bucket(request: Request, buckets: Buckets, plan_for: Callable[[Request], Plan]) -> Plan | None:
    """A plan for the request that runs a bucket's, if one can stand in for it."""

    def request_for(bucket: Graph) -> Request:
        return Request(request.graph, (), history=None, bucket=bucket)

    placement = buckets.place(request.shapes, lambda graph: unclipped(plan_for(request_for(graph)).steps))
    if placement is None:
        return None
    plan = plan_for(bucket := request_for(placement.graph))
    steady = partial(buckets.is_steady, request.shapes)
    executable = BucketedExecutable(request, bucket, placement.extras, tuple(plan.steps), steady)
    part = Partition(executable, placement.inputs, placement.outputs, compiled=True)
    return Plan(part.inputs, part.outputs, (part,), None, (), placement.shapes, False, frozenset())
