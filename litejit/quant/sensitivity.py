"""How much noise in each channel of each tensor reaches the model's results, found by back-propagation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from litejit import ops
from litejit.graph import Graph, Node, Shape, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.histogram import Distribution, channels
from litejit.quant.layers import Layer
from litejit.quant.rules import reals
from litejit.quant.running import Values

Curve = Callable[[np.ndarray], np.ndarray]

_FEW_POSITIONS = 300


def sensitivities(
    graph: Graph, results: Sequence[Tensor], runs: Iterable[Values], seen: Mapping[Tensor, Distribution]
) -> tuple[dict[Tensor, np.ndarray], dict[Tensor, np.ndarray]]:
    """The sensitivity of each tensor's channels, and the importance of each position in a dense layer's result.

    Independent errors of variance v in channel c add `v * sensitivity[c]` to the results' ratio of noise to signal.
    Importances add up to 1 at most. Each of `runs` holds all the tensors for one input.
    """
    rng = np.random.default_rng(0)
    found = {tensor: np.zeros(channels(tensor)) for tensor in reals((*graph.inputs, *graph.producers))}
    widths = {node.output: node.output.shape[-1] for node in graph.nodes if isinstance(node.op, ops.FullyConnected)}
    importance = {tensor: np.zeros(tensor.size // width) for tensor, width in widths.items()}
    count = 0
    for values in runs:
        count += 1
        for tensor, gradient in gradients(graph, results, values, rng):
            rows = gradient.reshape(-1, channels(tensor))
            found[tensor] += np.einsum("pc,pc->c", rows, rows, dtype=float)
            if tensor in widths:
                rows = gradient.reshape(-1, widths[tensor])
                power = np.einsum("pc,pc->p", rows, rows, dtype=float)
                importance[tensor] += power / (power.sum() or 1)
    by_channel = {tensor: _evened(found[tensor] / count / len(results), tensor, x) for tensor, x in seen.items()}
    return by_channel, {tensor: shares / count for tensor, shares in importance.items()}


def gradients(
    graph: Graph, results: Sequence[Tensor], values: Values, rng: np.random.Generator
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Of r . y / |y| for the results y and random signs r. On average, its square is that of the Jacobian."""
    pending = {y: rng.choice(np.array([-1, 1], FLOAT32), y.shape) / (np.linalg.norm(values[y]) or 1) for y in results}
    for node in reversed(graph.nodes):
        for y in [y for y in node.outputs if y in pending]:
            gradient = np.asarray(pending.pop(y))
            yield y, gradient
            with np.errstate(all="ignore"):
                for x, share in _backward(node, y, _through_activation(node, gradient, values[y]), values):
                    if x in values and x.dtype == FLOAT32 and x.size and np.isfinite(share).all():
                        share = _resampled(np.asarray(share), x.shape)
                        pending[x] = pending[x] + share if x in pending else share
    yield from pending.items()


def slope(function: Curve, x: np.ndarray) -> np.ndarray:
    step = 0.002 * np.abs(x) + 1e-3
    return (curve(function, x + step) - curve(function, x - step)) / (2 * step)


def curve(function: Curve, x: np.ndarray) -> np.ndarray:
    """The function at any values, with finite results."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(function(x.astype(FLOAT32, copy=False)), copy=False)


def _evened(sensitivity: np.ndarray, tensor: Tensor, x: Distribution) -> np.ndarray:
    """Shrink toward equal importance, more so with fewer positions: a channel idle here may be active elsewhere."""
    pull = 0.5 * _FEW_POSITIONS / (_FEW_POSITIONS + tensor.size / len(sensitivity))
    sizes = x.reach.sum(axis=0) ** 2 + 1e-60
    importance = sensitivity * sizes
    evened = (importance + 0.05 * np.median(importance)) ** (1 - pull)
    return evened * (importance.sum() / (evened.sum() or 1)) / sizes


def _through_activation(node: Node, gradient: np.ndarray, y: np.ndarray) -> np.ndarray:
    if not isinstance(node.op, ops.Fused) or not node.op.fused_activation_function:
        return gradient
    low, high = node.op.bounds(node)
    return gradient * ((y > low) & (y < high))


def _backward(node: Node, y: Tensor, gradient: np.ndarray, values: Values) -> Iterator[tuple[Tensor, np.ndarray]]:
    """The gradient of each operand, from that of `y`. For an operator with no rule here it is the same, a guess."""
    operands: list[Any] = [*(x and values.get(x, x.data) for x in node.inputs), None, None]
    op, (a, b, *_) = node.op, operands
    shares: Sequence[np.ndarray] = [gradient] * len(node.inputs)
    if Layer.fits(node):
        yield Layer.of(node).source, _through_layer(Layer.of(node), gradient)
        return
    if isinstance(op, ops.Transpose):
        shares = [gradient.transpose(np.argsort(b % len(b)))]
    elif isinstance(op, ops.Bordered | ops.Joining | ops.Slicing | ops.Splitting | ops.Permuting):
        yield from _traced_back(node, y, gradient, values)
        return
    elif isinstance(op, ops.Rsqrt):
        shares = [gradient * values[y] ** 3 / -2]
    elif isinstance(op, ops.Unary):
        shares = [gradient * slope(op.real, a)]
    elif isinstance(op, ops.Mul):
        shares = [gradient * b, gradient * a]
    elif isinstance(op, ops.Div):
        shares = [gradient / b, -gradient * values[y] / b]
    elif isinstance(op, ops.SelectV2) and op.condition_shape(node) == a.shape:
        shares = [gradient, gradient * a, gradient * ~a]
    elif isinstance(op, ops.Sub):
        shares = [gradient, -gradient]
    elif isinstance(op, ops.SquaredDifference):
        shares = [2 * gradient * (a - b), 2 * gradient * (b - a)]
    elif isinstance(op, ops.Softmax):
        shares = [op.beta * values[y] * (gradient - (gradient * values[y]).sum(axis=-1, keepdims=True))]
    elif isinstance(op, ops.BatchMatmul):
        to_a, to_b = gradient @ _swapped(b, not op.adj_y), _swapped(a, not op.adj_x) @ gradient
        shares = [_swapped(to_a, op.adj_x), _swapped(to_b, op.adj_y)]
    elif isinstance(op, ops.Reduction) and node.input(1).constant:
        axes = op.axes(node)
        spread = gradient.reshape([1 if axis in axes else size for axis, size in enumerate(a.shape)])
        shares = [np.broadcast_to(spread, a.shape) if type(op) is ops.Sum else spread]
    yield from ((x, share) for x, share in zip(node.inputs, shares, strict=False) if x)


def _swapped(matrices: np.ndarray, swap: bool) -> np.ndarray:
    return matrices.swapaxes(-1, -2) if swap else matrices


def _through_layer(layer: Layer, gradient: np.ndarray) -> np.ndarray:
    node = layer.node
    if isinstance(node.op, ops.FullyConnected):
        return (gradient.reshape(-1, len(layer.rows)) @ layer.rows).reshape(layer.source.shape)
    grouped = layer.grouped(layer.rows)
    groups, outputs, _, inputs = grouped.shape
    rows, columns = node.op.windows(node)
    result = np.zeros(layer.source.shape, FLOAT32)
    for (i, to_rows, from_rows), (j, to_columns, from_columns) in product(rows.taps(), columns.taps()):
        if isinstance(node.op, ops.Transposed):
            to_rows, to_columns, from_rows, from_columns = from_rows, from_columns, to_rows, to_columns
        part, weights = gradient[:, to_rows, to_columns], grouped[:, :, i * columns.kernel + j]
        if outputs == inputs == 1:
            shares = part * weights.ravel()
        else:
            shares = (part.reshape(-1, groups, outputs).swapaxes(0, 1) @ weights).swapaxes(0, 1)
        result[:, from_rows, from_columns] += shares.reshape(*part.shape[:3], -1)
    return result


def _traced_back(node: Node, y: Tensor, gradient: np.ndarray, values: Values) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Run an operator that only moves values on their numbers instead, to see where each of its results came from."""
    operands = list(dict.fromkeys(reals(node.inputs)))
    ends = np.cumsum([1] + [x.size for x in operands])  # 0 stands for padding
    numbers = {
        x: np.arange(end, end + x.size, dtype=np.int32).reshape(x.shape) for x, end in zip(operands, ends, strict=False)
    }
    numbered = replace(
        node,
        inputs=tuple(replace(x, dtype=numbers[x].dtype) if x in numbers else x for x in node.inputs),
        outputs=tuple(replace(each, dtype=np.dtype(np.int32)) for each in node.outputs),
    )
    arrays = [x and numbers.get(x, values.get(x, x.data)) for x in node.inputs]
    origins = ops.evaluate(numbered, arrays)[node.outputs.index(y)]
    sums = np.bincount(origins.ravel(), gradient.ravel(), ends[-1]).astype(FLOAT32)
    yield from ((x, sums[numbers[x]]) for x in operands)


def _resampled(gradient: np.ndarray, shape: Shape) -> np.ndarray:
    """A gradient in another shape, summed or shared out along each axis: that undoes broadcasting, pools and means."""
    if gradient.size == np.prod(shape):
        return gradient.reshape(shape)
    sizes = (1,) * (gradient.ndim - len(shape)) + shape
    gradient = gradient.reshape((1,) * (len(shape) - gradient.ndim) + gradient.shape)
    for axis, (old, new) in enumerate(zip(gradient.shape, sizes, strict=True)):
        starts = np.arange(new) * old // new
        if new < old:
            gradient = np.add.reduceat(gradient, starts, axis)
        elif new > old:
            gradient = gradient.take(starts, axis) * np.float32(old / new)
    return gradient.reshape(shape)
