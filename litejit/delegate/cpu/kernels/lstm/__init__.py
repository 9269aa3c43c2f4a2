"""LSTMs and plain RNNs, in one direction or both."""

from litejit.delegate.cpu.kernels.lstm import step

__all__ = ["step"]
