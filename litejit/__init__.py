"""A fast, bit-exact runtime for .tflite models.

Names are imported on first use, so that the command starts without NumPy or LLVM.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from litejit.api.aliases import install as install
    from litejit.api.compat import Delegate as Delegate
    from litejit.api.compat import Interpreter as Interpreter
    from litejit.api.compat import InterpreterWithCustomOps as InterpreterWithCustomOps
    from litejit.api.compat import OpResolverType as OpResolverType
    from litejit.api.compat import SignatureRunner as SignatureRunner
    from litejit.api.compat import load_delegate as load_delegate
    from litejit.api.compiled_model import CompiledModel as CompiledModel
    from litejit.api.compiled_model_options import CpuOptions as CpuOptions
    from litejit.api.compiled_model_options import HardwareAccelerator as HardwareAccelerator
    from litejit.api.compiled_model_options import Options as Options
    from litejit.api.export import export as export
    from litejit.api.feedback import Feedback as Feedback
    from litejit.api.model import Model as Model
    from litejit.api.model import load as load
    from litejit.api.tensor_buffer import TensorBuffer as TensorBuffer
    from litejit.ops import register_operator as register_operator
    from litejit.quant import quantize as quantize
    from litejit.tasks.evaluation import evaluate as evaluate
    from litejit.tasks.predictor import Predictor as Predictor

_HOMES = {
    "load": "api.model",
    "Model": "api.model",
    "Feedback": "api.feedback",
    "export": "api.export",
    "Delegate": "api.compat",
    "Interpreter": "api.compat",
    "InterpreterWithCustomOps": "api.compat",
    "OpResolverType": "api.compat",
    "SignatureRunner": "api.compat",
    "load_delegate": "api.compat",
    "CompiledModel": "api.compiled_model",
    "CpuOptions": "api.compiled_model_options",
    "HardwareAccelerator": "api.compiled_model_options",
    "Options": "api.compiled_model_options",
    "TensorBuffer": "api.tensor_buffer",
    "register_operator": "ops",
    "quantize": "quant",
    "evaluate": "tasks.evaluation",
    "Predictor": "tasks.predictor",
    "install": "api.aliases",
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
