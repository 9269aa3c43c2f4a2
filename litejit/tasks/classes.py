"""A classifier's outputs as its likeliest classes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from litejit.media import labels, provenance
from litejit.tasks import postprocessing
from litejit.tasks.decoding import Decoded, Decoder, PhotoView, RunOutputs, label_of
from litejit.tasks.results import Guess

_TOP = 5


def classifier(run: RunOutputs, softmax: bool = False) -> Decoder | None:
    """With `softmax`, the outputs are logits, and the scores are made from them."""
    model, outputs, choices = run.model, run.outputs, run.choices
    asked = choices.task is not None or choices.labels is not None
    if not (heads := postprocessing.score_outputs(model, outputs, asked or (run.on_media and len(outputs) == 1))):
        return None
    if provenance.is_seeded(model.module):
        note = "This model's weights are random, so it has no top classes. `litejit classify` has trained ones."
        return Decoder("classify", lambda *_: Decoded({heads[0]: []}), note)
    counts = {at: outputs[at].shape[-1] for at in (heads if choices.labels is None else heads[:1])}
    names = {at: labels.fit(run.labels(at, count), count) for at, count in counts.items()}

    def guesses(at: int, values: np.ndarray) -> list[Guess]:
        # A model that takes a whole sound gives a row for each of its frames.
        scores = postprocessing.real(values, outputs[at]).reshape(-1, counts[at]).mean(axis=0)
        if softmax:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        chosen = postprocessing.best(scores, choices.top or _TOP).tolist()
        least = choices.least_score(-np.inf)
        return [
            Guess(number, label_of(names[at], number), float(scores[number]))
            for number in chosen
            if not scores[number] < least
        ]

    def decode(values: Sequence[np.ndarray], _: PhotoView) -> Decoded:
        return Decoded({at: guesses(at, values[at]) for at in counts})

    return Decoder("classify", decode)
