"""Convolutions: windows over the products of `matmul`, and the depthwise kernel.

Neither `Gemm` nor `Depthwise` has edge cases, as both read rows that are already padded: by a staging step, or by the
`Gemm` before them as it writes its results.
"""

from litejit.delegate.cpu.kernels.convolution import operators, transposed

__all__ = ["operators", "transposed"]
