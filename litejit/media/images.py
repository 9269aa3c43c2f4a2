"""The one place where image files are read."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from litejit.format.files import File, reason
from litejit.media.folders import walk

_PHOTO_FORMATS = {"AVIF", "BMP", "GIF", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP"}
UNSUPPORTED_FORMATS = {".heic": "HEIC", ".heif": "HEIF", ".jxl": "JPEG XL"}  # Pillow needs a plugin for these


def suffixes() -> set[str]:
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in _PHOTO_FORMATS}


def find_images(folder: Path) -> list[Path]:
    """The pictures in a folder and those below it, by their suffixes and in order, hidden ones aside."""
    # With only HEIC photos, say, the error from reading the first one names the cause.
    if not (paths := list(map(Path, list(walk(folder, suffixes())) or walk(folder, UNSUPPORTED_FORMATS)))):
        raise ValueError(f"there are no images in the folder {folder}")
    return paths


def read_image(file: File | BinaryIO | Image.Image) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with anything transparent laid over white."""
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the image"
    try:
        with file.copy() if isinstance(file, Image.Image) else Image.open(file) as stored:
            stored.load()
            ImageOps.exif_transpose(stored, in_place=True)
            return _to_rgb(stored)
    except UnidentifiedImageError:
        if encoding := UNSUPPORTED_FORMATS.get(Path(name).suffix.lower()):
            raise ValueError(f"cannot read {name}: Pillow does not read {encoding}; save it as JPEG or PNG") from None
        raise ValueError(f"cannot read {name}: it is not an image in a format that Pillow knows") from None
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise ValueError(f"cannot read {name}: it has more than {most:,} pixels; save it smaller") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"cannot read {name}: {reason(error)}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is not known; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow's own conversion clips at 255."""
    levels = np.asarray(image).astype(np.int64)
    if levels.min() < 0 or levels.max() > 0xFFFF:
        raise ValueError("its pixels have more than 16 bits; save it with 8 or 16")
    grey = Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey
