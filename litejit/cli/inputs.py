"""A model's inputs, from files or at random."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from litejit.api.arguments import in_order
from litejit.api.model import Model
from litejit.graph import Shape
from litejit.media.preprocessing import UnknownNormalizationError
from litejit.media.samples import random_input
from litejit.tasks.feeding import Feeder


def from_files(model: Model, paths: Sequence[Path]) -> list[np.ndarray]:
    """For a check of the arithmetic, where any normalization of a photo will do."""
    try:
        return Feeder(model).read(paths)[0]
    except UnknownNormalizationError:
        return Feeder(model, mean=127.5, std=127.5).read(paths)[0]


def shapes_of(model: Model, given: Sequence[Shape]) -> list[Shape]:
    """One for each input: those given, or else the file's."""
    return in_order(model.input_names, given or [tensor.shape for tensor in model.inputs], {})


def at_random(model: Model, shapes: Sequence[Shape] = (), seed: int = 0) -> list[np.ndarray]:
    shapes = shapes_of(model, shapes)
    return [random_input(tensor, shape, seed=seed) for tensor, shape in zip(model.inputs, shapes, strict=True)]
