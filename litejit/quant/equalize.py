"""Cross-layer equalization: a gain for each channel, so that narrow channels use more of their tensor's 256 steps."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.graph import Node
from litejit.graph.sizes import ceil_div
from litejit.ops.dtypes import FLOAT32, UINT8
from litejit.quant.chains import Chain, find_chains
from litejit.quant.histogram import Distribution
from litejit.quant.layers import Digest, Layer
from litejit.quant.observed import Observed

_NORM = 8  # stands for the maximum over channels, which it makes smooth
_STEPS = 40
_ROWS = 64  # of a layer's weights, which stand for the rest
_MOST_GAIN = 1000.0
_MARGIN = 1.5  # by which new inputs may pass a channel's extreme, and still not meet a fused ReLU6 early


class _Cost(NamedTuple):
    """The noise of values that are rounded in rows with one scale each, when channel c is multiplied by h[c]:

    (sum over rows of (max of reach * h) ** 2) * (sum of weight / h ** 2), where h = gains ** sign
    """

    reach: np.ndarray
    weight: np.ndarray
    sign: int


def equalize(observed: Observed, dtype: np.dtype, pinned: Container[Digest] = ()) -> Observed:
    """A graph with the same function, whose tensors lose less when they and the weights are rounded to `dtype`.

    The layers whose digests are `pinned` keep their weights.
    """
    state = _State(observed, dtype)
    chains = [chain for chain in find_chains(observed.graph) if all(x in observed.seen for x in chain.tensors)]
    kept = {node for node in observed.graph.nodes if pinned and Layer.fits(node) and Layer.of(node).digest in pinned}
    chains = [chain for chain in chains if kept.isdisjoint(chain.producers + chain.consumers)]
    # With one scale for all weights, a layer ties the chains on its two sides together.
    for chain in chains * (3 if dtype == UINT8 else 1):
        state.apply(chain, _minimize(list(state.costs(chain)), *state.limits(chain)))
    graph = replace(observed.graph, nodes=tuple(state.nodes.values()))
    return replace(observed, graph=graph, seen=state.seen, sensitivity=state.sensitivity)


class _State:
    def __init__(self, observed: Observed, dtype: np.dtype) -> None:
        self.graph, self.dtype = observed.graph, dtype
        self.seen, self.sensitivity = dict(observed.seen), dict(observed.sensitivity)
        self.nodes = {node: node for node in self.graph.nodes}
        self.original = observed.seen

    def costs(self, chain: Chain) -> Iterator[_Cost]:
        for tensor in chain.tensors:
            x = self.seen[tensor]
            yield _Cost(self.original[tensor].reach * x.gains, self.sensitivity[tensor] * _activity(x), 1)
        for node in filter(self.measured, chain.producers):
            if not Layer.of(node).per_channel(self.dtype):
                weights, noise = self.weights(node)
                yield _Cost(2 * weights.max(axis=2).reshape(1, -1), noise.sum(axis=2).ravel(), 1)
        for node in filter(self.measured, chain.consumers):
            weights, noise = self.weights(node)
            if not Layer.of(node).per_channel(self.dtype):
                yield _Cost(2 * weights.max(axis=1).reshape(1, -1), noise.sum(axis=1).ravel(), -1)
            elif len(weights) == 1:  # in a depthwise layer, each channel's own scale takes the gain
                stride = ceil_div(weights.shape[1], _ROWS)
                shares = noise[0].sum(axis=1, keepdims=True) / (noise.sum() or 1)
                yield _Cost(2 * (weights[0] * np.sqrt(stride * shares))[::stride], noise[0].sum(axis=0), -1)

    def measured(self, node: Node) -> bool:
        return Layer.fits(node) and Layer.of(node).source in self.seen and node.output in self.seen

    def weights(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """By group, output channel and input channel: the largest weight, and the effect of noise in the weights."""
        layer = Layer.of(self.nodes[node])
        grouped = np.abs(layer.grouped(layer.rows))
        groups, outputs, taps, depth = grouped.shape
        after = self.sensitivity[node.output] * _activity(self.seen[node.output])
        variance = np.resize(self.seen[layer.source].variance, (groups, 1, depth))
        return grouped.max(axis=2), np.resize(after, (groups, outputs, 1)) * variance * taps

    def limits(self, chain: Chain) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest gains.

        A clamp at 6 does not scale, so only a channel that stays well clear of it may take a gain. Even then a new
        input can meet the clamp; the risk is worth taking only for uint8, whose weights cannot do without.
        """
        so_far = self.seen[chain.tensors[0]].gains
        least, most = np.full(len(so_far), 1 / _MOST_GAIN), np.full(len(so_far), _MOST_GAIN)
        for tensor in chain.tensors:
            node, x = self.graph.producers[tensor], self.original[tensor]
            if isinstance(node.op, ops.Fused) and np.isfinite(clamp := node.op.bounds(node)[1]):
                fill = _MARGIN * np.maximum(x.high, -x.low) / clamp + x.uncertainty
                room = 1 / fill if self.dtype == UINT8 else 0
                least, most = np.where(room < 1, 1, least), np.minimum(most, np.maximum(room, 1))
        return least / so_far, most / so_far

    def apply(self, chain: Chain, gains: np.ndarray) -> None:
        for tensor in chain.tensors:
            self.seen[tensor] = self.seen[tensor].scaled(gains)
            self.sensitivity[tensor] = self.sensitivity[tensor] / gains**2
        for node in chain.producers:
            self.nodes[node] = _scale_result(self.nodes[node], gains)
        for node in chain.consumers:
            self.nodes[node] = _scale_operand(self.nodes[node], 1 / gains)


def _scale_result(node: Node, gains: np.ndarray) -> Node:
    """A layer, or a product with a constant, whose result's channels are multiplied by `gains`."""
    if isinstance(node.op, ops.Mul):
        products = [(x, (x.value * gains).astype(FLOAT32) if x.constant else None) for x in filter(None, node.inputs)]
        inputs = (x if data is None else replace(x, shape=data.shape, data=data) for x, data in products)
        return replace(node, inputs=tuple(inputs))
    layer = Layer.of(node)
    return replace(layer, rows=layer.rows * gains[:, None].astype(FLOAT32), bias=layer.bias * gains).float_node()


def _scale_operand(node: Node, gains: np.ndarray) -> Node:
    if isinstance(node.op, ops.Mul):
        return _scale_result(node, gains)
    layer = Layer.of(node)
    grouped = layer.grouped(layer.rows)
    rows = grouped * gains.reshape(len(grouped), 1, 1, -1).astype(FLOAT32)
    return replace(layer, rows=rows.reshape(layer.rows.shape)).float_node()


def _activity(x: Distribution) -> np.ndarray:
    """The share of values that take noise. Zeros are exact, but a channel that was always zero may not stay so."""
    return np.maximum(x.nonzero, 0.02)


def _minimize(costs: list[_Cost], least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """The gains with the least total cost. That is convex in their logarithms; each step evens its two slopes."""
    gains = np.ones(len(least))
    costs = [cost for cost in costs if cost.reach.any() and cost.weight.any()]
    for _ in range(_STEPS):
        slopes = {1: np.full(len(gains), 1e-200), -1: np.full(len(gains), 1e-200)}
        for reach, weight, sign in costs:
            scaled, noise = reach * gains**sign, weight / gains ** (2 * sign)
            peaks = scaled.max(axis=1, keepdims=True) + 1e-30
            pressure = (scaled / peaks) ** _NORM
            slopes[sign] += noise.sum() * (peaks**2 * pressure / (pressure.sum(axis=1, keepdims=True) + 1e-30)).sum(0)
            slopes[-sign] += noise * (peaks**2).sum()
        gains = np.clip(gains * np.clip((slopes[-1] / slopes[1]) ** (1 / (_NORM + 2)), 0.5, 2), least, most)
    return gains
