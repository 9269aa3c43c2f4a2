"""Convolutions and FULLY_CONNECTED.

Two kernels do the multiply-adds: `Gemm`, whose lanes are output channels, and `Depthwise`. Neither has edge cases, as
both read rows that are already padded: by `Stage`, or by the `Gemm` before them as it writes its results.
"""

from litejit.delegate.cpu.kernels.convolution import methods

__all__ = ["methods"]
