"""What a model's TFLITE_METADATA says about the inputs and outputs of its main graph."""

from __future__ import annotations

import numpy as np

from litejit.format.table import Source, Table
from litejit.graph import Module, Tensor

KEY = "TFLITE_METADATA"

_LABEL_FILE_TYPES = (2, 3)  # TENSOR_AXIS_LABELS and TENSOR_VALUE_LABELS
_NORMALIZATION = 1
_AUDIO_PROPERTIES = 4


def input_position(module: Module, tensor: Tensor) -> int | None:
    """Metadata describes the main graph's inputs by position. An input of another graph is matched by its name."""
    return next((at for at, x in enumerate(module.main.inputs) if x.name == tensor.name), None)


def label_file(module: Module, output: int = 0) -> str | None:
    """The name of the packed file that names an output's classes. Of several languages, the first is the default."""
    tensor = _tensor(module, "output_tensor_metadata", output)
    files = tensor.tables("associated_files", "AssociatedFile") if tensor else []
    return next((file.text("name") for file in files if file.scalar("type") in _LABEL_FILE_TYPES), None)


def normalization(module: Module, position: int = 0) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean and std with which an input's real values are (pixel - mean) / std, for pixels from 0 to 255."""
    tensor = _tensor(module, "input_tensor_metadata", position)
    for unit in tensor.tables("process_units", "ProcessUnit") if tensor else []:
        if unit.scalar("options_type") == _NORMALIZATION and (options := unit.table("options", "NormalizationOptions")):
            mean, std = options.array("mean", np.float32), options.array("std", np.float32)
            if not (len(mean) and len(std) and np.isfinite([*mean, *std]).all() and std.all()):
                raise ValueError(f"the model's metadata is damaged: it gives mean {mean} and std {std}")
            return mean, std
    return None


def audio(module: Module, position: int = 0) -> tuple[int, int] | None:
    """The sample rate and the number of channels of an input that takes sound."""
    tensor = _tensor(module, "input_tensor_metadata", position)
    content = tensor and tensor.table("content", "Content")
    if not content or content.scalar("content_properties_type") != _AUDIO_PROPERTIES:
        return None
    properties = content.table("content_properties", "AudioProperties")
    return (properties.scalar("sample_rate"), properties.scalar("channels") or 1) if properties else None


def _tensor(module: Module, field: str, position: int) -> Table | None:
    if KEY not in module.metadata:
        return None
    root = Source(memoryview(module.metadata[KEY]), "the model's metadata").root("ModelMetadata")
    graphs = root.tables("subgraph_metadata", "SubGraphMetadata")
    tensors = graphs[0].tables(field, "TensorMetadata") if graphs else []
    return tensors[position] if position < len(tensors) else None
