"""Seeded models with an open length, made of the operators that converters write for them."""

import numpy as np

from litejit import ops
from litejit.graph import Tensor

from .layers import RELU, Layers

WINDOW, HOP, SUBFRAME, FOURIER, MELS = 400, 160, 80, 512, 64
WIDTH, HEADS, DEPTH, WORDS, POSITIONS = 256, 4, 4, 2000, 512


class Sequences(Layers):
    def size(self, x: Tensor, axis: int) -> Tensor:
        index = np.int32([axis])
        shape = self.apply(ops.ShapeOf(), x, dtype=np.int32)
        return self.apply(ops.StridedSlice(shrink_axis_mask=1), shape, index, index + 1, np.int32([1]))

    def vector(self, *sizes: Tensor | int) -> Tensor:
        parts = (size if isinstance(size, Tensor) else np.int32(size) for size in sizes)
        return self.apply(ops.Pack(values_count=len(sizes)), *parts)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self.apply(ops.Reshape(), x, np.int32(shape))

    def project(self, x: Tensor, channels: int) -> Tensor:
        return self._weighted(ops.FullyConnected(keep_num_dims=True), x, (channels, x.shape[-1]), channels)

    def layer_norm(self, x: Tensor) -> Tensor:
        mean = self.apply(ops.Mean(keep_dims=True), x, np.int32([2]))
        variance = self.apply(ops.Mean(keep_dims=True), self.apply(ops.SquaredDifference(), x, mean), np.int32([2]))
        factor = self.apply(ops.Rsqrt(), self.apply(ops.Add(), variance, np.float32(1e-6)))
        normal = self.apply(ops.Mul(), self.apply(ops.Sub(), x, mean), factor)
        scaled = self.apply(ops.Mul(), normal, 1 + self.noise(x.shape[-1], spread=0.1))
        return self.apply(ops.Add(), scaled, self.noise(x.shape[-1], spread=0.1))

    def attention(self, x: Tensor, bias: Tensor | None, count: int) -> Tensor:
        width = x.shape[-1]

        def heads(y: Tensor) -> Tensor:
            sizes = self.vector(self.size(y, 0), self.size(y, 1), count, width // count)
            split = self.apply(ops.Reshape(), y, sizes, shape=(*y.shape[:2], count, width // count))
            return self.transpose(split, 0, 2, 1, 3)

        queries, keys, values = (heads(self.project(x, width)) for _ in range(3))
        scores = self.apply(ops.BatchMatmul(adj_y=True), queries, keys)
        scores = self.apply(ops.Mul(), scores, np.float32((width // count) ** -0.5))
        scores = self.apply(ops.Add(), scores, bias) if bias else scores
        mixed = self.apply(ops.BatchMatmul(), self.apply(ops.Softmax(beta=1.0), scores), values)
        joined = self.transpose(mixed, 0, 2, 1, 3)
        sizes = self.vector(self.size(joined, 0), -1, width)
        return self.project(self.apply(ops.Reshape(), joined, sizes, shape=x.shape), width)


def pooled_head(kind: str, length: int = 1000) -> bytes:
    """Strided 1-D convolutions, a mean over time and a dense layer, as Keras's Conv1D layers are converted."""
    net = Sequences()
    x = net.input((1, length, 40), signature=(1, -1, 40))
    for channels, kernel, stride in (64, 5, 2), (64, 3, 1), (128, 3, 2), (128, 3, 1), (128, 3, 2):
        image = net.apply(ops.ExpandDims(), x, np.int32(-3))
        x = net.conv(image, channels, (1, kernel), stride=(1, stride), activation=RELU)
        x = net.apply(ops.Squeeze(squeeze_dims=(-3,)), x)
    scores = net.dense(net.dense(net.apply(ops.Mean(), x, np.int32([1])), 64, RELU), 12)
    return net.file(scores, kind)


def front_end(kind: str, length: int = 16000) -> bytes:
    """A log-mel spectrogram, clipped to 80 dB below its peak. `kind` is how its spectrum is made: fourier or conv."""
    net = Sequences()
    samples = net.input((1, length), signature=(1, -1))
    power = (_fourier_power if kind == "fourier" else _convolved_power)(net, samples)
    mel = net.apply(ops.BatchMatmul(), power, np.abs(net.noise(FOURIER // 2 + 1, MELS)))
    decibels = net.apply(
        ops.Mul(), net.apply(ops.Log(), net.apply(ops.Maximum(), mel, np.float32(1e-10))), np.float32(4.343)
    )
    peak = net.apply(ops.ReduceMax(), decibels, np.int32(range(len(decibels.shape))))
    return net.file(net.apply(ops.Maximum(), decibels, net.apply(ops.Sub(), peak, np.float32(80))))


def _fourier_power(net: Sequences, samples: Tensor) -> Tensor:
    """As `tf.signal.stft` does it: each frame is gathered from subframes, whose length divides its own and the hop."""
    one, length = np.int32(1), net.size(samples, 1)
    subframes, frames = samples.shape[1] // SUBFRAME, 1 + (samples.shape[1] - WINDOW) // HOP
    subframe_count = net.apply(ops.FloorDiv(), length, np.int32(SUBFRAME))
    hops = net.apply(ops.FloorDiv(), net.apply(ops.Sub(), length, np.int32(WINDOW)), np.int32(HOP))
    frame_count = net.apply(ops.Maximum(), net.apply(ops.Add(), hops, one), np.int32(0))
    end = net.vector(1, net.apply(ops.Mul(), subframe_count, np.int32(SUBFRAME)))
    bounds = np.int32([0, 0]), end, np.int32([1, 1])
    whole = net.apply(ops.StridedSlice(), samples, *bounds, shape=(1, subframes * SUBFRAME))
    parts = net.apply(ops.Reshape(), whole, net.vector(1, subframe_count, SUBFRAME), shape=(1, subframes, SUBFRAME))
    numbers = net.apply(ops.Range(), np.int32(0), frame_count, one, shape=(frames,))
    firsts = net.apply(ops.Mul(), numbers, np.int32(HOP // SUBFRAME))
    column = net.apply(ops.Reshape(), firsts, net.vector(frame_count, 1), shape=(frames, 1))
    indices = net.apply(ops.Add(), column, np.int32([range(WINDOW // SUBFRAME)]))
    gathered = net.apply(ops.Gather(axis=1), parts, indices)
    framed = net.apply(ops.Reshape(), gathered, net.vector(1, frame_count, WINDOW), shape=(1, frames, WINDOW))
    windowed = net.apply(ops.Mul(), framed, np.hanning(WINDOW).astype(np.float32))
    padded = net.apply(ops.Pad(), windowed, np.int32([[0, 0], [0, 0], [0, FOURIER - WINDOW]]))
    rows = net.apply(ops.ExpandDims(), padded, np.int32(-2))
    spectrum = net.apply(ops.Rfft2D(), rows, np.int32([1, FOURIER]), dtype=np.complex64)
    magnitude = net.apply(ops.ComplexAbs(), net.apply(ops.Squeeze(squeeze_dims=(-2,)), spectrum), dtype=np.float32)
    return net.apply(ops.Square(), magnitude)


def _convolved_power(net: Sequences, samples: Tensor) -> Tensor:
    """As torchlibrosa does it: one strided convolution for the real parts, and one for the imaginary parts."""
    image = net.reshape(samples, 1, 1, -1, 1)
    angles = np.outer(np.arange(FOURIER // 2 + 1), np.arange(FOURIER)) * (2 * np.pi / FOURIER)
    op, squares = ops.Conv2D(padding=ops.Padding.VALID, stride_h=1, stride_w=HOP), []
    for wave in np.cos, np.sin:
        weights = np.float32(wave(angles) * np.hanning(FOURIER))[:, None, :, None]
        part = net.apply(op, image, weights, np.zeros(len(weights), np.float32))
        squares.append(net.apply(ops.Mul(), part, part))
    return net.apply(ops.Add(), *squares)


def transformer(kind: str, length: int = 64) -> bytes:
    net = Sequences()
    return net.file(encoder(net, length, WIDTH, HEADS, DEPTH), kind)


def encoder(net: Sequences, length: int, width: int, heads: int, depth: int) -> Tensor:
    """Like BERT, from ids and a mask to a vector for each token."""
    ids, mask = (net.input((1, length), np.int32, name=name, signature=(1, -1)) for name in ("ids", "mask"))
    bounds = np.int32([0, 0]), net.vector(net.size(ids, 1), 0), np.int32([1, 1])
    positions = net.apply(ops.StridedSlice(end_mask=2), net.noise(POSITIONS, width), *bounds, shape=(length, width))
    x = net.layer_norm(net.apply(ops.Add(), net.apply(ops.Gather(), net.noise(WORDS, width), ids), positions))
    ignored = net.apply(ops.Sub(), np.float32(1), net.apply(ops.Cast(), net.reshape(mask, 1, 1, 1, -1), dtype="f4"))
    bias = net.apply(ops.Mul(), ignored, np.float32(-10000))
    for _ in range(depth):
        x = net.layer_norm(net.apply(ops.Add(), x, net.attention(x, bias, heads)))
        hidden = net.apply(ops.Gelu(), net.project(x, 4 * width))
        x = net.layer_norm(net.apply(ops.Add(), x, net.project(hidden, width)))
    return x
