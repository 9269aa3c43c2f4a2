"""Elementwise operators. A chain of them is one expression, run by a step of its own or after a convolution."""

from litejit.delegate.cpu.kernels.elementwise import step

__all__ = ["step"]
