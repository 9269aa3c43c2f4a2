"""Elementwise operators. A chain of them is one expression, run by a step of its own or after a convolution."""

from litejit.delegate.cpu.kernels.elementwise import step
from litejit.delegate.formulas.expression import Expression
from litejit.delegate.formulas.fusion import FusedChain, fuse, refusal

__all__ = ["Expression", "FusedChain", "fuse", "refusal", "step"]
