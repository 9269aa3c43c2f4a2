"""LSTMs and plain RNNs, in one direction or both, and SVDF."""

from litejit.delegate.cpu.kernels.recurrent import step, svdf

__all__ = ["step", "svdf"]
