"""Operators that move values without computing on them."""

from litejit.delegate.cpu.kernels.movement import gather, operators, shifted

__all__ = ["gather", "operators", "shifted"]
