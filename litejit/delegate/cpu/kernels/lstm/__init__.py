"""UNIDIRECTIONAL_SEQUENCE_LSTM."""

from litejit.delegate.cpu.kernels.lstm import step

__all__ = ["step"]
