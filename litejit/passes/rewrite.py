"""The rewrites of a partition, in order. Each keeps the partition's inputs and outputs."""

from __future__ import annotations

from dataclasses import replace

from litejit.graph import Graph
from litejit.passes.activations import find_gelu, lift_activations
from litejit.passes.assembling import assemble
from litejit.passes.attention import find_attention
from litejit.passes.decompositions import decompose
from litejit.passes.folding import fold_into_producers
from litejit.passes.matching import substitute
from litejit.passes.nodes import Refusal
from litejit.passes.norms import find_norm
from litejit.passes.padding import fold_padding, trim_windows
from litejit.passes.products import read_through_transposes
from litejit.passes.quantizing import quantize_early
from litejit.passes.row_functions import find_row_functions
from litejit.passes.transposes import cancel_transposes


def rewrite(graph: Graph, refusal: Refusal = lambda node: None) -> Graph:
    """`refusal` is the back end's: no rewrite makes a node that it would leave."""
    graph = replace(graph, nodes=tuple(part for node in graph.nodes for part in decompose(node)))
    for find in find_attention, find_norm, find_gelu:
        graph = substitute(graph, find, refusal)
    graph = cancel_transposes(lift_activations(graph), refusal)
    for apply in quantize_early, fold_into_producers, trim_windows, fold_padding:
        graph = apply(graph)
    graph = find_row_functions(graph, refusal)
    return assemble(substitute(graph, read_through_transposes, refusal), refusal)
