"""Running a model on files, and saying what its outputs mean."""

from __future__ import annotations

import os
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from litejit.api.model import Model
from litejit.delegate.cpu.system import usable_cores
from litejit.format.files import File
from litejit.media import folders
from litejit.media.framing import Rectangle, Size
from litejit.media.labels import Labels
from litejit.media.preprocessing import ImageLayout, layout
from litejit.runtime.file import ModelLike
from litejit.tasks import boxes, classes, masks, pictures
from litejit.tasks.decoding import Choices, Decoded, Decoder, PhotoView, RunOutputs
from litejit.tasks.feeding import SOUND, Feeder, Input, UnreadableError, kind_of, name_of, open_model, suffixes_in
from litejit.tasks.parallel import parallel_map
from litejit.tasks.results import Result

Files = Sequence[Input]  # those of one run

_MOST_READERS = 4
_RAW = Decoder("raw", lambda *_: Decoded({}))


class _Read(NamedTuple):
    inputs: list[np.ndarray]
    photo: Size | None


class Predictor:
    """A model with its preprocessing and labels: files in; classes, boxes, masks or pictures out.

    Args:
        model: as for `load`, or "BUNDLE.task:NAME", or a loaded model. Other keywords go to `load`.
        labels: a file or a list of the classes' names, in place of the model's own.
        task: "classify", "detect", "segment" or "raw", where the outputs do not show it.
        top: at most so many classes, boxes or segments; by default 5 classes and all the others.
        min_score: the least score of a class, a box or a foreground.
        iou: of two of YOLO's boxes that overlap by more than this, the weaker is dropped.
        output_range: the real values of black and white, where the output is a picture.
        mean, std: a photo becomes (pixel - mean) / std, for pixels from 0 to 255.
        resize, crop: "stretch", "letterbox" or "crop", and the share of the shorter side that a crop keeps.
        rate: the samples a second that the model takes.
    """

    _DECODERS: Sequence[tuple[str, Callable[[RunOutputs], Decoder | None]]] = (
        ("detect", boxes.ssd),
        ("detect", boxes.yolo),
        ("classify", classes.classifier),
        ("segment", masks.segmenter),
        ("raw", pictures.picture),
    )

    def __init__(
        self,
        model: ModelLike | Model,
        *,
        labels: Labels | None = None,
        task: str | None = None,
        top: int | None = None,
        min_score: float | None = None,
        iou: float = Choices.iou,
        output_range: tuple[float, float] | None = None,
        mean: ArrayLike | None = None,
        std: ArrayLike | None = None,
        resize: str | None = None,
        crop: float | None = None,
        rate: int | None = None,
        **options: Any,
    ) -> None:
        self.choices = Choices(labels, task, top, min_score, iou, output_range)
        self.model = open_model(model, **options)
        self._feeder = Feeder(self.model, mean, std, resize, crop, rate)
        self._decoders: dict[tuple[Any, ...], Decoder] = {}
        self._lock = threading.Lock()  # a model with state takes one file at a time

    @property
    def notes(self) -> list[str]:
        """How the files so far were made inputs, and the outputs read."""
        return [*self._feeder.notes(), *dict.fromkeys(x.note for x in self._decoders.values() if x.note)]

    def __call__(self, *files: Input) -> Result:
        """For a photo, a Pillow image, a sound or an .npy; or one for each of several inputs, or an .npz with all."""
        return self._result(files, self._read(files))

    def runs(self, sources: Iterable[File]) -> list[Sequence[File]]:
        """Files and folders, as the files of each run. For several inputs they are one run, unless each has all."""
        files: list[File] = []
        for source in sources:
            files += folders.walk(source, suffixes_in(source, self.model)) if os.path.isdir(source) else [source]
        inputs = len(self.model.inputs)
        return [[file] for file in files] if inputs == 1 or _count_arrays(files[:1]) == inputs else [files]

    def map(self, sources: File | Iterable[File]) -> Iterator[Result]:
        """A result for each file of these files and folders. One that cannot be read has an `error`."""
        return self.stream(self.runs([sources] if isinstance(sources, str | os.PathLike) else sources))

    def stream(self, runs: Iterable[Files]) -> Iterator[Result]:
        """Other threads read the next files while the model runs."""
        readers = min(_MOST_READERS, usable_cores())
        for files, reading in parallel_map(self._read, runs, readers, 2 * readers):
            try:
                yield self._result(files, reading.result())
            except UnreadableError as error:
                yield Result(name_of(files[0]), str(error))

    def _read(self, files: Files) -> _Read | None:
        """None for a sound, which is read as it is run."""
        if len(files) == 1 and kind_of(files[0]) == SOUND:
            return None
        inputs, photo = self._feeder.read(files)
        return _Read(inputs, photo.size if photo else None)

    def _result(self, files: Files, read: _Read | None) -> Result:
        file = name_of(files[0])
        if read is None:
            return self._sound_result(file)
        with self._lock:
            self.model.reset()
            try:
                values = self.model.run(read.inputs)
            except ValueError as error:
                if read.photo:
                    raise
                raise UnreadableError(f"{file}: {error}") from None  # its shapes do not suit the model
        found = layout(replace(self.model.inputs[0], shape=read.inputs[0].shape))
        size = found.size if found else (1, 1)
        view = PhotoView(size, Rectangle(0, 0, *size))
        if read.photo:
            view = PhotoView(read.photo, self._feeder.preprocessing().framing.region(read.photo, size))
        decoder = self._decoder(values, found, on_media=read.photo is not None)
        rows = len(values[0]) if values and values[0].ndim > 1 else 1
        if decoder.task == "raw" or rows == 1 or any(y.shape[:1] != (rows,) for y in values):
            return self._decoded(Result(file, photo=files[0] if read.photo else None), decoder, values, view)
        parts = [self._decoded(Result(file), decoder, [y[at, None] for y in values], view) for at in range(rows)]
        return replace(self._decoded(Result(file), _RAW, values, view), task=decoder.task, parts=parts)

    def _sound_result(self, file: str) -> Result:
        view, parts, columns = PhotoView((1, 1), Rectangle(0, 0, 1, 1)), [], []
        with self._lock:
            self.model.reset()
            for start, end, samples in self._feeder.windows(file):
                columns.append(values := self.model.run([samples]))
                # A window's worth of values is more likely sound again than scores.
                decoder = self._decoder(values, None, on_media=values[0].size < samples.size / 2)
                parts.append(self._decoded(Result(file, seconds=(start, end)), decoder, values, view))
        stacked = [np.stack(column) for column in zip(*columns, strict=True)]
        return self._decoded(Result(file, parts=parts), decoder, stacked, view)

    def _decoded(self, result: Result, decoder: Decoder, values: Sequence[np.ndarray], view: PhotoView) -> Result:
        names = self.model.output_names
        if len(set(names)) < len(names):
            names = tuple(f"output_{at}" for at in range(len(names)))
        found, result.make_mask, result.make_picture = decoder.decode(values, view)
        result.task, result.outputs = decoder.task, dict(zip(names, values, strict=True))
        result.found = {names[at]: findings for at, findings in found.items()}
        return result

    def _decoder(self, values: Sequence[np.ndarray], image: ImageLayout | None, on_media: bool) -> Decoder:
        key = (tuple(y.shape[1:] or y.shape for y in values), image, on_media)
        if key not in self._decoders:
            outputs = [replace(tensor, shape=y.shape) for tensor, y in zip(self.model.outputs, values, strict=True)]
            size, planar = (image.size, image.planar) if image else (None, False)
            levels = self._feeder.preprocessing().levels if image and on_media else None
            run, task = RunOutputs(self.model, outputs, size, planar, on_media, self.choices, levels), self.choices.task
            tried = (find(run) for kind, find in self._DECODERS if outputs and task in (None, kind))
            if (decoder := next(filter(None, tried), _RAW)) is _RAW and task not in (None, "raw"):
                raise ValueError(f"the outputs {outputs} are not those of a model that litejit knows to {task} with")
            self._decoders[key] = decoder
        return self._decoders[key]


def _count_arrays(files: Sequence[File]) -> int:
    """Of the first file, if it is an .npz."""
    if not (files and zipfile.is_zipfile(files[0])):
        return 0
    with zipfile.ZipFile(files[0]) as archive:
        return len(archive.namelist())
