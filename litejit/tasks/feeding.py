"""A model's inputs from a user's files, of whichever kind."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from litejit.api.arguments import as_input, in_order
from litejit.api.model import Model, load
from litejit.format.files import File
from litejit.media import arrays, bundles, folders, images, preprocessing, sound
from litejit.media.framing import Framing
from litejit.media.preprocessing import Preprocessing
from litejit.runtime.file import ModelLike

Input = File | Image.Image

PHOTO, SOUND, ARRAY = "photo", "sound", "array"


class UnreadableError(ValueError):
    """One file or row is at fault, and not the model or the options, so the others can go on."""


def kind_of(file: Input) -> str:
    if isinstance(file, Image.Image):
        return PHOTO
    if not isinstance(file, str | os.PathLike):
        raise ValueError(
            f"an input is a path or a Pillow image, not {type(file).__name__}; for pixels, use Image.fromarray"
        )
    suffix = os.path.splitext(file)[1].lower()
    if suffix in sound.SUFFIXES or suffix in sound.UNSUPPORTED_FORMATS:
        return SOUND
    return ARRAY if suffix in arrays.SUFFIXES else PHOTO


def name_of(file: Input) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "the image"


def suffixes_in(folder: File, model: Model) -> set[str]:
    """Of the files in a folder that are meant for the model: its photos or sounds, or else its arrays."""
    takes_photos = preprocessing.layout(model.inputs[0]) is not None
    photos, sounds = {*images.suffixes(), *images.UNSUPPORTED_FORMATS}, {*sound.SUFFIXES, *sound.UNSUPPORTED_FORMATS}
    for suffixes in photos if takes_photos else sounds, set(arrays.SUFFIXES), photos | sounds:
        if next(folders.walk(folder, suffixes), None):
            return suffixes
    raise ValueError(f"there are no images, sounds or arrays in the folder {folder}")


def open_model(model: ModelLike | Model, **options: Any) -> Model:
    """As `load`, which also takes BUNDLE.task:NAME."""
    if isinstance(model, Model):
        if options:
            raise ValueError(f"{', '.join(options)} cannot be set for a model that is already loaded")
        return model
    return load(bundles.source(model) if isinstance(model, str | os.PathLike) else model, **options)


def read_photo(file: Input) -> Image.Image:
    try:
        return images.read_image(file)
    except ValueError as error:
        raise UnreadableError(str(error)) from None


@dataclass
class Feeder:
    """Makes one model's inputs, with the user's options. Threads may share it."""

    model: Model
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    resize: str | None = None
    crop: float | None = None
    rate: int | None = None
    usual_framing: Framing | None = None  # for a model that states none
    _photos: dict[int, Preprocessing] = field(default_factory=dict)
    _sound: sound.Windowing | None = None

    def notes(self) -> list[str]:
        """How photos and sounds have been made inputs so far."""
        return list(dict.fromkeys(str(way) for way in (*self._photos.values(), self._sound) if way))

    @property
    def saw_photos(self) -> bool:
        return 0 in self._photos

    def preprocessing(self, position: int = 0) -> Preprocessing:
        if position not in self._photos:
            options = self.mean, self.std, self.resize, self.crop, self.usual_framing
            self._photos[position] = preprocessing.for_input(self.model.module, self.model.inputs[position], *options)
        return self._photos[position]

    def windows(self, file: File) -> Iterator[sound.SoundWindow]:
        if len(self.model.inputs) != 1:
            raise ValueError(f"a sound is for a model with one input, but this has {list(self.model.input_names)}")
        self._sound = self._sound or sound.for_input(self.model.module, self.model.inputs[0], self.rate)
        try:
            if encoding := sound.UNSUPPORTED_FORMATS.get(Path(file).suffix.lower()):
                raise ValueError(f"cannot read {file}: libsndfile does not read {encoding}; save it as WAV or FLAC")
            yield from self._sound(file)
        except ValueError as error:
            raise UnreadableError(str(error)) from None

    def read(self, files: Sequence[Input]) -> tuple[list[np.ndarray], Image.Image | None]:
        """The inputs from an .npy or a photo for each in order, or an .npz with them by name; and the first's photo."""
        values, first = self._values(files)
        try:
            return [as_input(value, tensor) for value, tensor in zip(values, self.model.inputs, strict=True)], first
        except ValueError as error:
            raise UnreadableError(f"{', '.join(map(name_of, files))}: {error}") from None

    def arrays(self, files: Sequence[Input]) -> list[np.ndarray]:
        """One for each input, not yet checked against it."""
        return self._values(files)[0]

    def _values(self, files: Sequence[Input]) -> tuple[list[np.ndarray], Image.Image | None]:
        names, first = self.model.input_names, None
        values: list[np.ndarray] = []
        named: dict[str, np.ndarray] = {}
        for file in files:
            path = name_of(file)
            if kind_of(file) == ARRAY:
                unnamed, by_name = self._arrays(path)
                values, named = values + unnamed, named | by_name
            elif len(values) >= len(names):
                raise ValueError(f"{path} is one file too many: the model's inputs are {list(names)}")
            elif kind_of(file) == SOUND:
                values.append(next(self.windows(path)).samples)
            else:
                prepare, photo = self.preprocessing(len(values)), read_photo(file)
                first = first if values else photo
                values.append(prepare(photo))
        try:
            return in_order(names, values, named), first
        except ValueError as error:
            raise UnreadableError(f"{', '.join(map(name_of, files))}: {error}") from None

    def _arrays(self, file: File) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """Those that go by their order, and those that go by name."""
        try:
            loaded = arrays.read(file)
        except ValueError as error:
            raise UnreadableError(str(error)) from None
        if isinstance(loaded, np.ndarray):
            return [loaded], {}
        unnamed = list(loaded) == [f"arr_{at}" for at in range(len(loaded))]  # as `numpy.savez` calls them
        if unnamed or len(loaded) == 1 == len(self.model.inputs):
            return list(loaded.values()), {}
        return [], loaded
