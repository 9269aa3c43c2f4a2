"""Keeping as few layers out of 8 bits as will reach a signal to noise."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

from litejit.graph import Graph, Node

Result = TypeVar("Result")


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
    short, count = 0, min(1, most)
    while not enough(best := attempt(count)):
        if count == most:
            return best
        short, count = count, min(2 * count, most)
    while count - short > 1:
        middle = (short + count) // 2
        if enough(result := attempt(middle)):
            best, count = result, middle
        else:
            short = middle
    return best
