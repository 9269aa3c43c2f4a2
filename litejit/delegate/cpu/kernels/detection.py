"""TFLite_Detection_PostProcess. Candidates wait in a heap, so that only those that are looked at are ever decoded."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import chain

import numpy as np

from litejit import ops
from litejit.codegen.dsl import Function, Type, Var, Vec, concat, f32, f64, i64, maximum
from litejit.codegen.isa import Isa
from litejit.delegate.common.context import Context
from litejit.delegate.cpu.kernels.heap import HIGHEST, LOWEST, Heap
from litejit.delegate.cpu.kernels.reduction import reducers
from litejit.delegate.cpu.kernels.repeat import for_each
from litejit.delegate.cpu.kernels.rules import lowers
from litejit.delegate.cpu.kernels.suppression import overlaps
from litejit.delegate.cpu.steps import Call, Kernel, Locator, NodeStep, Step, constant
from litejit.delegate.formulas.storage import zero_point
from litejit.graph import Node, Tensor, is_8_bit
from litejit.graph.frozen import frozen
from litejit.ops.dtypes import INT64

MOST_CLASSES_PER_DETECTION = 16  # each takes a pass over all classes

_Input = IntEnum("_Input", "ENCODINGS SCORES ANCHORS", start=0)
# The parameters are float32: each input's stored zero point and scale, and then these.
_Parameter = IntEnum("_Parameter", "SCORE_THRESHOLD IOU_THRESHOLD BOX_SCALES", start=2 * len(_Input))
_KEYS = reducers.ArgExtreme(f32, i64, True, i64, leading_nan_wins=False)


@frozen
class _Greatest(reducers.Extreme):
    """A NaN among an anchor's scores rules it out."""

    def combine(self, a: Vec, b: Vec) -> Vec:
        return b.differs(b).select(b, maximum(a, b))


@frozen
class Detect(Kernel):
    """One image."""

    types: tuple[Type, ...]  # of the inputs
    regular: bool
    classes: int
    widths: tuple[int, int]  # of a row of encodings and of scores
    labels: int  # slots for each detection

    def emit(self, k: Function, isa: Isa) -> None:
        image = _Emitter(self, k, isa)
        image.clear()
        heap = image.candidates()
        kept = Var(k.index(0))
        with k.forever() as leave_if:
            leave_if(heap.root.equals(HIGHEST) | (kept.value >= image.most))
            candidate = _KEYS.index(~heap.root)
            heap.replace(HIGHEST)
            anchor, label = candidate % image.anchors, self.classes - 1 - candidate // image.anchors
            box = image.decode(anchor)
            with k.when(image.admits(box, label, kept.value)):
                image.report(box, anchor, label, kept.value)
                kept.value += 1
        image.count.store(kept.value.to(f32))


class _Emitter:
    """Holds the arguments of a `Detect`, and writes the parts of its code."""

    def __init__(self, kernel: Detect, k: Function, isa: Isa) -> None:
        self.kernel, self.k, self.isa = kernel, k, isa
        self.inputs = [k.pointer() for _ in _Input]
        self.boxes, self.classes, self.scores, self.count, self.keys, self.parameters = (k.pointer() for _ in range(6))
        self.anchors, self.most, self.quota, self.slots = (k.integer() for _ in range(4))

    def parameter(self, number: int, lanes: int | None = None) -> Vec:
        return (self.parameters + 4 * number).load(f32, lanes)

    def real(self, which: _Input, stored: Vec) -> Vec:
        if stored.type.floating:
            return stored
        return (stored.to(f32) - self.parameter(2 * which)) * self.parameter(2 * which + 1)

    def load(self, which: _Input, index: Vec, lanes: int | None = None) -> Vec:
        type = self.kernel.types[which]
        return (self.inputs[which] + index * type.size).load(type, lanes)

    def stored_score(self, anchor: Vec, label: int | Vec, lanes: int | None = None) -> Vec:
        """A first column, for the background, is passed over."""
        return self.load(_Input.SCORES, (anchor + 1) * self.kernel.widths[1] - self.kernel.classes + label, lanes)

    def score(self, anchor: Vec, label: Vec) -> Vec:
        return self.real(_Input.SCORES, self.stored_score(anchor, label))

    def best_score(self, anchor: Vec) -> Vec:
        type, classes = self.kernel.types[_Input.SCORES], self.kernel.classes
        reducer = _Greatest(type, type, True)
        lanes = reducer.lanes(self.isa, classes)
        (best,) = reducer.start(self.k, lanes, 1)
        reducer.accumulate_run(
            best, self.k.index(classes), classes < 2 * lanes, lambda label: self.stored_score(anchor, label, lanes)
        )
        return self.real(_Input.SCORES, best.value.reduce(reducer.combine))

    def clear(self) -> None:
        with self.k.loop(self.slots) as slot:
            for output, lanes in (self.boxes, 4), (self.classes, 1), (self.scores, 1):
                (output + slot * (4 * lanes)).store(self.k.constant(f32, 0, lanes))

    def candidates(self) -> Heap:
        """Those that reach the threshold. They are numbered by anchor, within classes from the last to the first."""
        k, kernel, size = self.k, self.kernel, Var(self.k.index(0))
        with k.loop(self.anchors) as anchor, k.loop(kernel.classes if kernel.regular else 1) as group:
            score = self.score(anchor, kernel.classes - 1 - group) if kernel.regular else self.best_score(anchor)
            with k.when(score >= self.parameter(_Parameter.SCORE_THRESHOLD)):
                size.value += 1
                (self.keys + size.value * 8).store(~_KEYS.key_of(self.isa, score, group * self.anchors + anchor))
        heap = Heap(self.keys, size.value)
        heap.arrange()
        return heap

    def decode(self, anchor: Vec) -> Vec:
        """(top, left, bottom, right)."""
        encoding = self.real(_Input.ENCODINGS, self.load(_Input.ENCODINGS, anchor * self.kernel.widths[0], 4)).to(f64)
        prior = self.real(_Input.ANCHORS, self.load(_Input.ANCHORS, anchor * 4, 4)).to(f64)
        offsets, size = encoding / self.parameter(_Parameter.BOX_SCALES, 4).to(f64), prior.part(2, 2)
        centre = (offsets.part(0, 2) * size + prior.part(0, 2)).to(f32)
        half = (0.5 * _exp(offsets.part(2, 2)) * size).to(f32)
        return concat([centre - half, centre + half])

    def admits(self, box: Vec, label: Vec, kept: Vec) -> Vec:
        """Whether the box's class has room for it, and none that is kept there overlaps it too much."""
        k = self.k
        room, rival = Var(self.quota), Var(k.index(0))
        with k.forever() as leave_if:
            leave_if((rival.value >= kept) | (room.value <= 0))
            slot = rival.value * self.kernel.labels
            same = (self.classes + slot * 4).load(f32).equals(label.to(f32)) if self.kernel.regular else kept > 0
            with k.when(same):
                other = [(self.boxes + slot * 16 + 4 * at).load(f32) for at in range(4)]
                overlap = overlaps([box.lane(at) for at in range(4)], other)
                room.value = (overlap > self.parameter(_Parameter.IOU_THRESHOLD)).select(k.index(0), room.value - 1)
            rival.value += 1
        return room.value > 0

    def report(self, box: Vec, anchor: Vec, label: Vec, number: Vec) -> None:
        k, kernel = self.k, self.kernel
        ceiling = Var(k.index(HIGHEST))
        with k.loop(min(kernel.labels, kernel.classes)) as place:
            if not kernel.regular:
                ceiling.value = self._next_best(anchor, ceiling.value)
                label = _KEYS.index(ceiling.value)
            slot = number * kernel.labels + place
            (self.boxes + slot * 16).store(box)
            (self.classes + slot * 4).store(label.to(f32))
            (self.scores + slot * 4).store(self.score(anchor, label))

    def _next_best(self, anchor: Vec, ceiling: Vec) -> Vec:
        """The greatest key among an anchor's classes that is below `ceiling`."""
        best = Var(self.k.index(LOWEST))
        with self.k.loop(self.kernel.classes) as label:
            key = _KEYS.key_of(self.isa, self.stored_score(anchor, label).to(f32), label)
            best.value = (key < ceiling).select(maximum(best.value, key), best.value)
        return best.value


def _exp(x: Vec) -> Vec:
    """On f64, to the last place or so over the range that can matter to an f32, so that both round alike."""
    magic = 1.5 * 2**52 + 1023  # leaves the biased exponent in the low bits
    ln2_high, ln2_low = 2977044472 / 2**32, -4.2009150726810846e-11  # products of the first with an exponent are exact
    x = x.clamp(-700, 700)
    shifted = x * (1 / math.log(2)) + magic
    r = x - (shifted - magic) * ln2_high - (shifted - magic) * ln2_low
    series = x.like(0)
    for power in reversed(range(14)):
        series = series * r + 1 / math.factorial(power)
    return series * (shifted.view(i64) << 52).view(f64)


class DetectStep(NodeStep):
    def __init__(self, node: Node[ops.DetectionPostProcess], context: Context) -> None:
        super().__init__(node)
        op, self._sources = node.op, [node.input(position) for position in _Input]
        (self.rows, anchors, encoding_width), regular = node.input(0).shape, op.use_regular_nms
        types, labels = tuple(map(context.stored, self._sources)), 1 if regular else op.max_classes_per_detection
        self._kernel = Detect(types, regular, op.num_classes, (encoding_width, node.input(1).shape[2]), labels)
        self.scratch = (Tensor("candidates", INT64, (anchors * (op.num_classes if regular else 1) + 2,)),)
        storage = [
            (zero_point(x, type), x.quant.scale) if is_8_bit(x) else (0, 1)
            for x, type in zip(self._sources, types, strict=True)
        ]
        options = op.nms_score_threshold, op.nms_iou_threshold, op.y_scale, op.x_scale, op.h_scale, op.w_scale
        self._parameters = constant(np.array([*chain(*storage), *options], np.float32))
        quota = op.detections_per_class if regular else op.max_detections
        self._sizes = anchors, op.max_detections, quota, node.output.shape[1]
        self.label, self.cycles = "detect", 20 * self.rows * self.scratch[0].size

    def calls(self, rows: range, columns: range, at: Locator) -> Iterator[Call]:
        *batched, anchors = self._sources

        def of_image(image: int) -> Iterator[Call]:
            encodings, scores, *outputs = self.starts((*batched, *self.outputs), range(image, image + 1), at)
            places = encodings, scores, at(anchors), *outputs, at(self.scratch[0]), self._parameters
            yield Call(self._kernel, (*places, *self._sizes))

        return for_each(rows, of_image)


def _refusal(node: Node[ops.DetectionPostProcess]) -> str | None:
    many = node.op.max_classes_per_detection > MOST_CLASSES_PER_DETECTION
    return f"it gives more than {MOST_CLASSES_PER_DETECTION} classes for each box" if many else None


@lowers(ops.DetectionPostProcess, refusal=_refusal)
def _lower(nodes: Sequence[Node], context: Context) -> list[Step]:
    return [DetectStep(nodes[0], context)]
