"""Pointwise 8-bit layers with fewer multiplications, where the ISA's dot takes 16-bit values in any case.

In Strassen's method, sums of up to 16 bytes, or of 16 weights, fit in 16 bits, and the sums of their products may wrap,
so the results are those of the direct method. Two levels take 49 products in place of 64, for weights that are three
times as large. Both it and the direct method may also take the `inner_product`.
"""

from litejit.delegate.cpu.kernels.matmul.strassen.choice import StrassenDot, choose
from litejit.delegate.cpu.kernels.matmul.strassen.step import StrassenStep

__all__ = ["StrassenDot", "StrassenStep", "choose"]
