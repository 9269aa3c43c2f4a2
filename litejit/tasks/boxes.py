"""A detector's outputs as boxes on the photo: TFLite's SSD, and Ultralytics' YOLO."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from functools import partial

import numpy as np
from PIL import Image

from litejit.graph import Tensor
from litejit.media import labels, ultralytics
from litejit.media.framing import Size
from litejit.ops.detection import DetectionPostProcess, overlaps
from litejit.tasks import postprocessing
from litejit.tasks.decoding import Decoded, Decoder, PhotoView, RunOutputs, label_of
from litejit.tasks.results import NO_CLASS, Box

_SSD_SCORE, _YOLO_SCORE = 0.4, 0.25
_MOST_BOXES = 300
_ANCHORS = 3  # in each cell
_MOST_SHARE = 4  # coordinates beyond this are pixels, and not shares of the input


def ssd(run: RunOutputs) -> Decoder | None:
    outputs, choices = run.outputs, run.choices
    nodes = [postprocessing.last_node(run.model, tensor) for tensor in outputs]
    node = next((node for node in nodes if node and isinstance(node.op, DetectionPostProcess)), None)
    indices = [tensor.index for tensor in outputs]
    if node is None or not all(tensor.index in indices for tensor in node.outputs):
        return None
    assert isinstance(node.op, DetectionPostProcess)
    positions = [indices.index(tensor.index) for tensor in node.outputs]
    names = run.labels(positions[1], node.op.num_classes)
    if 0 < len(names) != node.op.num_classes and names[0] and labels.is_background(names[0]):
        names = names[1:]  # the operator does not count the background

    def decode(values: Sequence[np.ndarray], view: PhotoView) -> Decoded:
        corners, classes, scores, count = (values[at][0] for at in positions)
        kept = np.flatnonzero(scores[: int(count)] >= choices.least_score(_SSD_SCORE))[: choices.top]
        return Decoded({positions[0]: _boxes(names, classes[kept], scores[kept], corners[kept][:, [1, 0, 3, 2]], view)})

    return Decoder("detect", decode)


class _Form(Enum):
    """Of YOLO's output. After these values may come key points, or the weights of a segmenter's prototype masks."""

    CELLS = auto()  # a column for each cell of the grids: a box's centre and size, and each class's score
    ANCHORS = auto()  # YOLOv5's row for each anchor: the same, with the chance of any object before the scores
    BOXES = auto()  # YOLOv10's row for each box: its corners, score and class. Near copies still occur


def yolo(run: RunOutputs) -> Decoder | None:
    outputs, choices, size = run.outputs, run.choices, run.size
    export = ultralytics.export(run.model.module)
    prototypes = next((at for at, y in enumerate(outputs) if len(y.shape) == 4), None)
    weights = 0 if prototypes is None else outputs[prototypes].shape[1 if run.planar else 3]
    if size is None or not (found := _find_head(outputs, size, export, weights)):
        return None
    head, form, count = found
    names = labels.fit(run.labels(head, count), count)

    def decode(values: Sequence[np.ndarray], view: PhotoView) -> Decoded:
        rows = postprocessing.real(values[head][0], outputs[head])
        rows = rows.T if form is _Form.CELLS else rows
        corners = rows[:, :4] / (size * 2 if rows[:, :4].max(initial=0) > _MOST_SHARE else 1)
        if form is _Form.BOXES:
            scores, classes = rows[:, 4], np.round(rows[:, 5])
        else:
            corners = np.hstack([corners[:, :2] - corners[:, 2:] / 2, corners[:, :2] + corners[:, 2:] / 2])
            by_class = rows[:, 4 : 4 + count] if form is _Form.CELLS else rows[:, 4:5] * rows[:, 5 : 5 + count]
            scores, classes = by_class.max(axis=1), by_class.argmax(axis=1)
        kept = postprocessing.best(scores, int((scores >= choices.least_score(_YOLO_SCORE)).sum()))
        kept = kept[_suppress(corners[kept], classes[kept], choices.iou, choices.top or _MOST_BOXES)]
        boxes = _boxes(names, classes[kept], scores[kept], corners[kept], view)
        if prototypes is None:
            return Decoded({head: boxes})
        planes = postprocessing.real(values[prototypes][0], outputs[prototypes])
        planes = planes if run.planar else planes.transpose(2, 0, 1)
        return Decoded({head: boxes}, partial(_instances, boxes, rows[kept, -weights:], planes, view))

    note = None if export else f"The output is read as YOLO's boxes of {count} classes, going by its shape."
    return Decoder("detect", decode, note)


def _find_head(
    outputs: Sequence[Tensor], size: Size, export: ultralytics.ExportMetadata | None, weights: int
) -> tuple[int, _Form, int] | None:
    """Its position, its form and the number of classes. Without metadata, only one form is distinctive enough."""
    if export and export.task not in ("detect", "segment", "pose"):
        return None
    if (head := ultralytics.find_head(outputs, size)) is not None:
        room = outputs[head].shape[1] - 4 - weights
        count = len(export.names) if export else room
        return (head, _Form.CELLS, count) if 0 < count <= room else None
    for at, tensor in enumerate(outputs):
        if export and len(tensor.shape) == 3:
            (_, rows, width), count = tensor.shape, len(export.names)
            if rows / _ANCHORS in ultralytics.cells(size) and width == 5 + count + weights:
                return at, _Form.ANCHORS, count
            if width == 6 + weights or (export.task == "pose" and width > 6):
                return at, _Form.BOXES, count
    return None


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


def _boxes(
    names: Sequence[str], classes: np.ndarray, scores: np.ndarray, corners: np.ndarray, view: PhotoView
) -> list[Box]:
    placed = np.sort(view.place(np.nan_to_num(corners)).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    rows = zip(classes.astype(int).tolist(), scores.tolist(), placed.tolist(), strict=True)
    return [Box(number, label_of(names, number), score, *edges) for number, score, edges in rows]


def _instances(boxes: Sequence[Box], weights: np.ndarray, prototypes: np.ndarray, view: PhotoView) -> np.ndarray:
    """An object is where its sum of the prototypes is positive, within its box. The highest score lies on top."""
    mask = np.full(view.size[::-1], NO_CLASS, np.int32)
    for box, mix in zip(boxes[::-1], weights[::-1], strict=True):
        inside = slice(round(box.top), round(box.bottom)), slice(round(box.left), round(box.right))
        logits = view.spread(np.tensordot(mix, prototypes, 1), Image.Resampling.BILINEAR, -1)
        mask[inside][logits[inside] > 0] = box.number
    return mask
