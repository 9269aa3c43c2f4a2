"""What a model found in a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from litejit.format.files import File
from litejit.media import labels
from litejit.media.drawing import Canvas
from litejit.media.framing import Rectangle
from litejit.media.images import read_image

NO_CLASS = -1  # in a mask


class Guess(NamedTuple):
    number: int  # of the class
    label: str
    score: float


class Box(NamedTuple):
    number: int
    label: str
    score: float
    left: float  # in the photo's pixels
    top: float
    right: float
    bottom: float


class Segment(NamedTuple):
    number: int
    label: str
    area: float  # its share of the pixels that the model saw


Finding = Guess | Box | Segment


@dataclass
class Result:
    """The outputs for one file, and what they mean where the model is a classifier, a detector or a segmenter.

    `parts` are a sound's windows or a batch's rows. A sound's own classes are by their mean scores.
    """

    file: str = ""
    error: str | None = None  # why the file could not be read
    outputs: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    task: str = "raw"
    found: dict[str, Sequence[Finding]] = field(default_factory=dict)  # under the name of the output that says so
    parts: list[Result] = field(default_factory=list, repr=False)
    seconds: tuple[float, float] | None = None  # where a window starts and ends
    photo: File | Image.Image | None = field(default=None, repr=False)
    make_mask: Callable[[], np.ndarray] | None = field(default=None, repr=False, compare=False)
    make_picture: Callable[[], Image.Image] | None = field(default=None, repr=False, compare=False)

    @property
    def classes(self) -> list[Guess]:
        """The likeliest first."""
        return [finding for finding in self._findings if isinstance(finding, Guess)]

    @property
    def boxes(self) -> list[Box]:
        """The highest score first."""
        return [finding for finding in self._findings if isinstance(finding, Box)]

    @property
    def segments(self) -> list[Segment]:
        """The largest first."""
        return [finding for finding in self._findings if isinstance(finding, Segment)]

    def mask(self) -> np.ndarray:
        """The class of each of the photo's pixels, or -1 where there is none."""
        if self.make_mask is None:
            raise ValueError("there is no mask: the model is not a segmenter")
        return self.make_mask()

    def draw(self) -> Image.Image:
        """The photo, at its own size, with what was found; or the picture that the model made of it."""
        if self.make_picture:
            return self.make_picture()
        if self.photo is None:
            raise ValueError("there is no photo to draw on")
        if not self.found:
            raise ValueError("there is nothing to draw: the outputs are not classes, boxes, segments or a picture")
        canvas = Canvas(read_image(self.photo))
        shown = [x for x in self._findings if not (isinstance(x, Segment) and _is_background(x))]
        if self.make_mask:
            canvas.tint(self.mask(), {finding.number for finding in shown})
        canvas.boxes([(box.number, _caption(box), Rectangle(*box[3:])) for box in self.boxes])
        for finding in [] if self.boxes else shown:
            canvas.tag(finding.number, _caption(finding))
        return canvas.image

    @property
    def _findings(self) -> Sequence[Finding]:
        return next(iter(self.found.values()), [])


def _is_background(segment: Segment) -> bool:
    return segment.number == 0 and labels.is_background(segment.label)


def _caption(finding: Finding) -> str:
    figure = f"{finding.area:.0%}" if isinstance(finding, Segment) else f"{finding.score:.2f}"
    return f"{finding.label or f'class {finding.number}:'} {figure}"
