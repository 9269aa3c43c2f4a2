"""Naming what is in photos."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from litejit import ops
from litejit.api.model import load
from litejit.media import labels as label_files
from litejit.media.images import read_image
from litejit.models.building import build_pretrained
from litejit.models.network import CLASSES
from litejit.models.pretrained import Folder, class_names
from litejit.quant.calibrate import Progress, quietly
from litejit.quant.running import stored

File = str | os.PathLike[str]

DEFAULT_MODEL = "mobilenet_v2_qs8"

_BATCH = 16


class Guess(NamedTuple):
    number: int  # of the ImageNet class
    label: str
    score: float  # from 0 to 1


class Classifier:
    """A pretrained MobileNet with its preprocessing and class names.

    `weights` is a folder with timm's files, and `labels` a file with one class a row; each is otherwise downloaded.
    """

    def __init__(
        self,
        name: str = DEFAULT_MODEL,
        *,
        weights: Folder | None = None,
        labels: File | None = None,
        threads: int = 1,
        progress: Progress = quietly,
    ) -> None:
        given = None if labels is None else _read_labels(labels)
        content, self._preprocessing = build_pretrained(name, weights, progress)
        self.labels = given or class_names()
        # An 8-bit softmax cannot rank the classes below 1/256, so the scores are made from the logits.
        self._model = load(content, threads=threads, outputs=["logits"])

    def __call__(self, file: File, top: int = 5) -> list[Guess]:
        """The likeliest classes of one photo."""
        return self._guesses([self._read(file)], top)[0]

    def classify_files(self, files: Sequence[File], top: int = 5) -> Iterator[list[Guess] | ValueError]:
        """For each photo its likeliest classes, or the reason why it cannot be read."""
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as readers:  # decoding takes longer than the model
            for start in range(0, len(files), _BATCH):
                batch = list(readers.map(self._try_to_read, files[start : start + _BATCH]))
                guesses = iter(self._guesses([x for x in batch if not isinstance(x, ValueError)], top))
                yield from (x if isinstance(x, ValueError) else next(guesses) for x in batch)

    def _read(self, file: File) -> np.ndarray:
        [tensor] = self._model.inputs
        return stored(self._preprocessing(read_image(file), tensor.shape[1]), tensor)

    def _try_to_read(self, file: File) -> np.ndarray | ValueError:
        try:
            return self._read(file)
        except ValueError as error:
            return ValueError(str(error))  # without the traceback, which holds the picture

    def _guesses(self, pictures: list[np.ndarray], top: int) -> list[list[Guess]]:
        if top < 1:
            raise ValueError(f"top must be at least 1, not {top}")
        if not pictures:
            return []
        logits = ops.dequantize(self._model(np.stack(pictures)), self._model.outputs[0])
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
        return [
            [Guess(int(at), self.labels[at], float(row[at])) for at in np.argsort(-row, kind="stable")[:top]]
            for row in scores
        ]


def _read_labels(path: File) -> list[str]:
    """TFLite's lists have a background class ahead of ImageNet's."""
    names = label_files.read(path, CLASSES)
    if len(names) not in (CLASSES, CLASSES + 1):
        raise ValueError(f"{os.fspath(path)} has {len(names)} labels, but the model has {CLASSES} classes")
    return names[-CLASSES:]
