"""A segmenter's output as the class of each of the photo's pixels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from litejit import ops
from litejit.media import labels
from litejit.ops.tolerances import is_real
from litejit.tasks import postprocessing
from litejit.tasks.decoding import MOST_STRIDE, Decoded, Decoder, PhotoView, RunOutputs, label_of
from litejit.tasks.results import NO_CLASS, Segment

_MOST_CLASSES = 255  # a deeper map is more likely a backbone's features


def segmenter(run: RunOutputs) -> Decoder | None:
    """The output has a score for each class at each place, or the foreground's alone, or the class itself."""
    tensor, choices = run.outputs[0], run.choices
    if run.size is None or len(tensor.shape) not in (3, 4):
        return None
    shape = (*tensor.shape, 1)[1:4]
    height, width, depth = (*shape[1:], shape[0]) if run.planar and len(tensor.shape) == 4 else shape
    scored = is_real(tensor)
    last = postprocessing.last_node(run.model, tensor)
    chosen_from = last.input().shape[1 if run.planar else -1] if last and isinstance(last.op, ops.ArgMax) else None
    logistic = postprocessing.ends_in(run.model, tensor, ops.Logistic)
    if choices.task is None:
        across, down = run.size[0] / width, run.size[1] / height
        covers = len(run.outputs) == 1 and abs(across / down - 1) < 0.1 and 1 <= across <= MOST_STRIDE
        # With one or three channels it may as well be a depth map or a picture.
        distinctive = logistic if depth == 1 else depth != 3 or postprocessing.ends_in(run.model, tensor, ops.Softmax)
        labelled = choices.labels is not None or labels.packed(run.model.module)
        if not (covers and (labelled or not scored or (distinctive and depth <= _MOST_CLASSES))):
            return None
    if not scored and (depth != 1 or tensor.dtype.kind not in "iub"):
        return None
    names = run.labels(0, max(2, depth) if scored else chosen_from)
    if scored and depth == 1:
        names = labels.fit(names if len(names) > 1 else [labels.BACKGROUND, *(names or ["foreground"])], 2)
    elif scored:
        names = labels.fit(names, depth)

    def decode(values: Sequence[np.ndarray], view: PhotoView) -> Decoded:
        planes = postprocessing.real(values[0], tensor)
        planes = (
            planes.reshape(depth, height, width)
            if run.planar
            else planes.reshape(height, width, depth).transpose(2, 0, 1)
        )
        if scored and depth == 1:
            chances = logistic or 0 <= planes.min() <= planes.max() <= 1  # as against logits
            planes = np.concatenate([np.full_like(planes, choices.least_score(0.5 if chances else 0)), planes])
        classes = planes.argmax(axis=0) if scored else planes[0].astype(int)
        numbers, counts = np.unique(classes[view.inside(height, width)], return_counts=True)
        order = postprocessing.best(counts, choices.top or len(counts))
        found = [
            Segment(int(numbers[at]), label_of(names, numbers[at]), float(counts[at] / counts.sum())) for at in order
        ]
        if scored:
            return Decoded({0: found}, partial(_winners, {number: planes[number] for number in numbers}, view))
        return Decoded({0: found}, lambda: view.spread(classes, Image.Resampling.NEAREST, NO_CLASS).astype(np.int32))

    return Decoder("segment", decode)


def _winners(planes: dict[int, np.ndarray], view: PhotoView) -> np.ndarray:
    """The scores are enlarged, and not the classes, so that the edges are smooth."""
    mask, highest = np.full(view.size[::-1], NO_CLASS, np.int32), np.full(view.size[::-1], -np.inf, np.float32)
    for number, plane in planes.items():
        scores = view.spread(plane, Image.Resampling.BILINEAR, -np.inf)
        mask[scores > highest] = number
        np.maximum(highest, scores, out=highest)
    return mask
