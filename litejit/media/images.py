"""Photos as model inputs: the one place where image files are read."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps, UnidentifiedImageError

from litejit.format.files import reason
from litejit.graph import Tensor, is_8_bit
from litejit.ops import quantize
from litejit.ops.tolerances import is_float

_PHOTO_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}


def find_images(folder: Path) -> list[Path]:
    """The pictures in a folder and those below it, by their suffixes and in order, hidden ones aside."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _PHOTO_FORMATS}
    found = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes and not path.is_dir())
    paths = sorted(path for path in found if not any(part[0] == "." for part in path.relative_to(folder).parts))
    if not paths:
        raise ValueError(f"there are no images in the folder {folder}")
    return paths


def read_image(file: str | os.PathLike[str] | BinaryIO) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with anything transparent laid over white."""
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the image"
    try:
        with Image.open(file) as stored:
            return _to_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError:
        raise ValueError(f"cannot read {name}: it is not an image in a format that Pillow knows") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {name}: {reason(error)}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is not known; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow's own conversion clips at 255."""
    levels = np.asarray(image).astype(np.int64)
    if levels.min() < 0 or levels.max() > 0xFFFF:
        raise ValueError("its pixels have more than 16 bits; save it with 8 or 16")
    grey = Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def to_input(
    image: Image.Image, tensor: Tensor, mean: ArrayLike | None = None, std: ArrayLike | None = None
) -> np.ndarray:
    """A picture stretched to an input's size, as a batch of one whose real values are (pixel - mean) / std.

    With neither given, an 8-bit input takes the pixels over its whole range, and any other takes them from -1 to 1.
    """
    height, width, channels, planar = _layout(tensor)
    resized = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized, np.float32).reshape(1, height, width, channels)
    if mean is None and std is None and is_8_bit(tensor) and not tensor.bits:
        values = pixels + tensor.limits[0]
    else:
        defaults = (127.5, 127.5) if mean is None and std is None else (0, 1)
        values = _normalize(pixels, defaults[0] if mean is None else mean, defaults[1] if std is None else std)
        values = values if is_float(tensor.dtype) else quantize(values, tensor)
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2) if planar else values, tensor.dtype)


def _layout(tensor: Tensor) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    match tensor.shape:
        case (_, height, width, 1 | 3 as channels):
            return height, width, channels, False
        case (_, 1 | 3 as channels, height, width):
            return height, width, channels, True
    raise ValueError(f"input {tensor!r} is not a batch of grey or RGB images; give it an .npy file")


def _normalize(pixels: np.ndarray, mean: ArrayLike, std: ArrayLike) -> np.ndarray:
    mean, std = np.asarray(mean, np.float32), np.asarray(std, np.float32)
    if {mean.size, std.size} - {1, pixels.shape[-1]}:
        raise ValueError(f"mean and std take one value, or one for each of the {pixels.shape[-1]} channels")
    if not (np.isfinite(mean).all() and np.isfinite(std).all() and std.all()):
        raise ValueError("mean and std must be finite, and std must not be 0")
    return (pixels - mean) / std
