"""Attention masks, whose huge negative numbers would take all the steps of the scores that they are added to."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.quant.editing import constant, private_producer, with_inputs, with_nodes
from litejit.quant.rules import reals
from litejit.quant.scales import Range

_HUGE = 9000  # models use -10000, -1e9, the least float or -inf
_ENOUGH = 1000  # exp(-1000) is zero too, and a kernel's multiplier can hold the ratio of such scales
_MARGIN = 6  # how far below the least real score a masked one is stored


class _Masking(NamedTuple):
    scores: Tensor
    masked: list[Tensor]  # the scores under the mask, and their copies on the way to the softmax
    mask: list[Tensor]  # with all that it is made from
    nodes: list[Node]  # those that make the mask and apply it


def soften_masks(graph: Graph) -> Graph:
    """The graph with modest constants in its masks. A row changes only if all of it is masked."""
    nodes = {node: node for node in graph.nodes}
    for masking in _maskings(graph):
        huge = [x for x in masking.mask if x.constant and np.abs(x.value).max(initial=0) > _HUGE]
        modest = {x: constant(x.name, x.value.clip(-_ENOUGH, _ENOUGH)) for x in huge}
        nodes |= {node: with_inputs(node, modest) for node in masking.nodes}
    return with_nodes(graph, nodes.values())


def masked_ranges(graph: Graph, ranges: Mapping[Tensor, Range]) -> dict[Tensor, Range]:
    """Masked scores get the range of the real ones, and saturate just below it."""
    found = dict(ranges)
    for scores, masked, mask, (applying, *_) in _maskings(graph):
        spans = {x: Range.of(x.value) if x.constant else ranges.get(x) for x in mask}
        if scores in ranges and (span := spans[mask[0]]) and span.low < -_ENOUGH / 2:
            found |= {x: Range(*np.clip(each, -_ENOUGH, _ENOUGH)) for x, each in spans.items() if each}
            chosen = masked if isinstance(applying.op, ops.Add) else [*masked, mask[0]]
            found |= dict.fromkeys(chosen, Range(ranges[scores].low - _MARGIN, ranges[scores].high + span.high))
    return found


def _maskings(graph: Graph) -> Iterator[_Masking]:
    """Where a softmax reads the sum of two tensors, or a choice between them, and only one comes from a product."""
    scored: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.op, ops.Weighted | ops.BatchMatmul) or not scored.isdisjoint(reals(node.inputs)):
            scored.update(node.outputs)
        if not isinstance(node.op, ops.Softmax) or node.output in graph.outputs:
            continue
        masked = [node.input()]
        while (last := private_producer(graph, masked[-1])) and isinstance(last.op, ops.Reshaping):
            masked.append(last.input())
        if last and isinstance(last.op, ops.Add | ops.SelectV2) and len(pair := reals(last.inputs)) == 2:
            mask, scores = sorted(pair, key=scored.__contains__)
            if scores in scored and mask not in scored:
                sources, nodes = [mask], [last]
                for x in sources:
                    if (maker := graph.producers.get(x)) and maker not in nodes:
                        nodes.append(maker)
                        sources += reals(maker.inputs)
                yield _Masking(scores, masked, sources, nodes)
