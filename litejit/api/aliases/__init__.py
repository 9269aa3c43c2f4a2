"""Making unchanged TFLite programs import litejit.

This folder holds packages with TFLite's names. They take effect only once it is on the module search path, which
child processes inherit.
"""

import sys
from importlib import import_module
from pathlib import Path

FOLDER = str(Path(__file__).parent)


def install() -> None:
    """From now on, importing `tflite_runtime.interpreter` or `ai_edge_litert.interpreter` gives litejit's."""
    if FOLDER not in sys.path:
        sys.path.insert(0, FOLDER)
    for name in ("tflite_runtime", "ai_edge_litert"):
        if name in sys.modules:  # too late for the search path
            alias = import_module(f"{__name__}.{name}.interpreter")
            vars(sys.modules[name])["interpreter"] = sys.modules[f"{name}.interpreter"] = alias
