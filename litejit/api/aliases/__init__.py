"""Making unchanged TFLite programs import litejit, by a finder ahead of Python's own."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, cast

# Each module that is replaced, and the one of litejit.api whose names it gets. `tf.lite` takes its own from the third.
_REPLACED = {
    "tflite_runtime.interpreter": "compat",
    "ai_edge_litert.interpreter": "compat",
    "tensorflow.lite.python.interpreter": "compat",
    "ai_edge_litert.compiled_model": "compiled_model",
    "ai_edge_litert.tensor_buffer": "compiled_model",
}
# The rest are supplied only where they are not installed. A package has the version whose interface it follows.
_VERSIONS = {"tflite_runtime": "2.14.0", "ai_edge_litert": "2.5.1", "tensorflow": "2.14.0"}
_OPTIONS = "cpu_kernel_mode cpu_options environment gpu_options hardware_accelerator options"
_LITERT = {f"ai_edge_litert.{name}": "compiled_model_options" for name in _OPTIONS.split()}
_TENSORFLOW = {f"tensorflow.{name}": "compat" for name in ("lite", "lite.experimental", "lite.python")}


class _Finder:
    """A finder and a loader. It does without importlib.abc, which would slow the start of every child process."""

    supplied = {"tflite_runtime", "ai_edge_litert", *_LITERT}

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        missing = name in self.supplied and not getattr(PathFinder.find_spec(name, path), "origin", None)
        return ModuleSpec(name, cast(Any, self), is_package=missing) if missing or name in _REPLACED else None

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in _VERSIONS:
            vars(module)["__version__"] = _VERSIONS[module.__name__]
        else:
            vars(module).update(_names((_REPLACED | _LITERT | _TENSORFLOW)[module.__name__]))
        if module.__name__ == "tensorflow":
            for name in _TENSORFLOW:
                import_module(name)


_FINDER = _Finder()


def install(tensorflow: bool = False) -> None:
    """From now on, this process and those that it starts import litejit in place of TFLite's and LiteRT's runtimes.

    Args:
        tensorflow: where TensorFlow is not installed, supply a `tensorflow` that has `lite` and nothing else.
    """
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.supplied.update(("tensorflow", *_TENSORFLOW) if tensorflow else ())
    os.environ.update(environment("tensorflow" in _FINDER.supplied))
    # Where the real ones were imported already, every name that their packages have for them is replaced.
    loaded = [vars(module) for name, module in [*sys.modules.items()] if module and name.split(".")[0] in _VERSIONS]
    for name in _REPLACED.keys() & sys.modules.keys():
        for key, ours in _names(_REPLACED[name]).items():
            theirs = vars(sys.modules[name]).setdefault(key, ours)
            for namespace in (namespace for namespace in loaded if namespace.get(key) is theirs):
                namespace[key] = ours


def environment(tensorflow: bool) -> dict[str, str]:
    """The variables with which a new Python process calls `install` as it starts."""
    folders = [os.path.join(os.path.dirname(__file__), "startup"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    path = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return {"PYTHONPATH": path, "LITEJIT_AS_TENSORFLOW": str(int(tensorflow))}


def _names(home: str) -> dict[str, Any]:
    module = import_module(f"litejit.api.{home}")
    return {name: getattr(module, name) for name in module.__all__}
