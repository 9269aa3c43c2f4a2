"""Seeds that reach the kernels, patterns and passes that no case of one small node does.

tests/delegate/test_guards.py fails if a kernel is reached by no seed at all.
"""

import numpy as np

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import STRING, Quantization
from tests.cases.weighted import Layer
from tests.delegate.methods.layers import layer_case
from tests.delegate.patterns.nets import Net
from tests.runtime import sequences
from tools.harness.layers import RELU, Layers

SHARES = {"float32": None, "int8": Quantization.of(2**-8, -128), "int16": Quantization.of(2**-15)}


def attention(dtype, queries=9, dynamic_range=False):
    n, scale = Net(dtype), SHARES[dtype]
    scores = n.BatchMatmul(n.source(2, queries, 12), n.source(2, 19, 12), adj_y=True, scale=n.scale())
    shares = n.Softmax(n.Add(scores, n.source(queries, 19)), beta=1.0, scale=scale)
    y = n.BatchMatmul(shares, n.source(2, 19, 7), scale=n.scale())
    if dynamic_range:
        y = n.FullyConnected(y, n.constant(np.eye(7, dtype="int8"), Quantization.of(1)))
    return write(n.graph(y))


def jax_attention(dtype, form):
    """Two heads of keys, each for three heads of 5 queries. The scores are transposed on both sides of the softmax."""
    n = Net(dtype)
    q, k, v, scale = n.source(2, 5 * 3, 12), n.source(2, 19, 12), n.source(2, 19, 8), n.scale()
    wide = scale and Quantization.of(scale.scale * 9, scale.zero_point)
    if form == "keys first":
        scores = n.Reshape(n.BatchMatmul(k, q, adj_y=True, scale=wide), [2, 19, 5, 3])
        scores = n.Transpose(n.Add(n.Transpose(scores, [0, 3, 2, 1]), n.source(3, 1, 19), scale=wide), [1, 0, 2, 3])
    else:
        scores = n.Transpose(n.Reshape(n.BatchMatmul(q, k, adj_y=True, scale=wide), [2, 5, 3, 19]), [2, 0, 1, 3])
    scores = n.Add(scores, n.source(5, 19), scale=wide)
    if form == "shifted":
        lowest = n.constant(np.array(np.finfo("float32").min if wide is None else -128, dtype), wide)
        top = n.Maximum(n.ReduceMax(scores, [3]), lowest, scale=wide)
        scores = n.Sub(scores, n.Reshape(top, [3, 2, 5, 1]), scale=wide and Quantization.of(0.1, 120))
    shares = n.Reshape(n.Transpose(n.Softmax(scores, beta=0.3, scale=SHARES[dtype]), [1, 3, 2, 0]), [2, 19, 15])
    y = n.BatchMatmul(n.Transpose(v, [0, 2, 1]), shares, scale=scale)
    return n.graph(n.Transpose(n.Reshape(y, [2, 8, 5, 3]), [2, 0, 3, 1]))


def dilated(depthwise, shape=(2, 13, 15, 17)):
    """Its windows lie partly in the padding on every side."""
    n, channels = Net(), shape[-1]
    options = {
        "padding": ops.Padding.SAME,
        "stride_h": 1,
        "stride_w": 1,
        "dilation_h_factor": 4,
        "dilation_w_factor": 6,
    }
    op = ops.DepthwiseConv2D(depth_multiplier=1, **options) if depthwise else ops.Conv2D(**options)
    weights = n.weights(1 if depthwise else channels, 3, 3, channels)
    return n.graph(n.apply(op, n.source(*shape), weights, n.weights(channels)))


def layer_norm():
    n, last = Net(), np.int32([-1])
    centred = n.Sub(x := n.source(5, 21), n.Mean(x, last, keep_dims=True))
    variance = n.Mean(n.Mul(centred, centred), last, keep_dims=True)
    return write(n.graph(n.Mul(n.Mul(centred, n.Rsqrt(n.Add(variance, np.float32(1e-3)))), n.weights(21))))


class QuantizedNorm(Net):
    """The converters' spellings, with scales that suit values up to 4."""

    def __init__(self, dtype, shape):
        super().__init__(dtype)
        self.x, self.gamma, self.beta = self.source(*shape), self.number(1, shape[-1]), self.number(0, shape[-1])

    def scale(self):
        scale = super().scale()
        return Quantization.of(scale.scale, scale.zero_point + 128) if self.dtype == "uint8" else scale

    def number(self, centre, *shape):
        scale = self.scale()
        values = (centre + self.random.uniform(-0.5, 0.5, shape) * bool(shape)) / scale.scale + scale.zero_point
        return self.constant(np.round(values).astype(self.dtype), scale)

    def mean(self, x, keep_dims=True):
        return self.Mean(x, np.int32([-1]), keep_dims=keep_dims, scale=self.scale())

    def through_floats(self, op, *inputs):
        """As converters write what a type lacks."""
        y = self.apply(op, *(self.apply(ops.Dequantize(), x, dtype="float32") for x in inputs))
        return self.apply(ops.Quantize(), y, dtype=self.dtype, quantization=self.scale())

    def squares(self, x, mean):
        lacks = self.dtype != "int8"
        return self.through_floats(ops.SquaredDifference(), x, mean) if lacks else self.SquaredDifference(x, mean)

    def inverse(self, variance):
        spread = self.Add(variance, self.number(0.2))
        return self.through_floats(ops.Rsqrt(), spread) if self.dtype == "uint8" else self.Rsqrt(spread)

    def pytorch(self, x, affine=True):
        def column(statistic):
            return self.Reshape(statistic, np.int32([*x.shape[:-1], 1]))

        mean = self.mean(x, False)
        inverse = self.inverse(self.mean(self.squares(x, column(mean)), False))
        y = self.Add(self.Mul(x, column(inverse)), column(self.Sub(self.number(0), self.Mul(inverse, mean))))
        return self.Add(self.Mul(y, self.gamma), self.beta) if affine else y

    def keras(self, x):
        gain = self.Mul(self.inverse(self.mean(self.squares(x, mean := self.mean(x)))), self.gamma)
        return self.Add(self.Mul(x, gain), self.Sub(self.beta, self.Mul(mean, gain)))

    def onnx(self, x):
        return self.rms(self.Sub(x, self.mean(x)))

    def rms(self, x):
        return self.Mul(self.Mul(x, self.inverse(self.mean(self.Mul(x, x)))), self.gamma)


def quantized_norm(dtype):
    n = QuantizedNorm(dtype, (5, 21))
    return write(n.graph(n.pytorch(n.x)))


def rotary(dtype):
    n = Net(dtype)
    x, scale = n.Transpose(n.source(1, 7, 3, 32), [0, 2, 1, 3]), n.scale()
    a, b, cos, sin = n.take(x, 3, 0, 16), n.take(x, 3, 16, 32), n.source(7, 16), n.source(7, 16)
    parts = n.Sub(n.Mul(a, cos), n.Mul(b, sin), scale=scale), n.Add(n.Mul(b, cos), n.Mul(a, sin), scale=scale)
    return write(n.graph(n.Concatenation(*parts, axis=3)))


def softmax(*shape):
    n = Net("int8")
    return write(n.graph(n.Softmax(n.source(*shape), beta=1.0, scale=Quantization.of(2**-8, -128))))


def convolution(kind, shape, channels, kernel):
    net = Layers()
    return net.file(net.conv(net.input(shape), channels, kernel), kind)


def two_convolutions(kind, shape, channels):
    net = Layers()
    return net.file(net.conv(net.conv(net.input(shape), channels, 3), 16, 3, stride=2), kind)


def banded():
    """The expanded tensors pass through a thread's scratch, a few rows at a time."""
    net = Layers()
    return net.file(net.conv(net.depthwise(net.conv(net.input((1, 44, 30, 4)), 48, activation=RELU)), 4))


def rectified_int16():
    net = Layers()
    return net.file(net.conv(net.conv(net.input((1, 5, 7, 4)), 136, activation=RELU), 129), "16x8")


def channels(net, x, start, stop):
    return net.apply(ops.Slice(), x, np.int32([0, 0, 0, start]), np.int32([-1, -1, -1, stop - start]))


def joined(net, *parts):
    return net.apply(ops.Concatenation(axis=3), *parts)


def split_stage(kind, width):
    """As in YOLO: half of the channels pass through a residual block, and all that was made is joined."""
    net = Layers()
    x = net.conv(net.input((1, 13, 10, 4)), 2 * width)
    first, second = channels(net, x, 0, width), channels(net, x, width, 2 * width)
    third = net.apply(ops.Add(), second, net.conv(net.conv(second, width, 3), width, 3))
    return net.file(net.conv(joined(net, first, second, third, net.depthwise(third)), 6), kind)


def short_rows():
    n = Net()
    return write(n.graph(n.Mul(n.source(9, 9, 5), n.weights(5))))


def filtered_words():
    """Compiled nodes before and after a shape that depends on values, which picks among strings."""
    b = Builder()
    x = b.input((6,))
    places = b.apply(ops.Where(), b.apply(ops.Greater(), x, np.float32(0), dtype=bool), dtype="int64", shape=(1, 1))
    kept, words = (b.apply(ops.GatherNd(), source, places, shape=(1,)) for source in (x, b.input((6,), STRING)))
    return write(b.graph([b.apply(ops.Exp(), kept), b.apply(ops.Equal(), words, b.constant(["a"]), dtype=bool)]))


def seeds():
    yield "dilated_depthwise", write(dilated(depthwise=True))
    yield "attention_float32", attention("float32")
    yield "attention_int8", attention("int8")
    yield "attention_int16", attention("int16")
    yield "attention_shifted", write(jax_attention("int8", "shifted"))
    yield "attention_transposed", write(jax_attention("float32", "keys first"))
    yield "attention_of_one_token", attention("float32", queries=1)
    yield "attention_in_16_bits", attention("float32", queries=30, dynamic_range=True)
    yield "layer_norm", layer_norm()
    yield "layer_norm_int8", quantized_norm("int8")
    yield "layer_norm_int16", quantized_norm("int16")
    yield "rotary_float32", rotary("float32")
    yield "rotary_int8", rotary("int8")
    yield "long_softmax", softmax(2, 333)
    yield "short_softmax", softmax(1100, 5)
    yield "winograd_float32", convolution("fp32", (1, 13, 14, 32), 32, 3)
    yield "winograd_int8", convolution("qs8", (1, 24, 23, 64), 64, 3)
    yield "large_dynamic_range_image", convolution("dynamic8", (1, 70, 70, 8), 8, 3)
    yield "split_bytes", convolution("16x8", (2, 3, 4, 250), 5, 3)
    yield "rectified_int16", rectified_int16()
    yield "winograd_int4", write(layer_case("conv", "int8", Layer(size=(40, 40), depth=48, channels=48, bits=4)).graph)
    yield "two_dynamic_range_images", two_convolutions("dynamic8", (1, 65, 65, 2), 8)
    yield "many_images", convolution("qs8", (21, 4, 4, 3), 5, 3)
    yield "short_rows", short_rows()
    yield "banded", banded()
    yield "split_stage", split_stage("qs8", 16)
    yield "filtered_words", filtered_words()
    open_lengths = sequences.ANY_TYPE
    yield (
        "open_length_int8",
        write(sequences.graph_of(open_lengths["strided"] + open_lengths["a pooled head"], np.int8)),
    )
    yield "open_length_attention", write(sequences.graph_of(open_lengths["attention"]))
    yield "open_length_slices", write(sequences.graph_of(sequences.FLOAT_ONLY["slices from both ends"]))
    yield "strassen", convolution("qs8", (1, 10, 20, 256), 192, 1)
    yield "inner_product", convolution("qs8", (1, 3, 4, 40), 96, 1)
