"""Fitting each layer's integer weights and bias to the inputs that the integer layers before it really give."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.grids import WeightGrid
from litejit.quant.layers import Layer, Rounded
from litejit.quant.running import real

_PATCHES = 4096  # over the whole sample
_VALUES = 2**22  # in all those patches
_DEEPEST = 2048  # a longer patch would take a large matrix, and more data than there is
_BLOCK = 64  # columns whose errors reach the others in one product
_SPARSEST = 2  # weights in a row for each patch seen; beyond it, only the bias is fitted
_FOCUS = 0.5  # the part of a fit that follows the importance of positions, such as a class token's
_DAMPING = 0.05
_RIDGE = 8  # how strongly the weights are held to the float ones, for each weight per patch seen


def fit(
    layer: Layer,
    x: Tensor,
    exact: Sequence[np.ndarray],
    stored: Sequence[np.ndarray],
    weights: Callable[[Layer], WeightGrid] | Rounded,
    importance: np.ndarray | None = None,
    regress: bool = True,
) -> Rounded:
    """The layer whose sums on the `stored` values of `x` are closest to the float layer's on `exact`.

    `weights` makes their grid, or else they are rounded already and only the bias is fitted. With `regress`, the
    weights also make up for what they can predict of the error in their input.
    """
    places, shares = _places(layer, len(exact), importance)
    wanted, given = _patches(layer, exact, places), _patches(layer, stored, places, _zero(x))
    given = real(given, x)
    groups, count, depth = given.shape
    wanted_means, given_means = shares.T @ wanted, shares.T @ given

    def columns(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(groups, -1, depth).swapaxes(1, 2)

    def with_rows(rows: np.ndarray) -> Layer:
        """And with the bias that keeps the mean of the sums."""
        misses = wanted_means @ columns(layer.rows) - given_means @ columns(rows)
        return replace(layer, rows=rows, bias=layer.bias + misses.ravel())

    if isinstance(weights, Rounded) or depth > min(_DEEPEST, _SPARSEST * count):
        rounded = weights if isinstance(weights, Rounded) else Rounded.nearest(layer, weights(layer))
        return Rounded(with_rows(rounded.layer.rows), rounded.grid, with_rows(layer.rows))

    centred, target = given - given_means, layer.rows
    weighted = (centred * shares).swapaxes(1, 2)
    covariance = weighted @ centred
    if regress:
        # Ridge regression: what the rounded inputs can predict of the error that they carry is taken off.
        predictors = _damped(covariance, _RIDGE * depth * np.square(shares).sum() + 1e-3)
        correction = np.linalg.solve(predictors, weighted @ ((wanted - given) @ columns(target)))
        target = target + correction.swapaxes(1, 2).reshape(target.shape)
    grid = weights(replace(layer, rows=target))
    scales = columns(np.broadcast_to(grid.scales, target.shape))
    covariance = _damped(covariance, _DAMPING + depth / count)
    rows = _round_with_feedback(columns(target), scales, covariance, grid.limits).swapaxes(1, 2).reshape(target.shape)
    return Rounded(with_rows(rows), grid, with_rows(target))


def _zero(x: Tensor) -> int:
    return x.quant.zero_point if x.quantization else 0


def _places(layer: Layer, inputs: int, importance: np.ndarray | None) -> tuple[list[np.ndarray], np.ndarray]:
    """For each input, the output positions at which the layer is fitted; and as a column, how much each counts."""
    rng = np.random.default_rng(0)
    positions = layer.node.output.size // len(layer.rows)
    groups = len(layer.grouped(layer.rows))
    patches = min(_PATCHES, _VALUES // (groups * layer.rows.shape[1]))
    count = min(positions, max(1, patches // inputs))
    odds = np.full(positions, (1 - _FOCUS) / positions) + (0 if importance is None else _FOCUS * importance)
    odds /= odds.sum()
    places = [rng.choice(positions, count, replace=False, p=odds) for _ in range(inputs)]
    # A position that is nearly always drawn counts by its odds, and the others have had theirs in the draw.
    shares = np.maximum(odds, (count < positions) / count)[np.concatenate(places), None]
    return places, (shares / shares.sum()).astype(FLOAT32)


def _patches(layer: Layer, sample: Sequence[np.ndarray], places: list[np.ndarray], zero: int = 0) -> np.ndarray:
    """The values that the weights meet at these output positions, by group, position and weight."""
    groups, _, taps, inputs = layer.grouped(layer.rows).shape
    patches = np.concatenate([_windows(layer, x, at, zero) for x, at in zip(sample, places, strict=True)])
    return patches.reshape(-1, taps, groups, inputs).transpose(2, 0, 1, 3).reshape(groups, len(patches), -1).copy()


def _windows(layer: Layer, x: np.ndarray, places: np.ndarray, zero: int) -> np.ndarray:
    if isinstance(layer.node.op, ops.FullyConnected):
        return x.reshape(-1, layer.depth)[places]
    rows, columns = layer.node.op.windows(layer.node)
    image, *corner = np.unravel_index(places, layer.node.output.shape[:3])
    i, j = (
        start[:, None] * window.stride + np.arange(window.kernel) * window.dilation - window.before
        for start, window in zip(corner, (rows, columns), strict=True)
    )
    i, j = i[:, :, None], j[:, None, :]
    windows = x[image[:, None, None], i % rows.size, j % columns.size]
    windows[(i < 0) | (i >= rows.size) | (j < 0) | (j >= columns.size)] = zero
    return windows


def _damped(covariance: np.ndarray, share: float) -> np.ndarray:
    """Drawn toward a diagonal, so that what a small sample happens to show is not relied on."""
    variances = np.einsum("gii->gi", covariance)
    extra = share * (variances + variances.mean(axis=1, keepdims=True)) / 2 + 1e-20
    return covariance + extra[:, :, None] * np.eye(covariance.shape[1], dtype=FLOAT32)


def _round_with_feedback(
    weights: np.ndarray, scales: np.ndarray, covariance: np.ndarray, limits: tuple[int, int]
) -> np.ndarray:
    """Round one column at a time, letting those still free make up for the errors of those already fixed.

    With covariance = L L^T, the error of the sums is |E L|^2 for the weights' errors E. L is lower triangular, so,
    going from the last column to the first, column j can cancel all that the later ones put into entry j of E L.
    The weights and their scales are given by group, column and row.
    """
    order = np.einsum("gii->i", covariance).argsort()  # the inputs of most variance come first, while most are free
    factor = np.linalg.cholesky(covariance[:, order][:, :, order])
    feedback = (factor / np.einsum("gii->gi", factor)[:, None, :]).swapaxes(1, 2).astype(FLOAT32, order="C")
    ideal, scales = (values[:, order].astype(FLOAT32, order="C") for values in (weights, scales))
    errors = np.zeros_like(ideal)
    for stop in range(len(order), 0, -_BLOCK):
        start = max(0, stop - _BLOCK)
        targets = ideal[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        for j in reversed(range(start, stop)):
            target = targets[:, j - start] + (feedback[:, j, None, j:stop] @ errors[:, j:stop])[:, 0]
            errors[:, j] = ideal[:, j] - np.rint(target / scales[:, j]).clip(*limits) * scales[:, j]
    return (ideal - errors)[:, order.argsort()]
