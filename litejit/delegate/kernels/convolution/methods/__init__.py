"""The ways in which operators that multiply by weights come to run on `Gemm` and `Depthwise`."""

from litejit.delegate.kernels.convolution.methods import choice

__all__ = ["choice"]
