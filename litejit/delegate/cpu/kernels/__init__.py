"""The kernels. Each module or package of this folder registers its operators in `RULES` as it is imported."""

import pkgutil

from litejit.delegate.cpu.kernels.rules import RULES

__all__ = ["RULES"]

# Importing them is part of a cold start, so those that most models need are tried first.
_USUAL = "elementwise", "matmul", "convolution", "movement", "reduction"
RULES.modules = [f"{__name__}.{name}" for name in (*_USUAL, *(found.name for found in pkgutil.iter_modules(__path__)))]
