"""NON_MAX_SUPPRESSION_V4 and V5: choosing boxes by score, and dropping or demoting those that overlap a chosen one."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from litejit.graph import Node, Shape
from litejit.ops.base import NUMPY_CALL, Arrays, Operator, Runner, operator
from litejit.ops.checks import check_outputs, check_rank, check_scalar, check_shape, check_type, integers, require
from litejit.ops.detection import overlaps
from litejit.ops.dtypes import FLOAT32, INT32


class _Entry(float):
    """A box in the queue, as its negated score.

    Entries compare by score alone, and `heapq` moves them as GNU's `std::priority_queue` does, so equal scores leave
    in TFLite's order.
    """

    __slots__ = ("box",)
    box: int


def _enqueue(queue: list[_Entry], score: float, box: int) -> None:
    entry = _Entry(-score)
    entry.box = box
    heapq.heappush(queue, entry)


def decay_rate(sigma: float) -> np.float32:
    """Each choice multiplies another box's score by exp(rate * overlap^2)."""
    return np.float32(-0.5 / sigma if sigma > 0 else 0)


def _choose(
    corners: np.ndarray, scores: np.ndarray, most: int, max_overlap: float, min_score: float, sigma: float
) -> tuple[np.ndarray, list[float]]:
    """The boxes that are chosen, best first, and their scores at that time.

    As in TFLite, a chosen box goes back in the queue and leaves because it overlaps itself. One without area overlaps
    nothing, so it is chosen again and again.
    """
    (candidates,) = np.nonzero(scores > min_score)
    scores, corners = scores[candidates], corners[candidates]
    boxes = np.hstack([np.minimum(corners[:, :2], corners[:, 2:]), np.maximum(corners[:, :2], corners[:, 2:])])
    boxes = np.asfortranarray(boxes)  # the order in which `overlaps` reads them
    suppressed, decay = np.zeros(len(boxes), bool), decay_rate(sigma)
    queue: list[_Entry] = []
    for box, score in enumerate(scores.tolist()):
        _enqueue(queue, score, box)
    chosen: list[int] = []
    chosen_scores = []
    while queue and len(chosen) < min(most, len(boxes)):
        entry = heapq.heappop(queue)
        if suppressed[entry.box]:
            continue
        score = float(scores[entry.box])
        if score == -entry:  # otherwise it has been demoted since it was queued
            chosen.append(entry.box)
            chosen_scores.append(score)
            shares = np.fmax(overlaps(boxes[entry.box, None], boxes)[0], 0)
            suppressed |= shares >= max_overlap
            if decay:
                scores *= np.exp(decay * shares * shares)
        if score > min_score:
            _enqueue(queue, score, entry.box)
    return candidates[chosen], chosen_scores


@operator("NON_MAX_SUPPRESSION_V4")
class NonMaxSuppressionV4(Operator):
    """Takes boxes, their scores, the most to choose, the overlap that drops a box, and the score that it must pass.

    Gives the indices of the chosen boxes, padded with zeros, and their count.
    """

    types = (FLOAT32,)
    arity = (5, 5)
    parameters = (2,)
    decides = True

    def shapes(self, node: Node) -> list[Shape]:
        check_outputs(node, INT32, INT32)
        return [(self.most(node),), ()]

    def check_inputs(self, node: Node) -> None:
        super().check_inputs(node)
        boxes, scores, _, *thresholds = map(node.input, range(len(node.inputs)))
        check_rank(scores, 1)
        check_shape(boxes, (scores.size, 4))
        check_type(scores, [FLOAT32])
        for threshold in thresholds:
            check_type(threshold, [FLOAT32])
            check_scalar(threshold)

    def most(self, node: Node) -> int:
        return integers(node.input(2), 1)[0]

    def choose(self, arrays: Arrays, sigma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        most, max_overlap, min_score = (x.item() for x in arrays[2:5])
        chosen, scores = _choose(arrays[0], arrays[1], most, max_overlap, min_score, sigma)
        padding = 0, most - len(chosen)
        return np.pad(chosen.astype(INT32), padding), np.pad(np.array(scores, FLOAT32), padding), np.array(len(chosen))

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        indices, _, count = self.choose(arrays, 0)
        return indices, count

    def work(self, node: Node) -> int:
        """Each choice can send every box through the queue once more."""
        boxes = node.input(1).size
        return node.output.size + (1 + min(boxes, node.output.size)) * (boxes + 1) * NUMPY_CALL


@operator("NON_MAX_SUPPRESSION_V5")
class NonMaxSuppressionV5(NonMaxSuppressionV4):
    """Also takes a sigma, and gives the scores between the indices and the count.

    With a positive sigma, each choice multiplies the other scores by exp(-overlap^2 / (2 * sigma)).
    """

    arity = (6, 6)

    def shapes(self, node: Node) -> list[Shape]:
        check_outputs(node, INT32, FLOAT32, INT32)
        return [(self.most(node),), (self.most(node),), ()]

    def run(self, node: Node, arrays: Arrays, runner: Runner | None) -> Sequence[np.ndarray]:
        sigma = arrays[5].item()
        require(not sigma < 0, f"its sigma is {sigma}, but must not be negative")
        return self.choose(arrays, sigma)
