"""RFFT2D and detection post-processing."""

import numpy as np

from litejit import ops


def fourier(maker, shape, lengths):
    return maker.node(ops.Rfft2D(), [maker.input(shape, "float32"), np.int32(lengths)], maker.output("complex64"))


def detect(maker, dtype, options):
    count, classes = 700, 5
    encodings = maker.input((1, count, 4), dtype)
    scores = maker.input((1, count, classes + 1), dtype, (0, 1), scale=1 / 256, zero_point=0)
    anchors = maker.random.uniform([0, 0, 0.2, 0.2], [1, 1, 0.6, 0.6], (count, 4))
    anchors = maker.constant((anchors * (255 if dtype == "uint8" else 1)).astype(dtype), 1 / 255, 0)
    scales = {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    op = ops.DetectionPostProcess(num_classes=classes, nms_score_threshold=0.3, **scales, **options)
    return maker.node(op, [encodings, scores, anchors], *[maker.output("float32")] * 4)


def recipes():
    yield "rfft2d/float32/padded rows", fourier, (5, 1, 50), (1, 64)
    yield "rfft2d/float32/cut image", fourier, (2, 11, 19), (8, 16)
    for dtype in "float32", "uint8":
        for name, options in {
            "fast": {"max_detections": 10, "nms_iou_threshold": 0.5},
            "fast, many suppressed": {"max_detections": 35, "nms_iou_threshold": 0.2},
            "regular": {"max_detections": 20, "nms_iou_threshold": 0.5, "use_regular_nms": True},
            "regular, many suppressed": {"max_detections": 400, "nms_iou_threshold": 0.1, "use_regular_nms": True},
            "quota": {
                "max_detections": 20,
                "nms_iou_threshold": 0.5,
                "use_regular_nms": True,
                "detections_per_class": 3,
            },
        }.items():
            yield f"detection/{dtype}/{name}", detect, dtype, options
    options = {"max_detections": 10, "nms_iou_threshold": 0.5, "max_classes_per_detection": 3}
    yield "detection/float32/three classes a box", detect, "float32", options
