"""The kernels. Each module or package of this folder registers its operators in `RULES` as it is imported."""

import importlib
import pkgutil

from litejit.delegate.cpu.kernels.rules import RULES

__all__ = ["RULES"]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
