"""Rewrites of a partition, applied in order before it is lowered. Each keeps the partition's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable

from litejit.graph import Graph

PASSES: tuple[Callable[[Graph], Graph], ...] = ()


def rewrite(graph: Graph) -> Graph:
    for apply in PASSES:
        graph = apply(graph)
    return graph
