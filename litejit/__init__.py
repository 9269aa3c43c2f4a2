"""A fast, bit-exact runtime for .tflite models.

Names are imported on first use, so that the command starts without NumPy or LLVM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litejit.runtime.model import Model as Model
    from litejit.runtime.model import load as load

_HOMES = {
    "Model": "litejit.runtime.model",
    "load": "litejit.runtime.model",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
