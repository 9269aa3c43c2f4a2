"""A builder with a method for each operator, which gives quantized results scales of their own."""

import numpy as np

from litejit import ops
from litejit.format import Builder
from litejit.graph import Quantization


class Net(Builder):
    def __init__(self, dtype="float32"):
        super().__init__()
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(1)

    def scale(self):
        if self.dtype.kind == "f":
            return None
        step = self.random.uniform(0.02, 0.05)
        return Quantization.of(step / 256) if self.dtype == "int16" else Quantization.of(step, self.random.integers(9))

    def source(self, *shape, scale=None):
        return self.input(shape, self.dtype, scale or self.scale())

    def weights(self, *shape):
        values = self.random.standard_normal(shape) * (1 if self.dtype.kind == "f" else 30)
        return self.constant(values.astype(self.dtype), self.scale() and Quantization.of(0.01))

    def __getattr__(self, name):
        kind = getattr(ops, name)
        computes = issubclass(kind, ops.Elementwise | ops.Weighted)

        def apply(*inputs, scale=None, **options):
            return self.apply(kind(**options), *inputs, quantization=scale or (self.scale() if computes else None))

        return apply

    def take(self, x, axis, start, stop, step=1):
        rows = np.int32([[0, size, 1] for size in x.shape])
        rows[axis] = start, stop, step
        return self.StridedSlice(x, *rows.T)
