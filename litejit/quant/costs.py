"""What the float file and the quantized one take to store and to run."""

from __future__ import annotations

import os
from dataclasses import dataclass

import numpy as np

from litejit.api.model import load
from litejit.format import write
from litejit.graph import Graph, Module
from litejit.quant.data import Inputs
from litejit.quant.running import stored
from litejit.runtime.file import ModelLike
from litejit.tasks.measures import latency


@dataclass(frozen=True)
class Cost:
    size: int  # of the file, in bytes
    latency: float | None  # of one call in litejit on one thread, in seconds; None if it takes real inputs to tell


def cost(content: ModelLike, signature: str | None, inputs: Inputs | None) -> Cost:
    """Without inputs, the model is timed on zeros."""
    if isinstance(content, str | os.PathLike):
        size = os.path.getsize(content)
    else:
        size = len(write(content) if isinstance(content, Graph | Module) else content)  # type: ignore[arg-type]
    try:
        model = load(content, device="cpu", signature=signature, cache=False)
        arrays = list(map(stored, inputs or [np.zeros(x.shape, x.dtype) for x in model.inputs], model.inputs))
        return Cost(size, latency(model, arrays))
    except ValueError:
        if inputs:
            raise
        return Cost(size, None)
