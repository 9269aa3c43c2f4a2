"""UNIDIRECTIONAL_SEQUENCE_LSTM."""

from litejit.delegate.kernels.lstm import step

__all__ = ["step"]
