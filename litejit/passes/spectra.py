"""The decompositions of complex products, Fourier transforms and the operators on sound."""

from __future__ import annotations

import math

import numpy as np

from litejit import ops
from litejit.graph import Node, Tensor
from litejit.ops.audio import ENERGY_FLOOR, AudioSpectrogram, Mfcc
from litejit.ops.checks import integers
from litejit.ops.dtypes import COMPLEX64, FLOAT32
from litejit.passes.nodes import LARGEST, Parts, constant

_LONGEST_FRAME = 2**16
_TALLEST_TRANSFORM = 256  # rows, past which a product with the Fourier matrix is slower than NumPy's transform


def _pairs(parts: Parts, x: Tensor) -> Tensor:
    """Complex numbers as floats, with one more axis."""
    return parts.apply(ops.Bitcast(), x, dtype=FLOAT32, shape=(*x.shape, 2))


def _swapped(parts: Parts, pairs: Tensor) -> Tensor:
    return parts.apply(ops.ReverseV2(), pairs, [len(pairs.shape) - 1])


def complex_product(node: Node, parts: Parts) -> list[Node] | None:
    """a * b = a * real(b) + (i * a) * imag(b)."""
    if node.output.dtype != COMPLEX64:
        return None
    a, b = sorted(map(node.input, (0, 1)), key=lambda x: x.constant)
    pairs, shape = _pairs(parts, a), (*b.shape, 1)
    real, imaginary = (parts.reshape(parts.apply(op, b, dtype=FLOAT32), *shape) for op in (ops.Real(), ops.Imag()))
    turned = parts.apply(ops.Mul(), parts.apply(ops.Mul(), _swapped(parts, pairs), [-1.0, 1.0]), imaginary)
    total = parts.apply(ops.Add(), turned, parts.apply(ops.Mul(), pairs, real))
    parts.add(ops.Bitcast(), [total], node.output)
    return parts


def fourier(node: Node, parts: Parts) -> list[Node] | None:
    """The rows' transforms, and then those of the columns as a product with the Fourier matrix."""
    x, (height, width) = node.input(), integers(node.input(1))
    if not 1 < height <= _TALLEST_TRANSFORM:
        return None
    x = parts.crop(x, len(x.shape) - 2, range(min(height, x.shape[-2])))
    count, rows = math.prod(x.shape[:-2]), x.shape[-2]
    spectra = parts.apply(ops.Rfft2D(), parts.reshape(x, count, rows, 1, x.shape[-1]), [1, width], dtype=COMPLEX64)
    pairs = _pairs(parts, spectra)
    both = parts.apply(ops.Concatenation(1), pairs, parts.apply(ops.Mul(), _swapped(parts, pairs), [1.0, -1.0]))
    angles = np.outer(np.arange(height), np.arange(rows)) * (2 * math.pi / height)
    matrix = constant(np.hstack([np.cos(angles), np.sin(angles)]))
    product = parts.apply(ops.BatchMatmul(), matrix, parts.reshape(both, count, 2 * rows, 2 * spectra.shape[-1]))
    parts.add(ops.Bitcast(), [product], node.output)
    return parts


def spectrogram(node: Node[AudioSpectrogram], parts: Parts) -> list[Node] | None:
    op, (samples, channels), frames = node.op, node.input().shape, node.output.shape[1]
    if op.fft_length > _LONGEST_FRAME:
        return None
    run = math.gcd(op.window_size, op.stride)  # frames are gathered in runs of this many samples
    x = parts.apply(ops.Transpose(), parts.crop(node.input(), 0, range(samples - samples % run)), [1, 0])
    picks = np.arange(frames)[:, None] * (op.stride // run) + np.arange(op.window_size // run)
    x = parts.apply(ops.Gather(axis=1), parts.reshape(x, channels, samples // run, run), picks)
    x = parts.apply(ops.Mul(), parts.reshape(x, channels, frames, 1, op.window_size), op.window)
    x = parts.apply(ops.ComplexAbs(), parts.apply(ops.Rfft2D(), x, [1, op.fft_length], dtype=COMPLEX64), dtype=FLOAT32)
    x = parts.apply(ops.Square(), x) if op.magnitude_squared else x
    parts.add(ops.Reshape(new_shape=node.output.shape), [x], node.output)
    return parts


def cepstrum(node: Node[Mfcc], parts: Parts) -> list[Node] | None:
    x, rate, y, bands = node.input(0), node.input(1), node.output, node.op.filterbank_channel_count
    largest = bands * max(x.shape[2], y.shape[2], math.prod(y.shape[:2]))
    if not rate.constant or rate.value.item() <= 0 or largest > LARGEST:
        return None
    bins = node.op.bins(node, rate.value.item())
    if bins is None:
        parts.add(ops.BroadcastTo(), [0.0, y.shape], y)
    if not bins:
        return parts or None
    dense, bank = ops.FullyConnected(keep_num_dims=True), node.op.filter_bank(node, rate.value.item(), bins)
    energies = parts.apply(dense, parts.apply(ops.Sqrt(), parts.crop(x, 2, bins)), bank.T, None)
    logarithms = parts.apply(ops.Log(), parts.apply(ops.Maximum(), constant(ENERGY_FLOOR), energies))
    parts.add(dense, [logarithms, node.op.cosines.T, None], y)
    return parts
