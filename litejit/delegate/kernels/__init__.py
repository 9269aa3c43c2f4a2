"""The kernels. Each module registers its operators in `RULES`."""

from litejit.delegate.kernels import convolution, detection, elementwise, fourier, lstm, movement, reduction, resize
from litejit.delegate.kernels.rules import RULES

__all__ = ["RULES", "convolution", "detection", "elementwise", "fourier", "lstm", "movement", "reduction", "resize"]
