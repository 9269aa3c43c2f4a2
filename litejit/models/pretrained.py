"""timm's ImageNet weights, from the Hugging Face hub or from a folder."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image

from litejit.graph import Graph, Tensor
from litejit.media.framing import Framing
from litejit.media.preprocessing import Preprocessing
from litejit.models.names import Variant
from litejit.models.network import CLASSES, Slot, assemble
from litejit.models.normalizing import normalize
from litejit.quant.layers import Layer

Folder = str | os.PathLike[str]

REPOSITORIES = {
    "mobilenet_v1": "timm/mobilenetv1_100.ra4_e3600_r224_in1k",
    "mobilenet_v2": "timm/mobilenetv2_100.ra_in1k",
    "mobilenet_v3_large": "timm/mobilenetv3_large_100.ra_in1k",
    "mobilenet_v3_small": "timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenet_v4_small": "timm/mobilenetv4_conv_small.e2400_r224_in1k",
}
_NAMES_REPOSITORY = "microsoft/resnet-50"  # timm's repositories do not name the classes
_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_MOST_GAIN = 10  # on a channel that the pictures hardly move
_EPSILON = 1e-5  # PyTorch's batch norm


@dataclass(frozen=True)
class TimmPreprocessing:
    """How timm shows a photo to a model: the middle of it, as (pixel / 255 - mean) / std."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 0.875  # of the shorter side
    resampling: Image.Resampling = Image.Resampling.BICUBIC

    def __call__(self, image: Image.Image, size: int) -> np.ndarray:
        return self.normalized(np.asarray(self._framing(image, (size, size))))

    def for_input(self, tensor: Tensor) -> Preprocessing:
        mean, std = (tuple(round(255 * x, 6) for x in values) for values in (self.mean, self.std))
        return Preprocessing(tensor, mean, std, self._framing)

    def normalized(self, pixels: np.ndarray) -> np.ndarray:
        return ((pixels / 255 - self.mean) / self.std).astype(np.float32)

    @property
    def _framing(self) -> Framing:
        return Framing("crop", self.crop, self.resampling)


IMAGENET = TimmPreprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class Checkpoint:
    """The two files of one of timm's repositories."""

    def __init__(self, variant: Variant, folder: Folder | None = None) -> None:
        self.variant = variant
        self.path, config = (_locate(variant, folder, name) for name in (_WEIGHTS, _CONFIG))
        self.preprocessing = _preprocessing(config)
        self._repository = None if folder else REPOSITORIES[variant.family]
        self._used: set[str] = set()

    @cached_property
    def origin(self) -> dict[str, str]:
        """What tells these weights from any others. The hub's client keeps each revision in a folder of its name."""
        with self.path.open("rb") as file:
            digest = {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}
        return (
            {"repository": self._repository, "revision": self.path.parent.name, **digest}
            if self._repository
            else digest
        )

    def graph(self) -> Graph:
        """The float graph, with PyTorch's padding and the batch norms folded in."""
        graph = assemble(self.variant, self._layer, centred=True)
        if spare := sorted(x for x in self._arrays if x not in self._used and not x.endswith(".num_batches_tracked")):
            raise self._mismatch(f"{spare[0]} has no place in it")
        return graph

    def rescaled(self, pictures: np.ndarray) -> Graph:
        """The graph, rescaled so that on these pictures its batch norms give the means and spreads of ImageNet."""
        slots: dict[str, Slot] = {}

        def restore(layer: Layer, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            slot, rows = slots[layer.node.output.name], sums.reshape(-1, sums.shape[-1])
            if slot.norm is None:
                return np.ones(len(layer.bias)), layer.bias
            gain, shift, _, variance = self._norm(slot)
            gains = np.abs(gain) * np.sqrt(variance / (variance + _EPSILON)) / (rows.std(axis=0) + 1e-12)
            gains = np.minimum(gains, _MOST_GAIN)
            return gains, shift - rows.mean(axis=0) * gains

        graph = assemble(self.variant, lambda slot: self._layer(slots.setdefault(slot.name, slot)), centred=True)
        slots["logits"] = slots["classifier"]
        return normalize(graph, pictures, restore)

    def _layer(self, slot: Slot) -> tuple[np.ndarray, np.ndarray]:
        kernel = self._array(f"{slot.name}.weight", slot.shape)
        if slot.norm is None:
            return kernel, self._array(f"{slot.name}.bias", slot.shape[:1])
        gain, shift, mean, variance = self._norm(slot)
        factor = gain / np.sqrt(variance + _EPSILON)
        return kernel * factor[:, None, None, None], shift - mean * factor

    def _norm(self, slot: Slot) -> list[np.ndarray]:
        parts = "weight", "bias", "running_mean", "running_var"
        return [self._array(f"{slot.norm}.{part}", slot.shape[:1]) for part in parts]

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load_file(self.path)
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(f"cannot read {self.path}: {error}") from error

    def _array(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if (array := self._arrays.get(name)) is None:
            raise self._mismatch(f"{name} is missing")
        if array.shape != shape:
            raise self._mismatch(f"{name} has shape {list(array.shape)}, not {list(shape)}")
        if not np.isfinite(array).all():
            raise ValueError(f"{self.path} is damaged: {name} holds NaN or infinity")
        self._used.add(name)
        return array.astype(np.float64)

    def _mismatch(self, problem: str) -> ValueError:
        return ValueError(f"{self.path} is not {self.variant.family} at width {self.variant.width}: {problem}")


def class_names() -> list[str]:
    """ImageNet's, each by its first synonym."""
    path = _download(_NAMES_REPOSITORY, _CONFIG, "name a file with one class a row with --labels (labels= in Python)")
    names = _json(path)["id2label"]
    return [names[str(index)].split(",")[0] for index in range(CLASSES)]


def checkpoint_files(folder: Folder) -> list[Path]:
    return [Path(folder, name) for name in (_WEIGHTS, _CONFIG)]


def _locate(variant: Variant, folder: Folder | None, name: str) -> Path:
    advice = f"put timm's {_WEIGHTS} and {_CONFIG} in a folder, and name it with --weights (weights= in Python)"
    if folder is None:
        if variant.width != 1:
            raise ValueError(f"pretrained weights are downloaded for width 1.0 only; for {variant.width}, {advice}")
        return _download(REPOSITORIES[variant.family], name, advice)
    if not (path := Path(folder, name)).is_file():
        raise ValueError(f"there is no {name} in {os.fspath(folder)}; it needs timm's {_WEIGHTS} and {_CONFIG}")
    return path


def _download(repository: str, name: str, advice: str) -> Path:
    """The hub is asked only for what is not on this machine yet."""
    import huggingface_hub  # slow to import

    cached = huggingface_hub.try_to_load_from_cache(repository, name)
    try:
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub's client lets through the errors of whichever HTTP library it has
        raise RuntimeError(
            f"cannot download {name} from https://huggingface.co/{repository} ({type(error).__name__}). "
            f"Try again with a network, or {advice}"
        ) from error


def _json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"cannot read {path}: it is not JSON ({error})") from error


def _preprocessing(path: Path) -> TimmPreprocessing:
    config = _json(path)
    try:
        found = config["pretrained_cfg"]
        mean, std = (tuple(np.reshape(found[key], 3).astype(float).tolist()) for key in ("mean", "std"))
        result = TimmPreprocessing(
            mean, std, float(found["crop_pct"]), Image.Resampling[found["interpolation"].upper()]
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{path} is not timm's: it needs a pretrained_cfg with mean, std, crop_pct and interpolation"
        ) from error
    if not (0.1 <= result.crop <= 1 and min(std) > 0):
        raise ValueError(f"{path} is damaged: crop_pct must be from 0.1 to 1, and std must be positive")
    return result
