"""Dense 3x3 layers by Winograd's method, in floats and, exactly, in integers.

A tile of 4x4 outputs is Aᵀ (sum over channels of (G w Gᵀ) * (Bᵀ patch B)) A. The sums at each place of the transformed
patch are one group of a layer on `Gemm`, whose pixels are the tiles.
"""

from litejit.delegate.cpu.kernels.convolution.winograd.choice import choose
from litejit.delegate.cpu.kernels.convolution.winograd.steps import lower

__all__ = ["choose", "lower"]
