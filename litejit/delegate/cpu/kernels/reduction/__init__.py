"""Operators that reduce many values into one: over whole axes, over sliding windows, or to normalize a row."""

from litejit.delegate.cpu.kernels.reduction import axes, normalization, pools, top_k

__all__ = ["axes", "normalization", "pools", "top_k"]
