"""What the decoders share: the user's choices, and the way from a model's input back to the photo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from litejit.api.model import Model
from litejit.graph import Tensor
from litejit.media import labels
from litejit.media.framing import Rectangle, Size
from litejit.media.preprocessing import Levels
from litejit.tasks.results import Finding

TASKS = ("classify", "detect", "segment", "raw")
MOST_STRIDE = 8  # a coarser map over the input is more likely a backbone's features


@dataclass(frozen=True)
class Choices:
    labels: labels.Labels | None = None
    task: str | None = None
    top: int | None = None
    min_score: float | None = None
    iou: float = 0.7
    output_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.task not in (None, *TASKS):
            raise ValueError(f"task must be one of {', '.join(TASKS)}, not {self.task!r}")
        if self.top is not None and self.top < 1:
            raise ValueError(f"top must be at least 1, not {self.top}")
        if not 0 <= self.iou <= 1:
            raise ValueError(f"iou must be from 0 to 1, not {self.iou}")
        if (ends := self.output_range) is not None and not (
            np.shape(ends) == (2,) and np.isfinite(ends).all() and ends[0] != ends[1]
        ):
            raise ValueError(f"output_range must be two different finite numbers, for black and white, not {ends}")

    def least_score(self, default: float) -> float:
        return default if self.min_score is None else self.min_score


class RunOutputs(NamedTuple):
    """A model at the shapes of one run, whose outputs are to be decoded."""

    model: Model
    outputs: Sequence[Tensor]
    size: Size | None  # of its first input, if that is an image
    planar: bool
    on_media: bool  # it was given a photo or a sound
    choices: Choices
    levels: Levels | None = None  # of its first input, if that was a photo

    def labels(self, output: int, classes: int | None) -> list[str]:
        return labels.choose(self.choices.labels, self.model.module, output, classes)


class PhotoView(NamedTuple):
    """A photo's size, and the region of it that the model's input covers."""

    size: Size
    region: Rectangle

    def place(self, corners: np.ndarray) -> np.ndarray:
        """Rows of left, top, right and bottom, from shares of the input to the photo's pixels."""
        start, end = np.array(self.region[:2] * 2), np.array(self.region[2:] * 2)
        return np.clip(start + corners * (end - start), 0, self.size * 2)

    def inside(self, height: int, width: int) -> tuple[slice, slice]:
        """The part of a map over the input that is not a letterbox's margin."""

        def span(start: float, end: float, side: int, cells: int) -> slice:
            first = max(0, round(-start / (end - start) * cells))
            return slice(first, max(first + 1, round((side - start) / (end - start) * cells)))

        left, top, right, bottom = self.region
        return span(top, bottom, self.size[1], height), span(left, right, self.size[0], width)

    def spread(self, plane: np.ndarray, resampling: Image.Resampling, outside: float) -> np.ndarray:
        """A map over the input as one over the photo."""
        (left, top, right, bottom), (height, width) = self.region, plane.shape
        across, down = width / (right - left), height / (bottom - top)
        extent = -left * across, -top * down, (self.size[0] - left) * across, (self.size[1] - top) * down
        image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
        return np.asarray(image.transform(self.size, Image.Transform.EXTENT, extent, resampling, fillcolor=outside))


class Decoded(NamedTuple):
    found: dict[int, Sequence[Finding]]  # by the output's position
    make_mask: Callable[[], np.ndarray] | None = None
    make_picture: Callable[[], Image.Image] | None = None


class Decoder(NamedTuple):
    task: str
    decode: Callable[[Sequence[np.ndarray], PhotoView], Decoded]  # from a batch of one row for each output
    note: str | None = None


def label_of(names: Sequence[str], number: int) -> str:
    return names[number] if 0 <= number < len(names) else ""
