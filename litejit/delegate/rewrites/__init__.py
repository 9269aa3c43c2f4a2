"""Rewrites of a partition, applied in order before it is lowered. Each keeps the partition's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable

from litejit.delegate.rewrites.folding import fold_into_producers
from litejit.delegate.rewrites.padding import fold_padding, trim_windows
from litejit.delegate.rewrites.quantizing import quantize_early
from litejit.delegate.rewrites.transposes import cancel_transposes
from litejit.graph import Graph

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    cancel_transposes,
    quantize_early,
    fold_into_producers,
    trim_windows,
    fold_padding,
)


def rewrite(graph: Graph) -> Graph:
    for apply in PASSES:
        graph = apply(graph)
    return graph
