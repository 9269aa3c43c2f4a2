"""Scoring models on a data set, against its truth and against the first of them."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from litejit.delegate.cpu.system import usable_cores
from litejit.format.files import File
from litejit.media import labels as label_files
from litejit.media import provenance
from litejit.media.preprocessing import stated_framing
from litejit.media.progress import Progress, no_progress
from litejit.runtime.options import Options
from litejit.tasks import measures
from litejit.tasks.candidate import Answer, Candidate, Pictures
from litejit.tasks.datasets import Example, open_dataset
from litejit.tasks.decoding import label_of
from litejit.tasks.feeding import PHOTO, UnreadableError, kind_of, read_photo
from litejit.tasks.gallery import GalleryItem, thumbnail
from litejit.tasks.parallel import parallel_map
from litejit.tasks.results import Guess
from litejit.tasks.scores import ClassScore, Evaluation, Score
from litejit.tasks.tally import TOP, Highest, Tally
from litejit.tasks.truth import Truth, resolve

ModelSource = File | bytes

_CASES = 20
_MOST_UNREADABLE = 100  # unreadable examples at the start, after which the rest are not tried


def evaluate(
    models: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource],
    data: File,
    *,
    labels: label_files.Labels | None = None,
    truth: str | None = None,
    ignore_truth: bool = False,
    offset: int = 0,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    resize: str | None = None,
    crop: float | None = None,
    rate: int | None = None,
    threads: int = -1,
    progress: Progress = no_progress,
    on_unreadable: Callable[[str], None] = lambda _: None,
    **options: Any,
) -> Evaluation:
    """Score one or more models, given as paths or bytes, and compare the others with the first.

    Args:
        data: a folder with one for each class, or with plain files; an .npz or .npy; or a CSV.
        labels: a file or a list of the classes' names, in place of the models' own.
        truth: the array or column that holds it, where that is not plain.
        ignore_truth: only compare the models.
        offset: added to a truth that is a number, to give the first model's class.
        mean, std, resize, crop, rate: as for `Predictor`. Other keywords go to `load`.
        threads: how many examples the models run on at once, while as many more are read; -1 for every core.
        progress: called with the stage, how much of it is done, and its total or None.
        on_unreadable: called with the message for each example that is passed over.
    """
    threads = threads if Options(threads).threads > 0 else usable_cores()
    named, feeding = _named(models), {"mean": mean, "std": std, "resize": resize, "crop": crop, "rate": rate}
    progress("Compiling", 0, None)
    candidates = [Candidate(name, source, len(named) > 1, feeding, options) for name, source in named]
    _frame_alike(candidates)
    dataset = open_dataset(data, candidates[0].model, truth)
    job = _Job(candidates, labels, set() if ignore_truth else dataset.truths, offset)
    cores, unreadable, reported = threading.Semaphore(threads), [], 0

    def answers(example: Example) -> tuple[list[Answer], Image.Image | None]:
        shared: Pictures = {}
        return [candidate.answer(example, shared, cores) for candidate in candidates], shared.get(0)

    for example, future in parallel_map(answers, dataset.examples(), 2 * threads, 4 * threads):
        try:
            job.add(example, *future.result())
        except UnreadableError as error:
            unreadable.append(str(error))
            if not job.count and len(unreadable) >= min(_MOST_UNREADABLE, dataset.length):
                raise ValueError(f"none of the first {len(unreadable)} examples can be used: {unreadable[0]}") from None
        if job.count:  # until then the messages wait, so that a fault in every example is reported once
            for message in unreadable[reported:]:
                on_unreadable(message)
            reported = len(unreadable)
        progress("Evaluating", job.count + len(unreadable), dataset.length)
    return job.evaluation(os.fspath(data), unreadable)


def _named(models: ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource]) -> list[tuple[str, ModelSource]]:
    """A file goes by its own name, or by its whole path where two have the same."""
    if not models:
        raise ValueError("there is no model to evaluate")
    if isinstance(models, Mapping):
        return list(models.items())
    sources = [models] if isinstance(models, str | os.PathLike | bytes) else list(models)
    paths = [f"model {at}" if isinstance(source, bytes) else os.fspath(source) for at, source in enumerate(sources, 1)]
    return list(zip(short_names(paths), sources, strict=True))


def short_names(paths: Sequence[str]) -> list[str]:
    """A different one for each."""
    options = [Path(path).name.removesuffix(".tflite") for path in paths], list(paths)
    numbered = [f"{path} ({at})" for at, path in enumerate(paths, 1)]
    return next((names for names in options if len(set(names)) == len(names)), numbered)


def _frame_alike(candidates: Sequence[Candidate]) -> None:
    """A model that does not say how photos are framed sees them as the first that does, such as its quantized copy."""
    stated = (stated_framing(x.model.module, tensor) for x in candidates for tensor in x.model.inputs[:1])
    framing = next(filter(None, stated), None)
    for candidate in candidates:
        candidate.feeder.usual_framing = framing


class _Job:
    def __init__(
        self, candidates: Sequence[Candidate], labels: label_files.Labels | None, truths: set[Truth], offset: int
    ) -> None:
        self._candidates, first = candidates, candidates[0]
        self._tallies = [Tally(candidate.classes - first.classes) for candidate in candidates]
        odd = next((x for x in candidates if not x.classes or not _same_classes(x.classes, first.classes)), None)
        if odd and truths:
            problem = (
                f"has {odd.classes} classes and {first.name} {first.classes}" if odd.classes else "is not a classifier"
            )
            raise ValueError(f"{odd.name} {problem}. To compare models only, add --ignore-truth")
        if odd:
            self._tallies = [Tally() for _ in candidates]
        self._labels = [] if odd else _labels(candidates, labels)
        self._truths, self._numbered = resolve(truths, self._labels, first.classes, offset)
        # Any row of numbers has a largest, so unless something says that they are scores, there is no agreement.
        self._classifies = not odd and bool(
            truths or self._labels or first.softmax or len(first.model.inputs[0].shape) == 4
        )
        self._offset, self._inputs = offset, list[list[np.ndarray]]()
        self._disagreements, self._mistakes = (Highest[tuple[GalleryItem, Example]](_CASES) for _ in range(2))
        self.count = self._labelled = 0

    def add(self, example: Example, answers: Sequence[Answer], picture: Image.Image | None) -> None:
        self.count += 1
        self._inputs = self._inputs or [answer.inputs for answer in answers]
        for tally, answer in zip(self._tallies[1:], answers[1:], strict=True):
            tally.add_signals(answer, answers[0])
        if not self._classifies:
            return
        scores = [answer.scores for answer in answers if answer.scores is not None]
        truth = None if example.truth is None else self._truths.get(example.truth)
        choices = list(map(Tally.choice, self._tallies, scores))
        self._labelled += truth is not None
        for tally, row in zip(self._tallies, scores, strict=True):
            tally.add_classes(row, truth, choices[0])
        for cases, others in (self._disagreements, choices), (self._mistakes, [] if truth is None else [truth]):
            if rivals := set(others) - {choices[0]}:
                guesses = [Guess(x, self._label(x), float(row.max())) for x, row in zip(choices, scores, strict=True)]
                case = GalleryItem(example.name, truth, None if truth is None else self._label(truth), guesses, picture)
                lead = scores[0].max() - min(scores[0][max(rival, 0)] for rival in rivals)  # the first model's
                cases.add(0 if math.isnan(lead) else float(lead), (case, example))

    def evaluation(self, data: str, unreadable: list[str]) -> Evaluation:
        models = [self._score(at) for at in range(len(self._candidates))]
        disagreements, mistakes = (
            [_pictured(*x) for x in cases.items()] for cases in (self._disagreements, self._mistakes)
        )
        return Evaluation(
            data, self.count, self._labelled, models, disagreements, mistakes, unreadable, self._notes(models)
        )

    def _score(self, at: int) -> Score:
        candidate, tally, known = self._candidates[at], self._tallies[at], self._labelled
        classes = []
        for number, counts in tally.choices.items():
            wrong = next((self._label(choice) for choice, _ in counts.most_common(2) if choice != number), None)
            classes.append(ClassScore(number, self._label(number), counts.total(), counts[number], wrong))
        return Score(
            name=candidate.name,
            size=candidate.size,
            latency=measures.latency(candidate.model, self._inputs[at]),
            preprocessing=" ".join(candidate.feeder.notes()),
            top1=measures.share(tally.right(), known) if known else None,
            top5=measures.share(tally.in_top, known) if known and candidate.classes > TOP else None,
            top1_change=measures.change(tally.gained, tally.lost, known) if known and at else None,
            agreement=measures.share(tally.agreed, self.count) if self._classifies and at else None,
            snr=tally.snr(),
            classes=sorted(classes, key=ClassScore.rank),
        )

    def _notes(self, models: Sequence[Score]) -> list[str]:
        found = [
            f"{x.name} has random weights, so its classes mean nothing."
            for x in self._candidates
            if provenance.is_seeded(x.model.module)
        ]
        found += [
            f"The outputs of {x.name} are not like the first model's, or not finite, so it has no signal to noise."
            for x in models[1:]
            if x.snr is None
        ]
        if any(x.snr is not None for x in models) and any(x.softmax for x in self._candidates):
            found.append("Signal to noise is taken before the softmax.")
        framings = {x.feeder.preprocessing().framing for x in self._candidates if x.feeder.saw_photos}
        if len({(x.resize, x.crop) for x in framings}) > 1:
            found.append("The models saw the photos framed differently; --resize or --crop frames them alike.")
        elif len(framings) > 1:
            found.append("The models saw the photos resized with different filters, as each records.")
        if not self._labelled and len(models) == 1:
            found.append("For accuracy, give a folder for each class; for a comparison, a second model.")
        tally = self._tallies[0]
        for step in (-1, 1) if self._numbered else ():
            if tally.right(step) > 2 * tally.right() + 2 and tally.right(step) > 2 * tally.right(-step):
                found.append(
                    f"The truth's numbers seem off by one: with --offset {self._offset + step}, "
                    f"{models[0].name} has a top-1 of {tally.right(step) / self._labelled:.1%}."
                )
        return found

    def _label(self, number: int) -> str:
        return label_of(self._labels, number) or (f"class {number}" if number >= 0 else label_files.BACKGROUND)


def _same_classes(one: int, other: int) -> bool:
    return one == other or {one, other} == {label_files.IMAGENET_CLASSES, label_files.IMAGENET_CLASSES + 1}


def _labels(candidates: Sequence[Candidate], given: label_files.Labels | None) -> list[str]:
    """For the first model's classes: the user's, or those of the first model that carries any."""
    classes = candidates[0].classes
    lists = (label_files.choose(given, x.model.module, x.head or 0, classes) for x in candidates)
    found = [(x.name, label_files.fit(names, classes)) for x, names in zip(candidates, lists, strict=True) if names]
    for name, names in found[1:]:
        if names != found[0][1] and sorted(names) == sorted(found[0][1]):
            raise ValueError(f"{name} has its classes in another order than {found[0][0]}; evaluate each alone")
    return found[0][1] if found else []


def _pictured(case: GalleryItem, example: Example) -> GalleryItem:
    """A photo is read again, so that none is held while the data streams."""
    with suppress(UnreadableError):
        if isinstance(example.content, str) and kind_of(example.content) == PHOTO:
            return case._replace(picture=thumbnail(read_photo(example.content)))
    return case._replace(picture=case.picture and thumbnail(case.picture))
