"""Choosing each tensor's range by the error that it leaves: a wider one rounds more, a narrower one clips more."""

from __future__ import annotations

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.quant.histogram import Distribution
from litejit.quant.observed import Observed
from litejit.quant.scales import Range
from litejit.quant.sensitivity import curve, slope

_FACTORS = 2.0 ** (np.arange(-32, 9) / 8)  # the ends that are tried, as multiples of the extremes seen
_POINTS = 512  # of the histogram into which the channels are merged

# New inputs pass the extremes of the calibration data, so the error is also taken with all values larger by these
# shares, and by up to three times as much where few values were seen.
_GROWTH = np.array([0, 0.15, 0.3])
_GROWTH_ODDS = np.array([0.6, 0.3, 0.1])
_SCORES_HEADROOM, _MAP_HEADROOM = 1.5, 1.15  # for results of which few values were seen, and many


def extremes(observed: Observed) -> dict[Tensor, Range]:
    return {tensor: Range(float(x.low.min()), float(x.high.max())) for tensor, x in observed.seen.items()}


def choose_ranges(observed: Observed) -> dict[Tensor, Range]:
    graph, sensitivity, ranges = observed.graph, observed.sensitivity, extremes(observed)
    for tensor, x in observed.seen.items():
        producer = graph.producers.get(tensor)
        if tensor in observed.results:
            # The rare large values of a result are the ones that its user looks for.
            headroom = _SCORES_HEADROOM if x.uncertainty.min() > 0.5 else _MAP_HEADROOM
            span = Range(*np.array(ranges[tensor]) * headroom)
        elif producer and sensitivity[tensor].any() and any(ranges[tensor]):
            span = _least_error(x, sensitivity[tensor], ranges[tensor], _reader(graph, tensor))
        else:
            continue
        low, high = _limits(producer)
        ranges[tensor] = Range(max(span.low, low), min(span.high, high))
    return ranges


def _reader(graph: Graph, tensor: Tensor) -> Node | None:
    """The unary operator that alone reads `tensor`, if one does. Clipping costs nothing where its curve is flat."""
    readers = graph.consumers[tensor]
    alone = len(readers) == 1 and tensor not in graph.outputs
    return readers[0] if alone and isinstance(readers[0].op, ops.Unary) else None


def _limits(producer: Node | None) -> tuple[float, float]:
    """The values that a node's result cannot pass, whatever the input."""
    if producer and isinstance(producer.op, ops.Fused):
        return producer.op.bounds(producer)
    if producer and isinstance(producer.op, ops.HardSwish):
        return -0.375, np.inf
    return -np.inf, np.inf


def _least_error(x: Distribution, sensitivity: np.ndarray, seen: Range, reader: Node | None) -> Range:
    values, weights = _merged(x, sensitivity, seen)
    growth = 1 + _GROWTH * (1 + 2 * x.uncertainty.min())
    values, weights = np.outer(growth, values).ravel(), np.outer(_GROWTH_ODDS, weights).ravel()
    lows, highs = seen.low * _FACTORS, seen.high * _FACTORS

    def through(points: np.ndarray) -> np.ndarray:
        return curve(reader, points) if reader else points

    def clipping(clipped: np.ndarray) -> np.ndarray:
        return (through(clipped) - through(values)) ** 2 @ weights

    slopes = slope(reader, values) if reader else np.ones(len(values))
    rounding = ((highs - lows[:, None]) / 255) ** 2 / 12 * (slopes**2 @ weights)
    below, above = clipping(np.maximum(values, lows[:, None])), clipping(np.minimum(values, highs[:, None]))
    errors = rounding + below[:, None] + above
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return Range(float(lows[low]), float(highs[high]))


def _merged(x: Distribution, sensitivity: np.ndarray, seen: Range) -> tuple[np.ndarray, np.ndarray]:
    """The values of all channels, and how much each counts. Zero is stored exactly, so it counts for nothing."""
    weights = x.shares * (x.centres != 0) * sensitivity[:, None]
    points = np.rint((x.values - seen.low) * ((_POINTS - 1) / (seen.high - seen.low))).astype(np.intp)
    return np.linspace(*seen, _POINTS), np.bincount(points.ravel(), weights.ravel(), _POINTS)
