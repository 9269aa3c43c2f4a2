"""Boxes, masks and captions over a photo, at a weight that suits its size."""

from __future__ import annotations

import colorsys
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from litejit.media.framing import Rectangle
from litejit.media.text import printable

Colour = tuple[int, int, int]

_GOLDEN = 0.618034  # steps of this share of the hue circle keep near numbers far apart
_TINT = 0.5
_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")  # Pillow's own has little beyond ASCII


def colour(number: int) -> Colour:
    """A class's colour, light enough for black text."""
    red, green, blue = (round(255 * x) for x in colorsys.hsv_to_rgb((0.13 + number * _GOLDEN) % 1, 0.65, 1))
    return red, green, blue


class Canvas:
    def __init__(self, photo: Image.Image) -> None:
        self.image = photo.convert("RGB")
        self._draw = ImageDraw.Draw(self.image)
        self._unit = max(1, round(sum(photo.size) / 450))  # the width of a line
        self._font = _font(max(11, round(sum(photo.size) / 65)))
        self._line = int(self._font.getbbox("Ag")[3]) + 2 * self._unit
        self._tags: list[Rectangle] = []

    def tint(self, mask: np.ndarray, classes: Iterable[int]) -> None:
        """Colour the pixels that have one of these classes in the mask."""
        for number in classes:
            self.image.paste(colour(number), mask=Image.fromarray((mask == number) * np.uint8(255 * _TINT)))

    def boxes(self, boxes: Sequence[tuple[int, str, Rectangle]]) -> None:
        """Each is a class, a caption and a place. The first has the first choice of room for its caption."""
        for number, _, region in reversed(boxes):
            self._draw.rectangle(region, outline=colour(number), width=self._unit)
        for number, caption, region in boxes:
            self.tag(number, caption, region.left, region.top - self._line)

    def tag(self, number: int, caption: str, left: float = 0, top: float = 0) -> None:
        """A caption within the photo, at this corner or below the captions that are already there."""
        caption = printable(caption)
        width = self._font.getlength(caption) + 4 * self._unit
        left, top = max(0, min(left, self.image.width - width)), max(0, top)
        for other in sorted(self._tags, key=lambda tag: tag.top):
            if left < other.right and other.left < left + width and abs(top - other.top) < self._line:
                top = other.bottom
        self._tags.append(Rectangle(left, top, left + width, top + self._line))
        self._draw.rectangle(self._tags[-1], colour(number))
        self._draw.text((left + 2 * self._unit, top + self._unit // 2), caption, "black", self._font)


def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
