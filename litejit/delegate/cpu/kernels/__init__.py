"""The kernels. Each module registers its operators in `RULES`."""

from litejit.delegate.cpu.kernels import convolution, detection, elementwise, fourier, lstm, movement, reduction, resize
from litejit.delegate.cpu.kernels.rules import RULES

__all__ = ["RULES", "convolution", "detection", "elementwise", "fourier", "lstm", "movement", "reduction", "resize"]
