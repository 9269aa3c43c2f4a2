"""Small float transformers over tokens, with the outliers and the spellings that converted ones have."""

import numpy as np

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Module, Signature

WIDTH, LENGTH, WORDS = 32, 8, 50
OUTLIER = np.float32([40] + [1] * (WIDTH - 1))


class Transformer(Builder):
    def __init__(self, length=LENGTH):
        super().__init__()
        self.rng = np.random.default_rng(0)
        shape, signature = (1, length or 1), None if length else (1, -1)
        self.tokens, self.kept = (self.input(shape, np.int32, None, name, signature) for name in ("tokens", "kept"))
        self.table = self.draw(WORDS, WIDTH)

    def draw(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def dense(self, x, channels, gains=1):
        weights = self.draw(channels, x.shape[-1]) / np.float32(x.shape[-1] ** 0.5)
        return self.apply(ops.FullyConnected(keep_num_dims=True), x, weights, self.draw(channels) * gains)

    def embedded(self):
        tokens = self.apply(ops.Reshape(), self.tokens, np.int32([-1]))
        rows = self.apply(ops.EmbeddingLookup(), tokens, self.table, dtype=np.float32)
        return self.apply(ops.Reshape(), rows, np.int32([1, -1, WIDTH]))

    def mean(self, x):
        return self.apply(ops.Mean(keep_dims=True), x, np.int32([2]))

    def layer_norm(self, x):
        """As Keras' is converted: x * (gamma * factor) + (beta - mean * gamma * factor)."""
        mean = self.mean(x)
        variance = self.mean(self.apply(ops.SquaredDifference(), x, mean))
        factor = self.apply(ops.Rsqrt(), self.apply(ops.Add(), variance, np.float32([1e-5])))
        factor = self.apply(ops.Mul(), factor, 1 / OUTLIER + np.float32(0.01) * self.draw(WIDTH))
        shift = self.apply(ops.Sub(), np.float32(0.1) * self.draw(WIDTH), self.apply(ops.Mul(), mean, factor))
        return self.apply(ops.Add(), self.apply(ops.Mul(), x, factor), shift)

    def rms_norm(self, x):
        """As PyTorch's is converted, but for the division."""
        power = self.apply(ops.Mean(), self.apply(ops.Mul(), x, x), np.int32([2]))
        power = self.apply(ops.Reshape(), self.apply(ops.Add(), power, np.float32([1e-5])), np.int32([1, -1, 1]))
        return self.apply(ops.Mul(), self.apply(ops.Div(), x, self.apply(ops.Sqrt(), power)), 3 / OUTLIER)

    def masked(self, scores, style):
        kept = self.apply(ops.Cast(), self.kept, dtype=np.float32 if style == "product" else bool)
        if style == "product":
            mask = self.apply(ops.Mul(), self.apply(ops.Sub(), np.float32([1]), kept), np.float32([-1e9]))
        elif style == "infinity":
            mask = self.apply(ops.SelectV2(), kept, np.float32([0]), np.float32([-np.inf]), dtype=np.float32)
        else:
            return self.apply(ops.SelectV2(), kept, scores, np.float32([np.finfo(np.float32).min]), dtype=np.float32)
        return self.apply(ops.Add(), scores, mask)

    def attention(self, x, style):
        q, k, v = (self.dense(x, WIDTH) for _ in range(3))
        scores = self.apply(ops.Mul(), self.apply(ops.BatchMatmul(adj_y=True), q, k), np.float32([WIDTH**-0.5]))
        weights = self.apply(ops.Softmax(beta=1.0), self.masked(scores, style))
        return self.dense(self.apply(ops.BatchMatmul(), weights, v), WIDTH, OUTLIER)

    def feed_forward(self, x):
        return self.dense(self.apply(ops.Gelu(), self.dense(x, 2 * WIDTH)), WIDTH)


def _file(**graphs):
    signatures = {
        key: Signature(at, {"tokens": 0, "kept": 1}, {"y": graph.outputs[0].index})
        for at, (key, graph) in enumerate(graphs.items())
    }
    return write(Module(tuple(graphs.values()), signatures))


def _pre_norm(length, style, norm, tied=False):
    net = Transformer(length)
    x, norm = net.embedded(), getattr(net, norm)
    x = net.apply(ops.Add(), x, net.attention(norm(x), style))
    x = norm(net.apply(ops.Add(), x, net.feed_forward(norm(x))))
    return net.graph(net.apply(ops.FullyConnected(keep_num_dims=True), x, net.table) if tied else net.dense(x, 6))


def pre_norm(style="infinity", norm="layer_norm", length=LENGTH):
    """A `length` of None is open."""
    return _file(serve=_pre_norm(length, style, norm))


def post_norm():
    """As BERT: what a norm gives goes on to the next sum."""
    net = Transformer()
    x = net.layer_norm(net.embedded())
    x = net.layer_norm(net.apply(ops.Add(), x, net.attention(x, "product")))
    return _file(serve=net.graph(net.layer_norm(net.apply(ops.Add(), x, net.feed_forward(x)))))


def language_model():
    """Two signatures with the same weights, whose last layer is the embedding table."""
    lengths = {"serve": LENGTH, "longer": 2 * LENGTH}
    return _file(**{key: _pre_norm(length, "choice", "rms_norm", tied=True) for key, length in lengths.items()})


def inputs(count=24, seed=1, length=LENGTH):
    rng = np.random.default_rng(seed)
    kept = np.arange(length) < rng.integers(2, length + 1, (count, 1, 1))
    return [{"tokens": rng.integers(0, WORDS, (1, length), np.int32), "kept": mask.astype(np.int32)} for mask in kept]
