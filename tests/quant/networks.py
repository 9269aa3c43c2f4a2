"""Small float models for the quantizer, and what the tests do with them."""

import numpy as np

from litejit import ops
from litejit.format import Builder, read, write
from litejit.graph import Module, Signature, Tensor
from litejit.quant.measure import compare
from litejit.quant.running import real, stored
from tests.reference import Reference

SHAPE = (1, 12, 12, 3)
RELU, RELU6, NONE = ops.Activation.RELU, ops.Activation.RELU6, ops.Activation.NONE


class Network(Builder):
    """A builder that draws its weights. `gains` multiply a layer's output channels, and `undo` divides its inputs."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.x = self.input(SHAPE, name="image", signature=(-1, *SHAPE[1:]))

    def draw(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def conv(self, x, channels, activation=NONE, kernel=1, gains=1.0, undo=1.0, groups=1, **options):
        gains = np.broadcast_to(gains, channels)
        weights = self.draw(channels, kernel, kernel, x.shape[3] // groups) / kernel / (x.shape[3] / groups) ** 0.5
        weights, bias = weights * gains[:, None, None, None] / undo, 0.3 * self.draw(channels) * gains
        op = ops.Conv2D(fused_activation_function=activation, **options)
        return self.apply(op, x, np.float32(weights), np.float32(bias))

    def depthwise(self, x, activation=NONE, undo=1.0, multiplier=1, **options):
        op = ops.DepthwiseConv2D(fused_activation_function=activation, depth_multiplier=multiplier, **options)
        channels = x.shape[3] * multiplier
        return self.apply(op, x, np.float32(self.draw(1, 3, 3, channels) / 3 / undo), 0.3 * self.draw(channels))

    def dense(self, x, channels, **options):
        weights = self.draw(channels, x.shape[-1]) / np.float32(x.shape[-1] ** 0.5)
        return self.apply(ops.FullyConnected(**options), x, weights)

    def mean(self, x, keep_dims=False):
        return self.apply(ops.Mean(keep_dims=keep_dims), x, np.int32([1, 2]))

    def excite(self, x):
        gate = self.conv(self.conv(self.mean(x, keep_dims=True), 4, RELU), x.shape[3], RELU6, gains=4)
        return self.apply(ops.Mul(), x, self.apply(ops.Mul(), gate, np.array(1 / 6, np.float32)))

    def file(self, *outputs):
        signature = Signature(0, {"pixels": 0}, {f"y{at}": y.index for at, y in enumerate(outputs)})
        return write(Module((self.graph(outputs),), {"serve": signature}, {"author": b"someone"}))


UNEVEN = np.geomspace(0.005, 1, 8)  # channels that one scale serves badly


def classifier():
    net = Network()
    x = net.depthwise(net.conv(net.x, 8, RELU6, kernel=3, stride_h=2, stride_w=2), RELU)
    x = net.apply(ops.Add(), x, net.conv(net.excite(net.apply(ops.HardSwish(), net.conv(x, 16))), 8))
    return net.file(net.apply(ops.Softmax(beta=1.0), net.dense(net.mean(x), 5)))


def uneven_relu():
    net = Network()
    return net.file(net.conv(net.depthwise(net.conv(net.x, 8, RELU, gains=UNEVEN), undo=UNEVEN), 4))


def uneven_excite():
    net = Network()
    x = net.excite(net.conv(net.x, 8, RELU, gains=UNEVEN))
    return net.file(net.conv(x, 4, undo=UNEVEN))


def uneven_swish():
    net = Network()
    x = net.apply(ops.HardSwish(), net.conv(net.x, 8, gains=10 * UNEVEN))
    return net.file(net.conv(net.depthwise(x, undo=10 * UNEVEN), 4))


def uneven_silu():
    net = Network()
    x = net.conv(net.x, 8, gains=10 * UNEVEN)
    x = net.apply(ops.Mul(), x, net.apply(ops.Logistic(), x))
    return net.file(net.conv(net.depthwise(x, undo=10 * UNEVEN), 4))


def branches():
    """Shared scales, fixed scales, a tensor that is both an output and read, and groups."""
    net = Network()
    x = net.conv(net.x, 8, RELU, kernel=3, dilation_h_factor=2)
    pooled = net.apply(ops.MaxPool2D(filter_height=2, filter_width=2), net.conv(x, 4, groups=2, gains=3))
    joined = net.apply(ops.Concatenation(axis=3), pooled, net.apply(ops.Logistic(), net.depthwise(x, multiplier=2)))
    return net.file(net.conv(net.apply(ops.Pad(), joined, np.int32([[0, 0], [1, 0], [0, 1], [0, 0]])), 3), pooled)


def with_sine():
    """SIN has no integer form."""
    net = Network()
    return net.file(net.conv(net.apply(ops.Sin(), net.conv(net.x, 8)), 4))


def enlarging():
    net = Network()
    op = ops.TransposeConv(stride_h=2, stride_w=2)
    x = net.node(
        op, [np.int32([1, 24, 24, 4]), net.draw(4, 3, 3, 8), net.conv(net.x, 8, RELU)], [Tensor("y", net.x.dtype, ())]
    )
    return net.file(net.conv(x[0], 2))


def batch_norm():
    net = Network()
    x = net.batch_norm(net.conv(net.x, 8), net.draw(8), np.full(8, 2.0), activation=RELU)
    return net.file(net.conv(x, 4))


def reshaped_by_shape():
    """Flattens as Keras does, with the batch read from the tensor."""
    net = Network()
    x = net.conv(net.x, 2, RELU)
    shape = net.apply(ops.ShapeOf(), x, dtype=np.int32)
    batch = net.apply(ops.StridedSlice(), shape, np.int32([0]), np.int32([1]), np.int32([1]))
    sizes = net.apply(ops.Concatenation(axis=0), batch, np.int32([288]))
    return net.file(net.dense(net.apply(ops.Reshape(), x, sizes, shape=(1, 288)), 5))


def inputs(count=24, seed=1):
    return np.random.default_rng(seed).standard_normal((count, *SHAPE[1:])).astype(np.float32)


def results(content, x):
    """A model's real outputs for real inputs, on the reference."""
    module = read(content)
    run = Reference(module)
    columns = zip(*(run(stored(row[None], module.main.inputs[0])) for row in x), strict=True)
    return list(map(real, map(np.stack, columns), module.main.outputs))


def snr(source, quantized):
    """On inputs that no test calibrates on."""
    x = inputs(8, seed=2)
    return compare(results(source, x), results(quantized, x)).snr
