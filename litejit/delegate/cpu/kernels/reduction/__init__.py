"""Operators that reduce many values into one: over whole axes, over sliding windows, or to normalize a row."""

from litejit.delegate.cpu.kernels.reduction import (
    axes,
    cumulative,
    indexed_pools,
    norms,
    pools,
    row_functions,
    softmax,
    top_k,
)

__all__ = ["axes", "cumulative", "indexed_pools", "norms", "pools", "row_functions", "softmax", "top_k"]
