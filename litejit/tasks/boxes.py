"""A detector's outputs as boxes on the photo: TFLite's SSD, and Ultralytics' YOLO."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from PIL import Image

from litejit.media import labels, ultralytics
from litejit.ops.detection import DetectionPostProcess, overlaps
from litejit.tasks import endings
from litejit.tasks.decoding import Decoded, Decoder, Subject, View, label_of
from litejit.tasks.results import NO_CLASS, Box

_SSD_SCORE, _YOLO_SCORE = 0.4, 0.25
_MOST_BOXES = 300
_MOST_SHARE = 4  # coordinates beyond this are pixels, and not shares of the input


def ssd(subject: Subject) -> Decoder | None:
    outputs, choices = subject.outputs, subject.choices
    nodes = [endings.last_node(subject.model, tensor) for tensor in outputs]
    node = next((node for node in nodes if node and isinstance(node.op, DetectionPostProcess)), None)
    indices = [tensor.index for tensor in outputs]
    if node is None or not all(tensor.index in indices for tensor in node.outputs):
        return None
    assert isinstance(node.op, DetectionPostProcess)
    positions = [indices.index(tensor.index) for tensor in node.outputs]
    names = subject.labels(positions[1], node.op.num_classes)
    if names and names[0] and labels.is_background(names[0]):  # which the operator does not count
        names = names[1:]

    def decode(values: Sequence[np.ndarray], view: View) -> Decoded:
        corners, classes, scores, count = (values[at][0] for at in positions)
        kept = np.flatnonzero(scores[: int(count)] >= choices.least_score(_SSD_SCORE))[: choices.top]
        return Decoded({positions[0]: _boxes(names, classes[kept], scores[kept], corners[kept][:, [1, 0, 3, 2]], view)})

    return Decoder("detect", decode)


def yolo(subject: Subject) -> Decoder | None:
    """A column for each cell: a box's centre and size, and each class's score. Or, suppressed already, a row for each
    box: its corners, score and class. Either may go on with the weights of a segmenter's prototype masks.
    """
    outputs, choices, size = subject.outputs, subject.choices, subject.size
    export = ultralytics.export(subject.model.module)
    if size is None or (export and export.task not in ("detect", "segment", "pose")):
        return None
    head = ultralytics.find_head(outputs, size)
    by_cell = head is not None
    if head is None and export:
        head = next((at for at, y in enumerate(outputs) if len(y.shape) == 3 and y.shape[2] >= 6), None)
    if head is None:
        return None
    prototypes = next((at for at, y in enumerate(outputs) if len(y.shape) == 4), None)
    weights = 0 if prototypes is None else outputs[prototypes].shape[1 if subject.planar else 3]
    count = len(export.names) if export else outputs[head].shape[1] - 4 - weights
    if count < 1 or (by_cell and outputs[head].shape[1] < 4 + count + weights):
        return None
    names = labels.fit(subject.labels(head, count), count)

    def decode(values: Sequence[np.ndarray], view: View) -> Decoded:
        rows = endings.real(values[head][0], outputs[head])
        rows = rows.T if by_cell else rows
        corners = rows[:, :4] / (size * 2 if rows[:, :4].max(initial=0) > _MOST_SHARE else 1)
        if by_cell:
            corners = np.hstack([corners[:, :2] - corners[:, 2:] / 2, corners[:, :2] + corners[:, 2:] / 2])
            scores, classes = rows[:, 4 : 4 + count].max(axis=1), rows[:, 4 : 4 + count].argmax(axis=1)
        else:
            scores, classes = rows[:, 4], np.round(rows[:, 5])
        kept = endings.best(scores, int((scores >= choices.least_score(_YOLO_SCORE)).sum()))
        most = choices.top or _MOST_BOXES
        kept = kept[_suppress(corners[kept], classes[kept], choices.iou, most)] if by_cell else kept[:most]
        boxes = _boxes(names, classes[kept], scores[kept], corners[kept], view)
        if prototypes is None:
            return Decoded({head: boxes})
        planes = endings.real(values[prototypes][0], outputs[prototypes])
        planes = planes if subject.planar else planes.transpose(2, 0, 1)
        return Decoded({head: boxes}, partial(_instances, boxes, rows[kept, -weights:], planes, view))

    note = None if export else f"The output is read as YOLO's boxes of {count} classes, going by its shape."
    return Decoder("detect", decode, note)


def _suppress(corners: np.ndarray, classes: np.ndarray, iou: float, most: int) -> list[int]:
    """Of boxes by falling score, those that overlap no better one of their class by more than `iou`."""
    kept: list[int] = []
    waiting = np.arange(len(corners))
    while len(waiting) and len(kept) < most:
        first, rest = waiting[0], waiting[1:]
        kept.append(first)
        with np.errstate(invalid="ignore"):
            waiting = rest[
                (classes[rest] != classes[first]) | ~(overlaps(corners[first, None], corners[rest])[0] > iou)
            ]
    return kept


def _boxes(names: Sequence[str], classes: np.ndarray, scores: np.ndarray, corners: np.ndarray, view: View) -> list[Box]:
    placed = np.sort(view.place(np.nan_to_num(corners)).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    rows = zip(classes.astype(int).tolist(), scores.tolist(), placed.tolist(), strict=True)
    return [Box(number, label_of(names, number), score, *edges) for number, score, edges in rows]


def _instances(boxes: Sequence[Box], weights: np.ndarray, prototypes: np.ndarray, view: View) -> np.ndarray:
    """An object is where its sum of the prototypes is positive, within its box. The surest lies on top."""
    mask = np.full(view.size[::-1], NO_CLASS, np.int32)
    for box, mix in zip(boxes[::-1], weights[::-1], strict=True):
        inside = slice(round(box.top), round(box.bottom)), slice(round(box.left), round(box.right))
        logits = view.spread(np.tensordot(mix, prototypes, 1), Image.Resampling.BILINEAR, -1)
        mask[inside][logits[inside] > 0] = box.number
    return mask
