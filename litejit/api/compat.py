"""The module that stands in for `tflite_runtime.interpreter` and `ai_edge_litert.interpreter`."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

from litejit.api.interpreter import Interpreter, InterpreterWithCustomOps, OpResolverType, SignatureRunner

__all__ = ["Delegate", "Interpreter", "InterpreterWithCustomOps", "OpResolverType", "SignatureRunner", "load_delegate"]


class Delegate:
    """Never made. As in TFLite, a library that is missing gives an OSError, and one that is of no use a ValueError."""

    def __init__(self, library: str, options: Mapping[str, Any] | None = None) -> None:
        refusal = f"litejit cannot use the delegate {library}: it has its own. Leave the delegate out"
        try:
            ctypes.CDLL(library)
        except OSError as error:
            raise OSError(f"{refusal} ({error})") from None
        raise ValueError(refusal)


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> Delegate:
    return Delegate(library, options)
