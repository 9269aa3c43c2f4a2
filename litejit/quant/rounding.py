"""Fitting each layer's integer weights and bias to the inputs that the integer layers before it really give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from litejit import ops
from litejit.graph import Node, Tensor
from litejit.ops.dtypes import FLOAT32
from litejit.quant.layers import Layer, step_limits

_PATCHES = 4096  # over the whole sample
_VALUES = 2**22  # in all those patches
_DEEPEST = 2048  # a longer patch would take a large matrix, and more data than there is
_BLOCK = 64  # columns whose errors reach the others in one product
_SPARSEST = 2  # weights in a row for each patch seen; beyond it, only the bias is fitted
_DAMPING = 0.05
_RIDGE = 8  # how strongly the weights are held to the float ones, for each weight per patch seen


def fit(
    layer: Layer, x: Tensor, exact: Sequence[np.ndarray], stored: Sequence[np.ndarray], typical: bool = True
) -> Node:
    """The integer node whose sums on the `stored` values of `x` are closest to the float layer's on `exact`.

    On inputs that are not `typical` only the rounding and the bias are fitted; regression would overfit them.
    """
    places = _places(layer, len(exact))
    wanted, given = (
        _patches(layer, exact, places),
        ops.dequantize(_patches(layer, stored, places, x.quant.zero_point), x),
    )
    groups, count, depth = given.shape
    rows = layer.rows.reshape(groups, -1, depth)
    wanted_means, given_means = (np.full((1, count), 1 / count, FLOAT32) @ patches for patches in (wanted, given))
    if learnable := depth <= min(_DEEPEST, _SPARSEST * count):
        centred = given - given_means
        covariance = centred.swapaxes(1, 2) @ centred
    if learnable and typical:
        # Ridge regression: what the rounded inputs can predict of the error that they carry is taken off.
        predictors = _damped(covariance, _RIDGE * depth / count + 1e-3)
        correction = np.linalg.solve(predictors, centred.swapaxes(1, 2) @ ((wanted - given) @ rows.swapaxes(1, 2)))
        layer = replace(layer, rows=layer.rows + correction.swapaxes(1, 2).reshape(layer.rows.shape))
    quantization = layer.weight_quantization(x)
    scales = np.broadcast_to(quantization.scales, len(layer.rows)).reshape(groups, -1, 1)
    steps = layer.rows.reshape(rows.shape) / scales
    if learnable:
        steps = _round_with_feedback(
            steps, _damped(covariance, _DAMPING + depth / count), step_limits(x.dtype, quantization)
        )
    rounded = np.rint(steps) * scales
    misses = wanted_means @ rows.swapaxes(1, 2) - given_means @ rounded.swapaxes(1, 2)
    return replace(layer, rows=rounded.reshape(layer.rows.shape), bias=layer.bias + misses.ravel()).integer_node(
        x, quantization
    )


def _places(layer: Layer, inputs: int) -> list[np.ndarray]:
    """For each input, the output positions at which the layer is fitted."""
    rng = np.random.default_rng(0)
    positions = layer.node.output.size // len(layer.rows)
    groups = len(layer.grouped(layer.rows))
    patches = min(_PATCHES, _VALUES // (groups * layer.rows.shape[1]))
    return [rng.choice(positions, min(positions, max(1, patches // inputs)), replace=False) for _ in range(inputs)]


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


def _round_with_feedback(steps: np.ndarray, covariance: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    """Round one column at a time, letting those still free make up for the errors of those already fixed.

    With covariance = L L^T, the error of the sums is |E L|^2 for the weights' errors E. L is lower triangular, so,
    going from the last column to the first, column j can cancel all that the later ones put into entry j of E L.
    """
    order = np.einsum("gii->i", covariance).argsort()  # the inputs of most variance come first, while most are free
    factor = np.linalg.cholesky(covariance[:, order][:, :, order])
    feedback = (factor / np.einsum("gii->gi", factor)[:, None, :]).swapaxes(1, 2).astype(FLOAT32, order="C")
    ideal = steps.swapaxes(1, 2)[:, order].astype(FLOAT32, order="C")
    errors = np.zeros_like(ideal)
    for stop in range(len(order), 0, -_BLOCK):
        start = max(0, stop - _BLOCK)
        targets = ideal[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        for j in reversed(range(start, stop)):
            target = targets[:, j - start] + (feedback[:, j, None, j:stop] @ errors[:, j:stop])[:, 0]
            errors[:, j] = ideal[:, j] - np.rint(target).clip(*limits)
    return np.rint(ideal - errors)[:, order.argsort()].swapaxes(1, 2)
