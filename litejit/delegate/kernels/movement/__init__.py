"""Operators that move values without computing on them."""

from litejit.delegate.kernels.movement import gather, operators

__all__ = ["gather", "operators"]
