"""A model's inputs, from files or at random."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from litejit.api.arguments import as_input, in_order
from litejit.api.model import Model
from litejit.format.files import ARRAY_DAMAGE, reason
from litejit.graph import Shape
from litejit.media import images
from litejit.media.preprocessing import for_input
from litejit.media.samples import random_input

ARRAY_SUFFIXES = (".npy", ".npz")


def from_files(
    model: Model, paths: Sequence[Path], mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> list[np.ndarray]:
    """One .npy or photo for each input, in order, or an .npz that has them by name."""
    arrays, named = [], {}
    for position, path in enumerate(paths):
        if path.suffix.lower() in ARRAY_SUFFIXES:
            loaded = read_arrays(path)
            if isinstance(loaded, dict):
                named.update(loaded)
            else:
                arrays.append(loaded)
        elif position < len(model.inputs):
            arrays.append(for_input(model.module, model.inputs[position], mean, std)(images.read_image(path)))
        else:
            raise ValueError(f"{path} is one file too many: the model's inputs are {list(model.input_names)}")
    values = in_order(model.input_names, arrays, named)
    return [as_input(value, tensor) for value, tensor in zip(values, model.inputs, strict=True)]


def shapes_of(model: Model, given: Sequence[Shape]) -> list[Shape]:
    """One for each input: those given, or else the file's."""
    return in_order(model.input_names, given or [tensor.shape for tensor in model.inputs], {})


def at_random(model: Model, shapes: Sequence[Shape] = (), seed: int = 0) -> list[np.ndarray]:
    shapes = shapes_of(model, shapes)
    return [random_input(tensor, shape, seed=seed) for tensor, shape in zip(model.inputs, shapes, strict=True)]


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {reason(error)}") from error
    except ARRAY_DAMAGE as error:
        raise ValueError(f"cannot read {path}: it is not a whole .npy or .npz file of numbers") from error
