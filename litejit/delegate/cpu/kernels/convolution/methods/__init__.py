"""The ways in which operators that multiply by weights come to run on `Gemm` and `Depthwise`."""

from litejit.delegate.cpu.kernels.convolution.methods import choice, matmul, transposed

__all__ = ["choice", "matmul", "transposed"]
