"""Photos as model inputs: the one place where image files are read."""

from __future__ import annotations

import os
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError


def read_image(file: str | os.PathLike[str] | BinaryIO) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with anything transparent laid over white."""
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the image"
    try:
        with Image.open(file) as stored:
            return _to_rgb(ImageOps.exif_transpose(stored))
    except UnidentifiedImageError:
        raise ValueError(f"cannot read {name}: it is not an image in a format that Pillow knows") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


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
