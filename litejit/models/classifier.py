"""Naming what is in photos."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial

from litejit.api.model import load
from litejit.format.files import File
from litejit.media import labels as label_files
from litejit.media.progress import Progress, no_progress
from litejit.models.building import build_from
from litejit.models.names import parse
from litejit.models.network import CLASSES
from litejit.models.pretrained import Checkpoint, Folder, class_names
from litejit.tasks import classes
from litejit.tasks.predictor import Predictor
from litejit.tasks.results import Guess

DEFAULT_MODEL = "mobilenet_v2_qs8"


class _OnLogits(Predictor):
    """An 8-bit softmax cannot rank the classes below 1/256, so the scores are made from the logits."""

    _DECODERS = (("classify", partial(classes.classifier, softmax=True)),)


class Classifier:
    """A pretrained MobileNet with its preprocessing and class names.

    `weights` is a folder with timm's files, and `labels` a file of the classes' names; each is otherwise downloaded.
    """

    def __init__(
        self,
        name: str = DEFAULT_MODEL,
        *,
        weights: Folder | None = None,
        labels: File | None = None,
        threads: int = 1,
        device: str | None = None,
        progress: Progress = no_progress,
    ) -> None:
        given = None if labels is None else label_files.fit(label_files.read(labels, CLASSES), CLASSES)
        checkpoint = Checkpoint(parse(name), weights)
        self.labels = given or class_names()
        self._model = load(build_from(checkpoint, progress), threads=threads, device=device, outputs=["logits"])

    def __call__(self, file: File, top: int = 5) -> list[Guess]:
        """The likeliest classes of one photo."""
        return self.predictor(top)(file).classes

    def classify_files(self, files: Iterable[File], top: int = 5) -> Iterator[list[Guess] | ValueError]:
        """For each photo its likeliest classes, or the reason why it cannot be read."""
        results = self.predictor(top).stream([file] for file in files)
        return (result.classes if result.error is None else ValueError(result.error) for result in results)

    def predictor(self, top: int = 5) -> Predictor:
        return _OnLogits(self._model, labels=self.labels, task="classify", top=top)
