"""Small seeded networks of convolutions, with scales that keep their values spread over the whole range."""

import numpy as np

from litejit import ops
from litejit.format import Builder
from litejit.graph import Quantization

DTYPES = ("uint8", "int8", "float32")


class Network:
    """Each method adds a layer after `x`, which starts as the input."""

    def __init__(self, shape, dtype, seed=0):
        self.builder, self.random, self.dtype = Builder(), np.random.default_rng(seed), np.dtype(dtype)
        self.x = self.builder.input(shape, dtype, self.quantization())

    def graph(self):
        return self.builder.graph(self.x)

    def quantization(self):
        if self.dtype.kind == "f":
            return None
        return Quantization.of(
            self.random.uniform(0.02, 0.04), np.iinfo(self.dtype).min + self.random.integers(90, 160)
        )

    def apply(self, op, *others):
        self.x = self.builder.apply(op, self.x, *others, quantization=self.quantization())
        return self

    def conv(self, channels, kernel=(1, 1), groups=1, **options):
        shape = channels, *kernel, self.x.shape[3] // groups
        return self.apply(ops.Conv2D(**_options(**options)), *self._weights(shape, 0))

    def depthwise(self, kernel=(3, 3), multiplier=1, **options):
        shape = 1, *kernel, self.x.shape[3] * multiplier
        return self.apply(ops.DepthwiseConv2D(**_options(**options)), *self._weights(shape, 3))

    def dense(self, channels):
        return self.apply(ops.FullyConnected(), *self._weights((channels, self.x.shape[-1]), 0))

    def pad(self, rows, columns):
        self.x = self.builder.apply(ops.Pad(), self.x, self.builder.constant([(0, 0), rows, columns, (0, 0)]))
        return self

    def _weights(self, shape, axis):
        constant, channels = self.builder.constant, shape[axis]
        values, spread = self.random.standard_normal(shape), (np.prod(shape) / channels) ** -0.5
        bias = self.random.standard_normal(channels) / 3
        if self.dtype.kind == "f":
            return constant((values * spread).astype(self.dtype)), constant(bias.astype(self.dtype))
        if self.dtype == np.uint8:  # off centre, so that some weights need extra steps
            quantization = Quantization.of(spread / 50, self.random.integers(100, 156))
            stored = (values * 50 + quantization.zero_point).clip(0, 255)
        else:
            quantization = Quantization.of(spread / 50 * self.random.uniform(0.3, 1.5, channels), 0, axis)
            stored = (values * 50).clip(-127, 127)
        scales = quantization.scales * self.x.quant.scale
        return (
            constant(stored.astype(self.dtype), quantization),
            constant((bias / scales).astype(np.int32), Quantization.of(scales)),
        )


def _options(stride=(1, 1), dilation=(1, 1), padding="SAME", activation="NONE"):
    return {
        "stride_h": stride[0],
        "stride_w": stride[1],
        "dilation_h_factor": dilation[0],
        "dilation_w_factor": dilation[1],
        "padding": ops.Padding[padding],
        "fused_activation_function": ops.Activation[activation],
    }
