"""How a photo becomes a model's input, by the user's options or the model's own metadata, and never by a guess."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from litejit import ops
from litejit.format import metadata
from litejit.graph import Module, Tensor, is_8_bit
from litejit.media import provenance, ultralytics
from litejit.media.framing import Framing, Size
from litejit.ops.tolerances import is_float

_USUAL = {
    "--mean 127.5 --std 127.5": "-1 to 1: Keras' MobileNet v1 and v2, Inception",
    "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375": "ImageNet's: PyTorch, timm",
    "--mean 0 --std 255": "0 to 1: YOLO, TensorFlow Hub",
    "--mean 0 --std 1": "0 to 255: Keras' EfficientNet and MobileNet v3",
}


class UnknownNormalizationError(ValueError):
    """Neither the model nor the user has said what values a photo's pixels become."""

    def __init__(self, tensor: Tensor) -> None:
        choices = "".join(f"\n  {options:{max(map(len, _USUAL))}}  # {users}" for options, users in _USUAL.items())
        super().__init__(
            f"the model does not say how to normalize a photo for input {tensor!r}, and a wrong guess costs accuracy. "
            f"Add the options that it was trained with (mean= and std= in Python). The usual ones are:{choices}"
        )


class ImageLayout(NamedTuple):
    size: Size
    channels: int
    planar: bool  # the channels come first


class Levels(NamedTuple):
    """The real values of the pixels 0 and 255, for each channel or for all."""

    black: np.ndarray
    white: np.ndarray


def layout(tensor: Tensor) -> ImageLayout | None:
    """None for what is not a batch of grey or RGB images."""
    match tensor.shape:
        case (_, height, width, 1 | 3 as channels):
            return ImageLayout((width, height), channels, False)
        case (_, 1 | 3 as channels, height, width):
            return ImageLayout((width, height), channels, True)
        case (1, height, width) if min(height, width) > 3:
            return ImageLayout((width, height), 1, False)
    return None


@dataclass(frozen=True)
class Preprocessing:
    """Makes a photo a batch of one, whose real values are (pixel - mean) / std for pixels from 0 to 255.

    With no mean and std, an 8-bit input takes the pixels over its whole range.
    """

    tensor: Tensor
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    framing: Framing = field(default_factory=Framing)
    origin: str = "as the options say"

    def __post_init__(self) -> None:
        channels = self.layout.channels
        if not (self.mean or self.std):
            if not is_8_bit(self.tensor) or self.tensor.bits:
                raise UnknownNormalizationError(self.tensor)
        elif {len(self.mean), len(self.std)} - {1, channels}:
            raise ValueError(f"mean and std take one value, or one for each of the {channels} channels")
        elif not (np.isfinite(self.mean + self.std).all() and all(self.std)):
            raise ValueError("mean and std must be finite, and std must not be 0")

    @cached_property
    def layout(self) -> ImageLayout:
        if found := layout(self.tensor):
            return found
        raise ValueError(f"input {self.tensor!r} is not a batch of grey or RGB images; give it an .npy file")

    @cached_property
    def size(self) -> Size | None:
        """None where the input takes any size, which a file stores as 1x1."""
        return None if self.layout.size == (1, 1) and -1 in (self.tensor.signature or ())[1:] else self.layout.size

    @property
    def levels(self) -> Levels:
        """For each channel."""
        if self.mean:
            ends = (np.array([[0], [255]]) - self.mean) / self.std
        else:
            stored = np.array(self.tensor.limits)
            ends = (ops.dequantize(stored, self.tensor) if self.tensor.quantization else stored)[:, None]
        return Levels(*np.broadcast_to(ends, (2, self.layout.channels)))

    def __call__(self, image: Image.Image) -> np.ndarray:
        return self.normalized(self.framed(image))

    def framed(self, image: Image.Image) -> Image.Image:
        mode = "L" if self.layout.channels == 1 else "RGB"
        return self.framing(image if image.mode == mode else image.convert(mode), self.size or image.size)

    def normalized(self, framed: Image.Image) -> np.ndarray:
        (width, height), (_, channels, planar) = framed.size, self.layout
        if self.tensor.dtype.itemsize == 1:
            values = np.asarray(framed.point(self._byte_table)).view(self.tensor.dtype)
        else:
            values = self._table.take(
                np.asarray(framed).reshape(height, -1) + np.tile(256 * np.arange(channels), width)
            )
        values = values.reshape((1, height, width, channels)[: len(self.tensor.shape)])
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2)) if planar else values

    def __str__(self) -> str:
        if self.mean:
            mean, std = (", ".join(f"{x:.6g}" for x in values) for values in (self.mean, self.std))
            mean, std = (f"[{text}]" if "," in text else text for text in (mean, std))
            values = f"(pixel - {mean}) / {std}"
        else:
            values = "pixel - 128" if self.tensor.limits[0] else "the pixels"
            if self.tensor.quantization:
                low, high = ops.dequantize(np.array(self.tensor.limits), self.tensor)
                values += f" (real values from {low:.3g} to {high:.3g})"
        framed = self.framing.describe(self.size) if self.size else "taken at their own size"
        return f"Photos are {framed} and become {values}, {self.origin}."

    def recorded_in(self, module: Module) -> Module:
        """The module with this as its first input's preprocessing, so that it needs no options again."""
        framing = vars(self.framing) | {"resampling": self.framing.resampling.name.lower()}
        return provenance.add(module, photos={"mean": self.mean, "std": self.std, **framing})

    @cached_property
    def _table(self) -> np.ndarray:
        """What each of the 256 levels becomes, for one channel after another."""
        tensor, levels = self.tensor, np.tile(np.arange(256, dtype=np.float32), (self.layout.channels, 1))
        if not self.mean:
            return (levels + tensor.limits[0]).astype(tensor.dtype).ravel()
        real = (levels - np.array(self.mean, np.float32)[:, None]) / np.array(self.std, np.float32)[:, None]
        return np.asarray(real if is_float(tensor.dtype) else ops.quantize(real, tensor)).astype(tensor.dtype).ravel()

    @cached_property
    def _byte_table(self) -> list[int]:
        return self._table.view(np.uint8).tolist()


def for_input(
    module: Module,
    tensor: Tensor,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    resize: str | None = None,
    crop: float | None = None,
    usual: Framing | None = None,
) -> Preprocessing:
    """The preprocessing for an input of one of the module's graphs. What is None is left to the module to say.

    `usual` is the framing for a module that states none, in place of stretching.
    """
    stated = _stated(module, tensor)
    framing = stated.framing or usual or Framing()
    if resize or crop is not None:
        framing = replace(framing, resize=resize or "crop", crop=1 if crop is None else crop)
    if mean is None and std is None:
        return Preprocessing(tensor, stated.mean, stated.std, framing, stated.origin)
    given = _numbers(0 if mean is None else mean), _numbers(1 if std is None else std)
    if all(0 < x < 1 for values in given for x in values):  # as PyTorch states them
        mean, std = (",".join(f"{255 * x:.6g}" for x in values) for values in given)
        raise ValueError(
            f"mean and std are for pixels from 0 to 255, and these are for 0 to 1; give --mean {mean} --std {std}"
        )
    return Preprocessing(tensor, *given, framing)


def stated_framing(module: Module, tensor: Tensor) -> Framing | None:
    return _stated(module, tensor).framing


class _Stated(NamedTuple):
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    framing: Framing | None = None
    origin: str = "as is usual for an 8-bit input"


def _stated(module: Module, tensor: Tensor) -> _Stated:
    if (position := metadata.input_position(module, tensor)) is None:
        return _Stated()
    if position == 0 and (recorded := provenance.read(module).get("photos")):
        try:
            framing = Framing(recorded["resize"], recorded["crop"], Image.Resampling[recorded["resampling"].upper()])
            return _Stated(_numbers(recorded["mean"]), _numbers(recorded["std"]), framing, "as the model records")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"the model's record of its preprocessing is damaged: {recorded}") from error
    if (export := ultralytics.export(module)) and export.task:
        framing = Framing("crop" if export.task == "classify" else "letterbox")
        return _Stated((0,), (255,), framing, "as Ultralytics' models take them")
    # As in TFLite's own libraries, a uint8 input takes the pixels whatever the metadata says.
    if tensor.dtype != np.uint8 and (found := metadata.normalization(module, position)):
        return _Stated(_numbers(found[0]), _numbers(found[1]), origin="as the model's metadata says")
    if (shape := layout(tensor)) and ultralytics.find_head(module.main.outputs, shape.size) is not None:
        # Calibration often gives these inputs another range than 0 to 1, so the pixels cannot simply fill it.
        mean, std = ((0,), (255,)) if tensor.quantization and is_8_bit(tensor) else ((), ())
        return _Stated(mean, std, Framing("letterbox"), "as is usual for YOLO")
    return _Stated()


def _numbers(values: ArrayLike) -> tuple[float, ...]:
    return tuple(np.asarray(values, float).ravel().tolist())
