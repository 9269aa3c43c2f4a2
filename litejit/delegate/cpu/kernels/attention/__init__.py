"""Attention as one kernel, which takes a block of queries at a time so that their scores stay in cache."""

from litejit.delegate.cpu.kernels.attention import step

__all__ = ["step"]
