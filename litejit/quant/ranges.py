"""Choosing each tensor's range by the error that it leaves: a wider one rounds more, a narrower one clips more."""

from __future__ import annotations

from collections.abc import Container, Mapping

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Tensor
from litejit.quant.editing import private_producer
from litejit.quant.histogram import Distribution
from litejit.quant.masks import masked_ranges
from litejit.quant.observed import Observed
from litejit.quant.rules import reals
from litejit.quant.scales import Range
from litejit.quant.sensitivity import Curve, curve, slope
from litejit.quant.swish import silu, silu_product

_FACTORS = 2.0 ** (np.arange(-32, 9) / 8)  # the ends that are tried, as multiples of the extremes seen
_POINTS = 512  # of the histogram into which the channels are merged

# New inputs pass the extremes of the calibration data, so the error is also taken with all values larger by these
# shares, and by up to three times as much where few values were seen.
_GROWTH = np.array([0, 0.15, 0.3])
_GROWTH_ODDS = np.array([0.6, 0.3, 0.1])
_SCORES_HEADROOM, _MAP_HEADROOM = 1.5, 1.15  # for results of which few values were seen, and many
_WIDE_HEADROOM = 2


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
        elif producer and producer.op.only_copies and (source := producer.input(producer.op.data_input)) in ranges:
            span = ranges[source]  # whose scale it shares, unless it is a part that is rounded on its own
            if source.size != tensor.size:
                own = np.array(ranges[tensor]) * _MAP_HEADROOM
                span = Range(max(span.low, own[0]), min(span.high, own[1]))
        elif producer and (span_so_far := _rescaled(producer, ranges)):
            span = span_so_far
        elif _before_root(graph, tensor):
            span = Range(*np.array(ranges[tensor]) * _MAP_HEADROOM)
        elif producer and sensitivity[tensor].any() and any(ranges[tensor]):
            span = _least_error(x, sensitivity[tensor], ranges[tensor], _reader(graph, tensor))
            if isinstance(producer.op, ops.Unary) and producer.input() in ranges:  # it gets no more than was kept
                reach = Range.of(curve(producer.op.real, np.linspace(*ranges[producer.input()], 256)))
                span = Range(max(span.low, reach.low), min(span.high, reach.high))
        else:
            continue
        ranges[tensor] = _within(span, producer)
    return masked_ranges(graph, ranges)


def rounding_noise(observed: Observed) -> dict[Tensor, float]:
    """That of each tensor in the range that it would be given."""
    ranges = choose_ranges(observed)
    return {x: observed.noise(x, ranges[x].high - ranges[x].low) for x in observed.seen}


def _rescaled(node: Node, ranges: Mapping[Tensor, Range]) -> Range | None:
    """For a product with one number, the range in which each step of the operand is a step of the result."""
    if node.op != ops.Mul() or len(node.operands) != 1 or node.operands[0] not in ranges:
        return None
    [factors] = (np.unique(x.value) for x in reals(node.inputs) if x.constant)
    return Range.of(np.array(ranges[node.operands[0]]) * factors) if len(factors) == 1 else None


def _before_root(graph: Graph, tensor: Tensor) -> bool:
    """Whether it is a variance on its way to an RSQRT. Each step of that then keeps the stored values as they are."""
    while len(readers := graph.consumers[tensor]) == 1 and len(readers[0].operands) == 1:
        if isinstance(readers[0].op, ops.Rsqrt):
            return True
        if not isinstance(readers[0].op, ops.Reshaping | ops.Mul | ops.Add):
            break
        tensor = readers[0].output
    return False


def with_headroom(observed: Observed) -> dict[Tensor, Range]:
    """For 16 bits, where a wider range costs next to nothing."""
    graph, ranges = observed.graph, extremes(observed)
    wide = {x: _within(Range(*np.array(span) * _WIDE_HEADROOM), graph.producers.get(x)) for x, span in ranges.items()}
    return masked_ranges(graph, wide)


def wide_ranges(observed: Observed, wider: Container[Node]) -> dict[Tensor, Range]:
    """Those of the tensors that only `wider` nodes make and read, and that therefore need no clipping."""
    graph = observed.graph
    inner = [y for y, node in graph.producers.items() if all(each in wider for each in (node, *graph.consumers[y]))]
    ranges = with_headroom(observed)
    return {y: ranges[y] for y in inner if y in ranges and y not in graph.outputs}


def _reader(graph: Graph, tensor: Tensor) -> Curve | None:
    """The activation that alone reads `tensor`, if one does. Clipping costs nothing where its curve is flat."""
    readers = graph.consumers[tensor]
    if private_producer(graph, tensor) and isinstance(readers[0].op, ops.Reshaping | ops.Transpose):
        return _reader(graph, readers[0].output)
    if silu_product(graph, tensor):
        return silu
    alone = len(readers) == 1 and tensor not in graph.outputs
    return readers[0].op.real if alone and isinstance(readers[0].op, ops.Unary) else None


def _within(span: Range, producer: Node | None) -> Range:
    low, high = _limits(producer)
    return Range(max(span.low, low), min(span.high, high))


def _limits(producer: Node | None) -> tuple[float, float]:
    """The values that a node's result cannot pass, whatever the input."""
    if producer and isinstance(producer.op, ops.Fused):
        return producer.op.bounds(producer)
    return -np.inf, np.inf


def _least_error(x: Distribution, sensitivity: np.ndarray, seen: Range, reader: Curve | None) -> Range:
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
