"""Small seeded models of a few layers, in any of the types of `Layers.file`."""

import math
from collections.abc import Sequence

import numpy as np

from litejit import ops
from litejit.format import Builder, write
from litejit.graph import Tensor
from litejit.quant.convert import Recipe, convert
from litejit.quant.half import halve_weights
from litejit.quant.scales import Range
from litejit.quant.schemes import SCHEMES

NONE, RELU, RELU6 = ops.Activation.NONE, ops.Activation.RELU, ops.Activation.RELU6

Pair = int | tuple[int, int]  # the same for height and width, or one for each


def _pair(value: Pair) -> tuple[int, int]:
    return value if isinstance(value, tuple) else (value, value)


class Layers(Builder):
    """A builder that draws its own weights, scaled so that values stay near 1. It counts multiply-adds."""

    def __init__(self, seed: int | Sequence[int] = 0) -> None:
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.macs = 0

    def noise(self, *shape: int, spread: float = 1.0) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) * np.float32(spread)

    def conv(self, x: Tensor, channels: int, kernel: Pair = 1, groups: int = 1, **options) -> Tensor:
        shape = (channels, *_pair(kernel), x.shape[3] // groups)
        return self._convolve(ops.Conv2D, x, shape, channels, **options)

    def depthwise(self, x: Tensor, kernel: Pair = 3, **options) -> Tensor:
        return self._convolve(ops.DepthwiseConv2D, x, (1, *_pair(kernel), x.shape[3]), x.shape[3], **options)

    def dense(self, x: Tensor, channels: int, activation: ops.Activation = NONE) -> Tensor:
        op = ops.FullyConnected(fused_activation_function=activation)
        return self._weighted(op, x, (channels, x.shape[-1]), channels)

    def pool(self, x: Tensor, kernel: Pair, stride: Pair, kind: type = ops.MaxPool2D) -> Tensor:
        (height, width), (stride_h, stride_w) = _pair(kernel), _pair(stride)
        window = {"filter_height": height, "filter_width": width, "stride_h": stride_h, "stride_w": stride_w}
        return self.apply(kind(padding=ops.Padding.SAME, **window), x)

    def transpose(self, x: Tensor, *axes: int) -> Tensor:
        return self.apply(ops.Transpose(), x, np.int32(axes))

    def mean(self, x: Tensor, keep_dims: bool = False) -> Tensor:
        return self.apply(ops.Mean(keep_dims=keep_dims), x, np.int32([1, 2]))

    def file(self, outputs: Tensor | Sequence[Tensor], kind: str = "fp32") -> bytes:
        """The model as a .tflite file of the type fp32, fp16, or one of the quantizer's schemes."""
        graph = self.graph(outputs)
        if kind == "fp16":
            graph = halve_weights(graph)
        elif kind != "fp32" and not SCHEMES[kind].static:
            bits = SCHEMES[kind].weight_bits
            graph = convert(graph, Recipe(np.dtype(np.float32), weight_bits=bits, portable=False)).graph
        elif kind != "fp32":
            ranges = {tensor: Range(-2.5, 3) for tensor in graph.inputs}
            for node in graph.nodes:
                rectified = getattr(node.op, "fused_activation_function", NONE) != NONE or node.op.name == "RELU"
                ranges |= dict.fromkeys(node.outputs, Range(0 if rectified else -3.5, 4))
            graph = convert(graph, Recipe(SCHEMES[kind].activations, ranges)).graph
        return write(graph)

    def _convolve(self, cls, x, shape, channels, stride=1, dilation=1, activation=NONE, bias=True) -> Tensor:
        (stride_h, stride_w), (dilation_h, dilation_w) = _pair(stride), _pair(dilation)
        op = cls(
            padding=ops.Padding.SAME,
            stride_h=stride_h,
            stride_w=stride_w,
            dilation_h_factor=dilation_h,
            dilation_w_factor=dilation_w,
            fused_activation_function=activation,
        )
        return self._weighted(op, x, shape, channels, bias)

    def _weighted(self, op, x, shape, channels, bias=True) -> Tensor:
        depth = math.prod(shape) // channels
        # TFLite demands a bias, so converters write zeros where a layer has none.
        y = self.apply(op, x, self.noise(*shape, spread=depth**-0.5), self.noise(channels, spread=0.1 * bias))
        self.macs += y.size * depth
        return y


def audio_model(kind: str, length: int = 1000) -> bytes:
    """A stack of 1-D convolutions whose length is open, as in a keyword spotter."""
    net = Layers()
    x = net.input((1, 1, length, 32), signature=(1, 1, -1, 32))
    for dilation in (1, 2, 4):
        x = net.conv(x, 64, (1, 3), dilation=(1, dilation), activation=RELU)
        x = net.depthwise(x, (1, 5), activation=RELU)
    return net.file(net.conv(x, 16), kind)


def tiny_model(kind: str) -> bytes:
    net = Layers()
    return net.file(net.dense(net.input((1, 16)), 16), kind)
