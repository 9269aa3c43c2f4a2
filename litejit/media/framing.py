"""Fitting a photo to a model's size, and finding the way back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

Size = tuple[int, int]  # width, height

RESIZES = ("stretch", "crop", "letterbox")

_MARGIN = (114, 114, 114)  # the grey on which YOLO is trained


class Rectangle(NamedTuple):
    """A rectangle, in a photo's pixels."""

    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Framing:
    resize: str = "stretch"
    crop: float = 1.0  # how much of the shorter side a crop keeps
    resampling: Image.Resampling = Image.Resampling.BILINEAR

    def __post_init__(self) -> None:
        if self.resize not in RESIZES:
            raise ValueError(f"resize must be one of {', '.join(RESIZES)}, not {self.resize!r}")
        if not 0.1 <= self.crop <= 1:
            raise ValueError(f"crop must be from 0.1 to 1, not {self.crop}")
        if self.crop != 1 and self.resize != "crop":
            raise ValueError(f"a photo that is resized by {self.resize} is not cropped")

    def __call__(self, image: Image.Image, size: Size) -> Image.Image:
        if self.resize != "letterbox":
            # Only the region is resampled: the whole of a long strip could be huge.
            return image.resize(size, self.resampling, self.region(image.size, size))
        scaled, corner = self._placement(image.size, size)
        canvas = Image.new("RGB", size, _MARGIN).convert(image.mode)
        canvas.paste(image.resize(scaled, self.resampling), corner)
        return canvas

    def region(self, photo: Size, size: Size) -> Rectangle:
        """What the model sees of the photo. A letterbox reaches beyond its edges."""
        scaled, corner = self._placement(photo, size)
        return Rectangle(
            *((end[axis] - corner[axis]) * photo[axis] / scaled[axis] for end in ((0, 0), size) for axis in (0, 1))
        )

    def describe(self, size: Size) -> str:
        cropped = "cropped to the middle" + (f" {100 * self.crop:g}%" if self.crop < 1 else "") + " at"
        verb = {"stretch": "stretched to", "crop": cropped, "letterbox": "letterboxed to"}[self.resize]
        return f"{verb} {size[0]}x{size[1]}"

    def _placement(self, photo: Size, size: Size) -> tuple[Size, Size]:
        """The photo's size once scaled, and where its corner then lies in the input."""
        if self.resize == "stretch":
            return size, (0, 0)
        if self.resize == "crop":  # rounded as torchvision does
            covered = [int(side / self.crop) for side in size]
            width, height = (max(covered[axis] * side // photo[axis] for axis in (0, 1)) for side in photo)
            return (width, height), (-round((width - size[0]) / 2), -round((height - size[1]) / 2))
        scale = min(size[0] / photo[0], size[1] / photo[1])
        width, height = (max(1, round(side * scale)) for side in photo)
        return (width, height), ((size[0] - width) // 2, (size[1] - height) // 2)
