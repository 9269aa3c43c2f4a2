"""Elementwise operators. A chain of them is one expression, run by a step of its own or after a convolution."""

from litejit.delegate.kernels.elementwise import step
from litejit.delegate.kernels.elementwise.expression import Expression
from litejit.delegate.kernels.elementwise.fusion import Fused, fuse, refusal

__all__ = ["Expression", "Fused", "fuse", "refusal", "step"]
