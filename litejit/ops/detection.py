"""TFLite_Detection_PostProcess: decoding an SSD's boxes, and non-maximum suppression."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops import checks
from litejit.ops.base import Arrays, Operator, Runner, operator
from litejit.ops.checks import require
from litejit.ops.dtypes import BYTES, FLOAT32, FLOAT64
from litejit.ops.quantization import dequantize

Decode = Callable[[np.ndarray], np.ndarray]  # from the indices of anchors to their boxes
Detections = tuple[np.ndarray, np.ndarray, np.ndarray]  # for each: its anchor, its box and a row of classes

BLOCK = 64  # candidates compared at a time; a few blocks nearly always fill the output, so the rest are never decoded


@operator("TFLite_Detection_PostProcess")
class DetectionPostProcess(Operator):
    """Takes box encodings, class scores and anchors; gives boxes, classes, scores and their count, padded with zeros.

    The fast mode suppresses boxes by each one's best score; the regular mode suppresses within each class.
    """

    types = (FLOAT32, *BYTES)
    arity = (3, 3)
    decides = True
    max_detections: int = 0
    max_classes_per_detection: int = 1
    detections_per_class: int = 100
    use_regular_nms: bool = False
    nms_score_threshold: float = 0.0
    nms_iou_threshold: float = 0.0
    num_classes: int = 0
    y_scale: float = 0.0
    x_scale: float = 0.0
    h_scale: float = 0.0
    w_scale: float = 0.0

    def shapes(self, node: Node) -> list[Shape]:
        encodings, scores, anchors = tensors = [node.input(position) for position in range(3)]
        for tensor, rank in zip(tensors, (3, 3, 2), strict=True):
            checks.check_type(tensor, self.types)
            checks.check_rank(tensor, rank)
        for tensor in node.outputs:
            checks.check_type(tensor, [FLOAT32])
        checks.check_quantized(*tensors)
        batch, count, _ = encodings.shape
        checks.check_shape(anchors, (count, 4))
        require(encodings.shape[2] >= 4, f"box encodings {encodings!r} must have four values each")
        fits = scores.shape[:2] == (batch, count) and scores.shape[2] - self.num_classes in (0, 1)
        require(fits, f"scores {scores!r} do not fit {count} anchors and {self.num_classes} classes")
        for name in "max_detections", "max_classes_per_detection", "num_classes":
            require(getattr(self, name) > 0, f"its {name} must be positive")
        require(self.detections_per_class > 0 or not self.use_regular_nms, "its detections_per_class must be positive")
        require(0 < self.nms_iou_threshold <= 1, "its nms_iou_threshold must be above 0 and at most 1")
        slots = self.max_detections * self.max_classes_per_detection
        return [(batch, slots, 4), (batch, slots), (batch, slots), (batch,)]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        boxes, classes, scores, counts = outputs = [np.zeros(tensor.shape, FLOAT32) for tensor in node.outputs]
        detect = self._detect_by_class if self.use_regular_nms else self._detect_by_best_score
        for image, (encodings, stored) in enumerate(zip(arrays[0], arrays[1], strict=True)):
            stored = stored[:, -self.num_classes :]  # a first column may be the background
            decode = partial(self._decode, node, encodings, arrays[2])
            anchors, found, labels = detect(node, stored, decode)
            stride = 1 if self.use_regular_nms else self.max_classes_per_detection
            slots = np.arange(len(anchors))[:, None] * stride + np.arange(labels.shape[1])
            boxes[image, slots], classes[image, slots], counts[image] = found[:, None], labels, len(anchors)
            scores[image, slots] = dequantize(stored[anchors[:, None], labels], node.input(1))
        return outputs

    def _decode(self, node: Node, encodings: np.ndarray, anchors: np.ndarray, at: np.ndarray) -> np.ndarray:
        """The boxes `at` as (top, left, bottom, right), from (y, x, height, width) relative to their anchors."""
        encodings, anchors = dequantize(encodings[at, :4], node.input(0)), dequantize(anchors[at], node.input(2))
        scales = np.array([self.y_scale, self.x_scale, self.h_scale, self.w_scale], FLOAT32)
        offsets = encodings.astype(FLOAT64) / scales
        centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(FLOAT32)
        halves = (0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]).astype(FLOAT32)
        return np.concatenate([centres - halves, centres + halves], 1)

    def _detect_by_best_score(self, node: Node, stored: np.ndarray, decode: Decode) -> Detections:
        # NumPy reduces short rows slowly, so with few classes it pays to transpose first.
        best = dequantize(stored.T.copy().max(0) if self.num_classes < 32 else stored.max(1), node.input(1))
        anchors, boxes = self._suppress(best, len(stored), self.max_detections, decode)
        ranked = np.argsort(-stored[anchors].astype(FLOAT32), kind="stable")
        return anchors, boxes, ranked[:, : self.max_classes_per_detection]

    def _detect_by_class(self, node: Node, stored: np.ndarray, decode: Decode) -> Detections:
        scores = dequantize(stored.T[::-1].ravel(), node.input(1))  # of equal scores, the later class comes first
        chosen, boxes = self._suppress(scores, len(stored), self.detections_per_class, decode)
        return chosen % len(stored), boxes, self.num_classes - 1 - chosen[:, None] // len(stored)

    def _suppress(self, scores: np.ndarray, anchors: int, quota: int, decode: Decode) -> tuple[np.ndarray, np.ndarray]:
        """The indices and boxes that are kept, best first. Each run of `anchors` scores is a class with its `quota`."""
        kept, boxes = np.empty(0, np.intp), np.empty((0, 4), FLOAT32)
        taken: Counter[int] = Counter()
        for block in _best_first(scores, np.float32(self.nms_score_threshold)):
            earlier = len(kept)
            kept, boxes = np.concatenate([kept, block]), np.concatenate([boxes, decode(block % anchors)])
            labels = kept // anchors
            overlapping = overlaps(boxes[earlier:], boxes) > np.float32(self.nms_iou_threshold)
            clashes = overlapping & (labels[earlier:, None] == labels)
            suppressed, keep = clashes[:, :earlier].any(1), list(range(earlier))
            for position, label in enumerate(labels[earlier:].tolist()):
                if not suppressed[position] and taken[label] < quota:
                    taken[label] += 1
                    keep.append(earlier + position)
                    if len(keep) == self.max_detections:
                        return kept[keep], boxes[keep]
                    suppressed |= clashes[position, earlier:]
            kept, boxes = kept[keep], boxes[keep]
        return kept, boxes


def _best_first(scores: np.ndarray, threshold: np.float32) -> Iterator[np.ndarray]:
    """Blocks of the indices whose scores reach the threshold, by falling score and then rising index."""
    waiting, count = np.flatnonzero(scores >= threshold), 4 * BLOCK
    while len(waiting):
        # Sort only the best for now, with all that tie with the last of them.
        values, rest = scores[waiting], max(len(waiting) - count, 0)
        best = values >= np.partition(values, rest)[rest]
        ranked = waiting[best][np.argsort(-values[best], kind="stable")]
        for start in range(0, len(ranked), BLOCK):
            yield ranked[start : start + BLOCK]
        waiting, count = waiting[~best], 8 * count


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union for each pair. Where a box is empty it is 0 or NaN, which exceed no threshold."""
    a, b = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None]
    height, width = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = height * width
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)
