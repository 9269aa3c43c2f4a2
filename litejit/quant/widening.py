"""Keeping as few layers out of 8 bits as will reach a target, and choosing those of a mixed model."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from litejit.graph import Graph, Node, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.convert import Recipe
from litejit.quant.observed import Observed
from litejit.quant.rules import hybrid_weights, is_product, reals
from litejit.quant.scales import Range

Result = TypeVar("Result")

_LEAST_SAVING = 0.25  # of a region's noise; less than this may be an error of the estimate
_ALLOWANCE = 0.05  # 0.2 dB
_GOOD_ENOUGH = 10**-2.6  # the estimated noise of activations that a mixed model may keep, for 20 dB or so in all
_LEAST_NOISE = 1e-9


def mixed(observed: Observed, recipe: Recipe, noise: Mapping[Node, float], wider: np.dtype) -> Recipe:
    """The recipe with what is sensitive in the `wider` type. A layer's weights and sums stay integers."""
    nodes = _between_products(observed, recipe.ranges, noise)
    nodes += _further(observed, recipe.ranges, noise, set(nodes))
    dynamic = {node for node in nodes if wider == FLOAT32 and hybrid_weights(node)}
    return replace(recipe, wider={node: wider for node in nodes if node not in dynamic}, dynamic=dynamic)


def _between_products(observed: Observed, ranges: Mapping[Tensor, Range], noise: Mapping[Node, float]) -> list[Node]:
    """The nodes between the matrix products that are worth keeping out of 8 bits.

    A region is widened whole, which saves its nodes' noise, less that of rounding what it hands to the products. Those
    that save least stay 8-bit, for as long as together they add little to the noise that no widening removes.
    """
    graph, savings = observed.graph, []
    for region in _regions(graph, noise):
        handed = [y for node in region for y in reals(node.outputs) if any(map(is_product, graph.consumers[y]))]
        own = sum(noise[node] for node in region)
        saving = own - sum(observed.noise(y, ranges[y].high - ranges[y].low) for y in handed)
        if saving > _LEAST_SAVING * own:
            savings.append((saving, region))
    allowance, chosen = _ALLOWANCE * (sum(noise.values()) - sum(saving for saving, _ in savings)), []
    for saving, region in sorted(savings, key=lambda pair: pair[0]):
        allowance -= saving
        chosen += region if allowance < 0 else []
    return chosen


def _further(
    observed: Observed, ranges: Mapping[Tensor, Range], noise: Mapping[Node, float], widened: Container[Node]
) -> list[Node]:
    """The further nodes, products too, that must have float activations for a mixed model to be good.

    What each saves is the noise of rounding its result, and of rounding an operand that a widened node makes.
    """
    graph = observed.graph

    def rounding(x: Tensor) -> float:
        return observed.noise(x, ranges[x].high - ranges[x].low) if x in observed.seen else 0

    left = {node: own for node, own in noise.items() if node not in widened}
    left |= {node: min(own, rounding(node.output)) for node, own in left.items() if hybrid_weights(node)}
    handed = {y: rounding(y) for node in noise if node in widened for y in node.outputs}
    left = {node: own + sum(handed.get(x, 0) for x in node.operands) for node, own in left.items()}
    excess, chosen = sum(left.values()) - _GOOD_ENOUGH, set()
    for node in widening_order(graph, left):
        if excess <= 0 and left[node] > _LEAST_NOISE:
            break
        excess -= left[node]
        chosen.add(node)
    kept = {node for node in left if node not in chosen and is_product(node)}
    # Eight bits gain nothing in a region that no 8-bit product touches.
    for region in _regions(graph, {node: 0 for node in left if node not in chosen}):
        if kept.isdisjoint(other for node in region for other in _neighbours(graph, node)):
            chosen.update(region)
    return [node for node in left if node in chosen]


def _neighbours(graph: Graph, node: Node) -> list[Node]:
    makers = filter(None, map(graph.producers.get, node.operands))
    return [*makers, *(reader for y in node.outputs for reader in graph.consumers[y])]


def _regions(graph: Graph, noise: Mapping[Node, float]) -> Iterator[list[Node]]:
    """The connected sets of integer nodes that are not matrix products."""
    left = {node for node in noise if not is_product(node)}
    for start in noise:
        if start in left:
            left.remove(start)
            region = [start]
            for node in region:
                region += (found := [other for other in dict.fromkeys(_neighbours(graph, node)) if other in left])
                left.difference_update(found)
            yield region


def widening_order(graph: Graph, noise: Mapping[Node, float]) -> list[Node]:
    """The noisiest nodes first. A result is rounded for as long as an 8-bit node reads it, so its readers follow."""
    order: list[Node] = []
    for noisy in sorted(noise, key=noise.__getitem__, reverse=True):
        group = [noisy]
        for node in group:
            if node is noisy or node.op.shares_scale:
                readers = dict.fromkeys(reader for y in node.outputs for reader in graph.consumers[y])
                group += [reader for reader in readers if reader in noise and reader not in group]
        order += group
    return list(dict.fromkeys(order))


def fewest(most: int, attempt: Callable[[int], Result], enough: Callable[[Result], bool]) -> Result:
    """The attempt with the least count from 1 to `most` that is enough, or else that with `most`."""
    if not enough(best := attempt(most)):
        return best
    short, count = 0, most
    while (trial := max(1, 2 * short)) < count:
        if enough(result := attempt(trial)):
            best, count = result, trial
        else:
            short = trial
    while count - short > 1:
        middle = (short + count) // 2
        if enough(result := attempt(middle)):
            best, count = result, middle
        else:
            short = middle
    return best
