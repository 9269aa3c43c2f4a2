"""One of the models under evaluation, and its answer to an example."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from litejit import ops
from litejit.api.arguments import as_input
from litejit.api.model import load
from litejit.format.files import File
from litejit.graph import Tensor
from litejit.media import bundles
from litejit.media.preprocessing import UnknownNormalizationError, layout
from litejit.ops.tolerances import is_real
from litejit.tasks import postprocessing
from litejit.tasks.datasets import Example
from litejit.tasks.feeding import PHOTO, SOUND, Feeder, UnreadableError, kind_of, read_photo

Pictures = dict[Any, Image.Image]  # one example's photo and its framed forms, which the models share


class Answer(NamedTuple):
    scores: np.ndarray | None  # for each class, if the model is a classifier
    signals: list[np.ndarray]  # the real values by which models are compared
    inputs: list[np.ndarray]


class Candidate:
    """Threads may call it at once, each running the model on itself."""

    def __init__(
        self, name: str, source: File | bytes, compared: bool, feeding: dict[str, Any], options: dict[str, Any]
    ) -> None:
        source = source if isinstance(source, bytes) else bundles.source(source)
        try:
            self.name, self.model = name, load(source, **options)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        self.size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        self.feeder, outputs = Feeder(self.model, **feeding), self.model.outputs
        self.head = next(iter(postprocessing.score_outputs(self.model, outputs, len(outputs) == 1)), None)
        # A lone logistic output is the chance of the second of two classes.
        self._binary = self.head is not None and outputs[self.head].shape[-1] == 1
        if (
            self.head is not None
            and self._binary
            and not postprocessing.ends_in(self.model, outputs[self.head], ops.Logistic)
        ):
            self.head = None
        self.classes = 0 if self.head is None else outputs[self.head].shape[-1] + self._binary
        # A softmax hides small errors, so models are compared on what goes into it.
        last = postprocessing.last_node(self.model, outputs[self.head]) if self.head is not None else None
        self.softmax = last is not None and isinstance(last.op, ops.Softmax)
        self._runner, self._signals = self.model, [at for at, tensor in enumerate(outputs) if is_real(tensor)]
        self._signals.sort(key=lambda at: (outputs[at].shape[1:], self.model.output_names[at]))
        if compared and last and self.softmax:
            self._runner = load(source, outputs=[*(y.index for y in outputs), last.input().index], **options)
            self._signals = [len(outputs) if at == self.head else at for at in self._signals]
        self._signals = self._signals if compared else []
        self._lock = threading.Lock() if self.model.engine.stateful else nullcontext()

    def answer(self, example: Example, shared: Pictures, cores: threading.Semaphore) -> Answer:
        """A sound's scores are the mean over its windows. Every example starts from a fresh state."""
        try:
            calls = self._calls(example, shared)
        except UnknownNormalizationError as error:
            raise ValueError(f"{self.name}: {error}") from None
        with self._lock, cores:
            self._runner.reset()
            columns = list(zip(*map(self._runner.run, calls), strict=True))

        def values(at: int) -> np.ndarray:
            return np.concatenate([postprocessing.real(y, self._runner.outputs[at]).ravel() for y in columns[at]])

        scores = None
        if self.head is not None:
            scores = values(self.head).reshape(-1, self.classes - self._binary).mean(axis=0)
            scores = np.concatenate([1 - scores, scores]) if self._binary else scores
        return Answer(scores, list(map(values, self._signals)), calls[0])

    def _calls(self, example: Example, shared: Pictures) -> list[list[np.ndarray]]:
        content = example.content
        if isinstance(content, str) and kind_of(content) == SOUND:
            return [[window.samples] for window in self.feeder.windows(content)]
        if isinstance(content, str) and kind_of(content) == PHOTO:
            if len(self.model.inputs) != 1:
                raise ValueError(f"{self.name} has the inputs {list(self.model.input_names)}, so it needs an .npz")
            prepare = self.feeder.preprocessing()
            if PHOTO not in shared:
                shared[PHOTO] = read_photo(content)
            if (key := (prepare.framing, prepare.size, prepare.layout.channels)) not in shared:
                shared[key] = prepare.framed(shared[PHOTO])
            return [[prepare.normalized(shared[key])]]
        rows = self.feeder.arrays([content]) if isinstance(content, str) else _rows(example)
        if len(rows) != len(self.model.inputs):
            raise ValueError(f"{self.name} has the inputs {list(self.model.input_names)}, and the data {len(rows)}")
        return [[self._fitted(row, at, example.name, shared) for at, row in enumerate(rows)]]

    def _fitted(self, row: np.ndarray, position: int, name: str, shared: Pictures) -> np.ndarray:
        """A row's floats are real values. Its bytes are a picture's pixels, as is all that comes with a mean or std."""
        tensor = self.model.inputs[position]
        normalized = self.feeder.mean is not None or self.feeder.std is not None
        if layout(tensor) and (normalized or row.dtype == np.uint8):
            prepare = self.feeder.preprocessing(position)
            return prepare(shared.setdefault(position, _picture(row, tensor, name)))
        if normalized and len(self.model.inputs) == 1:
            raise ValueError("mean and std apply to pictures; other arrays are taken as the model's own inputs")
        batch = _batch(row, tensor, name)
        if batch.dtype.kind == "f" and not np.isfinite(batch).all():
            raise UnreadableError(f"{name} holds NaN or infinity")
        if batch.dtype.kind == "f" and tensor.quantization:
            return np.asarray(ops.quantize(batch.astype(np.float32), tensor))
        if batch.dtype.kind == "f" and tensor.dtype.kind in "iu" and np.array_equal(batch, batch.round()):
            batch = batch.astype(int)
        try:
            return as_input(batch, tensor)
        except ValueError as error:
            raise UnreadableError(f"{name}: {error}") from None


def _rows(example: Example) -> Sequence[np.ndarray]:
    cells = [cell for cell in example.content if isinstance(cell, str)]
    try:
        return [np.array(list(map(float, cells)), np.float32)] if cells else list(map(np.asarray, example.content))
    except ValueError as error:
        value = str(error).partition(": ")[2]
        hint = "; write decimals with a point" if "," in value else ""
        raise UnreadableError(f"{example.name}: {value} is not a number{hint}") from None


def _batch(row: np.ndarray, tensor: Tensor, name: str) -> np.ndarray:
    """A batch of one. The row may lack axes of length 1, or be flat."""
    shape = (1, *tensor.shape[1:]) if len(tensor.shape) > 1 else tensor.shape
    if row.size == np.prod(shape) and (row.ndim == 1 or np.squeeze(row).shape == tuple(n for n in shape if n != 1)):
        return row.reshape(shape)
    batch, sizes = row[None] if row.ndim < len(shape) else row, tensor.signature or shape
    if batch.ndim != len(shape) or any(n not in (-1, m) for n, m in zip(sizes, batch.shape, strict=True)):
        raise UnreadableError(f"{name} has shape {list(row.shape)}, but the model's input is {tensor!r}")
    return batch


def _picture(row: np.ndarray, tensor: Tensor, name: str) -> Image.Image:
    pixels = _batch(row, tensor, name)[0] if row.ndim in (1, 4) else row
    pixels = pixels.transpose(1, 2, 0) if pixels.ndim == 3 and pixels.shape[2] not in (1, 3) else pixels
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,)):
        raise UnreadableError(f"{name} has shape {list(row.shape)}, which is not a grey or RGB picture's")
    if pixels.dtype.kind not in "iuf" or not np.array_equal(pixels, np.clip(pixels.round(), 0, 255)):
        raise UnreadableError(f"{name} is not pixels from 0 to 255; leave out mean and std if it is normalized already")
    return Image.fromarray(pixels.astype(np.uint8).reshape(pixels.shape[: 3 if pixels.shape[2:] == (3,) else 2]))
