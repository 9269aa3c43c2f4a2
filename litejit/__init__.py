"""A fast, bit-exact runtime for .tflite models.

Names are imported on first use, so that the command starts without NumPy or LLVM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litejit.ops import register_operator as register_operator
    from litejit.quant import quantize as quantize
    from litejit.runtime.aliases import install as install
    from litejit.runtime.compat import Delegate as Delegate
    from litejit.runtime.compat import Interpreter as Interpreter
    from litejit.runtime.compat import InterpreterWithCustomOps as InterpreterWithCustomOps
    from litejit.runtime.compat import OpResolverType as OpResolverType
    from litejit.runtime.compat import SignatureRunner as SignatureRunner
    from litejit.runtime.compat import load_delegate as load_delegate
    from litejit.runtime.export import export as export
    from litejit.runtime.model import Model as Model
    from litejit.runtime.model import load as load

_HOMES = {
    "load": "runtime.model",
    "Model": "runtime.model",
    "export": "runtime.export",
    "Delegate": "runtime.compat",
    "Interpreter": "runtime.compat",
    "InterpreterWithCustomOps": "runtime.compat",
    "OpResolverType": "runtime.compat",
    "SignatureRunner": "runtime.compat",
    "load_delegate": "runtime.compat",
    "register_operator": "ops",
    "quantize": "quant",
    "install": "runtime.aliases",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
