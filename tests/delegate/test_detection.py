import numpy as np
import pytest

from litejit import ops
from tests.cases.case import Maker
from tests.delegate import harness

# The inputs' type, the classes, the columns of scores, and options.
DETECTIONS = {
    "no background": ("int8", 40, 40, {}),
    "many images": ("uint8", 2, 3, {"batch": 70, "detections_per_class": 0}),
    "more labels than classes": ("uint8", 2, 3, {"max_classes_per_detection": 3}),
    "nothing reaches the threshold": ("int8", 1, 2, {"nms_score_threshold": 99.0}),
    "candidates run out": ("float32", 3, 4, {"max_detections": 500}),
    "regular, with spare slots": ("int8", 3, 4, {"use_regular_nms": True, "max_classes_per_detection": 2}),
    "regular, with a quota": ("float32", 3, 3, {"use_regular_nms": True, "detections_per_class": 2}),
}


@pytest.mark.parametrize(("dtype", "classes", "columns", "options"), DETECTIONS.values(), ids=DETECTIONS)
def test_detections_equal_the_reference_bit_for_bit(dtype, classes, columns, options, isa):
    maker, options = Maker(0), dict(options)
    batch = options.pop("batch", 2)
    encodings, scores = maker.input((batch, 90, 6), dtype), maker.input((batch, 90, columns), dtype)
    if dtype == "float32":
        for array in maker.arrays:
            array.flat[::37], array.flat[5::41] = np.nan, np.inf
    anchors = maker.constant(maker.values((90, 4), "float32", (0.1, 1)))
    scales = dict.fromkeys(["y_scale", "x_scale", "h_scale", "w_scale"], 5.0)
    op = ops.DetectionPostProcess(
        num_classes=classes, nms_iou_threshold=0.3, **{"max_detections": 12, **scales, **options}
    )
    in_arena = maker.builder.apply(ops.ReverseV2(), scores, [1])
    graph = maker.builder.graph(maker.node(op, [encodings, in_arena, anchors], *[maker.output("float32")] * 4))
    harness.check(graph, isa, maker.arrays, tolerance=0)
